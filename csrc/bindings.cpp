// The Python module.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "recording.h"

using namespace nb::literals;

namespace inlaid {
namespace {

// Before 3.14, an exiting Python ends a daemon thread that asks for the GIL by unwinding its stack,
// which aborts the process in nanobind's noexcept frames. This guard parks the thread instead.
struct ReleasedGil {
  PyThreadState* state = PyEval_SaveThread();

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
};

Coding checked(const CodingArguments& coding, Precision precision, int inputs) {
  if (!coding) return {};
  const auto& [levels, group_of, groups, has_zeros] = *coding;
  require(precision >= Precision::bf16, "codes are multiplied in bf16 or fp32");
  require(levels.size() == 16 && int(group_of.size()) == inputs, "a coding has the wrong shape");
  const auto [lowest, highest] = std::minmax_element(group_of.data(), group_of.data() + inputs);
  require(*lowest >= 0 && *highest < groups, "an input has no group");
  return {groups, has_zeros, levels.data(), group_of.data()};
}

template <class Geometry>
auto bind_stored(nb::module_& module, const char* name) {
  return nb::class_<Stored<Geometry>>(module, name)
      .def_ro("words", &Stored<Geometry>::words)
      .def("attach", &Stored<Geometry>::attach, "memory"_a.noconvert());
}

}  // namespace
}  // namespace inlaid

NB_MODULE(_native, module) {
  using namespace inlaid;
  // Arrays are never converted: a replay would read a stale copy, and write its results to one.
  const auto array = [](const char* name) { return nb::arg(name).noconvert(); };
  const auto optional = [](const char* name) { return nb::arg(name).noconvert().none(); };

  nb::set_leak_warnings(false);  // An engine may well be open when the interpreter exits.
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("ROTATION_BLOCK") = kRotationBlock;

  nb::enum_<Precision>(module, "Precision")
      .value("int4", Precision::int4)
      .value("int8", Precision::int8)
      .value("int16", Precision::int16)
      .value("bf16", Precision::bf16)
      .value("fp32", Precision::fp32);
  nb::enum_<CacheFormat>(module, "CacheFormat")
      .value("fp32", CacheFormat::fp32)
      .value("bf16", CacheFormat::bf16)
      .value("int16", CacheFormat::int16)
      .value("int8", CacheFormat::int8)
      .value("compact", CacheFormat::compact);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu);
  nb::enum_<Formula>(module, "Formula")
      .value("scaled_sum", Formula::scaled_sum)
      .value("product", Formula::product)
      .value("sigmoid_gate", Formula::sigmoid_gate)
      .value("clamp", Formula::clamp)
      .value("soft_cap", Formula::soft_cap);

  nb::class_<InstructionSet>(module, "InstructionSet").def_ro("name", &InstructionSet::name);
  module.def("instruction_sets", &instruction_sets);

  bind_stored<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Stored<Matrix>* self, const InstructionSet& isa, Precision precision, int outputs,
             int inputs, bool gated, CodingArguments coding) {
            require(outputs > 0 && inputs > 0, "a matrix is empty");
            const Matrix matrix = describe_matrix(*isa.kernels, precision, outputs, inputs, gated,
                                                  checked(coding, precision, inputs));
            new (self) Stored<Matrix>{isa.kernels, matrix, words_in(*isa.kernels, matrix), coding};
          },
          "isa"_a, "precision"_a, "outputs"_a, "inputs"_a, "gated"_a, "coding"_a.none());
  bind_stored<Cache>(module, "Cache")
      .def_prop_ro("pages", [](const Stored<Cache>& self) { return self.geometry.pages; })
      .def("__init__", [](Stored<Cache>* self, const InstructionSet& isa, CacheFormat format,
                          int pages, int heads, int head_dim) {
        require(pages > 0 && heads > 0 && head_dim > 0, "a cache is empty");
        const Cache cache = describe_cache(*isa.kernels, format, pages, heads, head_dim);
        new (self) Stored<Cache>{isa.kernels, cache, words_in(cache)};
      });

  nb::class_<Bank>(module, "Bank")
      .def(nb::init<std::vector<Stored<Matrix>>, std::vector<Stored<Matrix>>>());
  nb::class_<AttentionMetadata>(module, "AttentionMetadata")
      .def(nb::init<>())
      .def("assign", [](AttentionMetadata& self, const std::vector<int>& counts,
                        const std::vector<int>& lengths, std::vector<std::vector<int>> pages) {
        Program::finish();  // A program that was started may still be reading it.
        self.assign(counts, lengths, std::move(pages));
      });

  nb::class_<Recording>(module, "Program")
      .def(nb::init<const InstructionSet&, int>())
      .def("run", &Recording::run, nb::call_guard<ReleasedGil>())
      .def("start", &Recording::start, nb::call_guard<ReleasedGil>())
      .def("finish", &Recording::finish, nb::call_guard<ReleasedGil>())
      .def("trace", &Recording::trace, "cpu_time"_a)
      .def("pack", &Recording::pack<float>, "matrix"_a, "first_row"_a, array("weights"),
           optional("bias"))
      .def("pack", &Recording::pack<uint16_t>, "matrix"_a, "first_row"_a, array("weights"),
           optional("bias"))
      .def("pack", &Recording::pack<Float16>, "matrix"_a, "first_row"_a, array("weights"),
           optional("bias"))
      .def("pack_codes", &Recording::pack_codes, "matrix"_a, "first_row"_a, array("codes"),
           array("numbers"), array("units"), optional("bias"))
      .def("norm", &Recording::norm, array("x"), "norm"_a, array("out"))
      .def("activate", &Recording::activate, array("x"), "activation"_a, array("out"))
      .def("linear", &Recording::linear, array("x"), "matrix"_a, "norm"_a.none(), "activation"_a,
           optional("residual"), optional("addend"), optional("factor"), array("out"))
      .def("mlp", &Recording::mlp, array("x"), "up"_a, "down"_a, "norm"_a.none(), "activation"_a,
           optional("residual"), array("hidden"), array("out"))
      .def("write_cache", &Recording::write_cache, optional("q"), array("k"), array("v"), "cache"_a,
           "metadata"_a, optional("cos"), optional("sin"), "q_norm"_a.none(), "k_norm"_a.none())
      .def("compact", &Recording::compact)
      .def("attend", &Recording::attend, array("q"), "cache"_a, "metadata"_a, "scale"_a, "causal"_a,
           "window"_a, optional("bias"), optional("gain"), array("out"),
           optional("ahead") = nb::none())
      .def("scores", &Recording::scores, array("q"), "cache"_a, "metadata"_a, "head"_a, "scale"_a,
           array("out"))
      .def("experts", &Recording::experts, array("x"), array("logits"), "bank"_a, "sigmoid"_a,
           "chosen"_a, "shared"_a, "scale"_a, optional("bias"), "norm"_a.none(), "activation"_a,
           optional("residual"), array("prepared"), array("hidden"), array("products"),
           array("out"))
      .def("delta_rule", &Recording::delta_rule, array("x"), array("gates"), "key_heads"_a,
           "key_size"_a, array("filters"), array("rates"), "norm"_a, array("state"), array("slots"),
           array("mixed"), array("out"))
      .def("elementwise", &Recording::elementwise, "formula"_a, array("x"), optional("y"), "a"_a,
           "b"_a, "norm"_a.none(), optional("residual"), array("out"))
      .def("position", &Recording::position, array("q"), array("cos"), array("sin"),
           "norm"_a.none())
      .def("rescore", &Recording::rescore, array("states"), array("table"), "scale"_a,
           optional("addend"), array("logits"))
      .def("sample", &Recording::sample, array("logits"), "draws"_a, array("tokens"),
           array("logprobs"))
      .def("convolve", &Recording::convolve, array("x"), array("weights"), array("state"),
           "metadata"_a, optional("residual"), array("out"));
}
