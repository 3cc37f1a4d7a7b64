// The ops as Python calls them. Every shape is checked here, so that the kernels need not.
#pragma once

#include <algorithm>

#include "arguments.h"
#include "dispatch.h"
#include "experts.h"
#include "rescoring.h"
#include "sampling.h"

namespace inlaid {

// A program, with references that keep alive all that it reads and writes. Each `hold` checks an
// argument, keeps a reference to it, and returns the plain view that the kernels take.
class Recording {
 public:
  Recording(const InstructionSet& isa, int threads) : kernels_(*isa.kernels), program_(threads) {
    require(threads > 0, "threads must be positive");
  }

  void run() { program_.run(); }
  void start() { program_.start(); }
  void finish() { Program::finish(); }

  // For each loop: its op, the nanoseconds of its tasks and of its set-ups, and a group's tasks.
  nb::list trace(nb::callable cpu_time) {
    nb::list loops;
    for (const LoopTrace& loop : program_.trace([&] { return nb::cast<int64_t>(cpu_time()); })) {
      loops.append(nb::make_tuple(loop.op, loop.tasks, loop.set_ups, loop.group_tasks));
    }
    return loops;
  }

  template <class T>
  void pack(const Stored<Matrix>& stored, int first_row, Weights<T> weights,
            std::optional<Vector> bias) {
    const int rows = rows_of(weights);
    const Matrix& matrix = hold(stored, first_row, rows);
    require(!matrix.coding.groups, "the matrix takes codes");
    add_pack(program_, kernels_, matrix, first_row, rows,
             hold<const T>(std::optional(weights), rows, matrix.inputs), hold(bias, rows));
  }

  void pack_codes(const Stored<Matrix>& stored, int first_row, Dense<uint8_t, 2> codes,
                  Dense<int16_t, 2> numbers, Vector units, std::optional<Vector> bias) {
    const int rows = int(units.size());
    const Matrix& matrix = hold(stored, first_row, rows);
    require(matrix.coding.groups, "the matrix takes no codes");
    add_pack_codes(program_, kernels_, matrix, first_row, rows,
                   hold<const uint8_t>(std::optional(codes), rows, matrix.inputs),
                   hold<const int16_t>(std::optional(numbers), rows, matrix.coding.numbers()),
                   hold(std::optional(units), rows), hold(bias, rows));
  }

  void norm(Array x, NormArguments norm, Array out) {
    const int rows = rows_of(x), width = int(x.shape(1));
    require(norm.has_value(), "the norm is missing");
    add_norm(program_, kernels_, rows, width, hold(x, rows, width), hold(norm, width),
             hold<float>(out, rows, width));
  }

  void activate(Array x, Activation activation, Array out) {
    const int rows = rows_of(x), width = int(x.shape(1));
    add_activation(program_, kernels_, rows, width, hold(x, rows, width), activation,
                   hold<float>(out, rows, width));
  }

  void linear(Array x, const Stored<Matrix>& matrix, NormArguments norm, Activation activation,
              OptionalArray residual, OptionalArray addend, OptionalArray factor, Array out) {
    const int rows = rows_of(x);
    Linear op = product(x, matrix, norm, activation, residual, out);
    op.epilogue.addend = hold(addend, rows, rows_of(op.matrix));
    op.epilogue.factor = hold(factor, rows, 1);
    add_linear(program_, kernels_, rows, op);
  }

  void mlp(Array x, const Stored<Matrix>& up, const Stored<Matrix>& down, NormArguments norm,
           Activation activation, OptionalArray residual, Array hidden, Array out) {
    add_mlp(program_, kernels_, rows_of(x), product(x, up, norm, activation, {}, hidden),
            product(hidden, down, {}, Activation::none, residual, out));
  }

  void write_cache(OptionalArray q, Array k, Array v, const Stored<Cache>& stored,
                   AttentionMetadata& metadata, OptionalArray cos, OptionalArray sin,
                   NormArguments q_norm, NormArguments k_norm) {
    const Cache& cache = hold(stored);
    const int rows = rows_of(k), dim = cache.head_dim, width = cache.heads * dim;
    const int group = q ? group_of(*q, cache) : 1;
    require(cache.format != CacheFormat::compact, "a compact cache is filled by compaction");
    require(cos.has_value() == sin.has_value(), "cos and sin go together");
    require(!cos || dim % 2 == 0, "a rotated head needs an even size");
    add_cache_write(program_, kernels_, rows,
                    {cache, hold<float>(q, rows, group * width), hold(k, rows, width),
                     hold(v, rows, width), group, hold(cos, rows, dim / 2),
                     hold(sin, rows, dim / 2), hold(q_norm, dim), hold(k_norm, dim)},
                    hold(metadata));
  }

  void compact(const Stored<Cache>& source, const Stored<Cache>& target,
               AttentionMetadata& metadata) {
    const Cache &from = hold(source), &to = hold(target);
    require(from.format == CacheFormat::bf16 && to.format == CacheFormat::compact &&
                from.pages == to.pages && from.heads == to.heads && from.head_dim == to.head_dim,
            "compaction takes a bf16 cache to a compact one of its shape");
    add_compaction(program_, kernels_, from, to, hold(metadata));
  }

  void attend(Array q, const Stored<Cache>& stored, AttentionMetadata& metadata, float scale,
              bool causal, int window, OptionalArray bias, OptionalArray gain, Array out,
              OptionalArray ahead) {
    const Cache& cache = hold(stored);
    const int rows = rows_of(q), width = int(q.shape(1)), group = group_of(q, cache);
    const int heads = group * cache.heads, extent = bias ? int(bias->shape(1)) / heads : 0;
    require(scale > 0 && window >= 0, "the scale and the window must be positive");
    require(causal || !window, "a window needs causal attention");
    require(!causal || cache.format != CacheFormat::compact,
            "a compact cache is not for causal use");
    Rows<const float> biases = hold(bias, causal ? rows : 1, heads * extent);
    if (!causal) biases.stride = 0;
    add_attention(program_, kernels_, rows,
                  {cache, hold(q, rows, width), hold<float>(out, rows, width), group, scale, causal,
                   window, biases, extent, hold(gain, rows, 1), hold(ahead, rows, 1)},
                  hold(metadata));
  }

  void scores(Array q, const Stored<Cache>& stored, AttentionMetadata& metadata, int head,
              float scale, Array out) {
    const Cache& cache = hold(stored);
    const int rows = rows_of(q), keys = int(out.shape(1)), group = group_of(q, cache);
    require(head >= 0 && head < group * cache.heads, "there is no such head");
    require(cache.format != CacheFormat::compact, "a compact cache has no plain scores");
    const Attention op{cache,
                       hold(q, rows, q.shape(1)),
                       hold<float>(out, rows, keys),
                       group,
                       scale,
                       false,
                       0,
                       {},
                       0,
                       {}};
    add_scores(program_, kernels_, rows, keys, op, head, hold(metadata));
  }

  void experts(Array x, Array logits, const Bank& bank, bool sigmoid, int chosen, int shared,
               float scale, std::optional<Vector> bias, NormArguments norm, Activation activation,
               OptionalArray residual, Array prepared, Array hidden, Array products, Array out) {
    const Matrix &up = hold(bank.up[0]), &down = hold(bank.down[0]);
    const int rows = rows_of(x), count = int(bank.up.size()), pairs = rows * (chosen + shared);
    require(chosen > 0 && shared >= 0 && chosen + shared <= count, "too many experts are chosen");
    Mixture op{{},
               {},
               {sigmoid, chosen, shared, scale, hold(bias, count - shared)},
               activation,
               hold(norm, up.inputs),
               hold(x, rows, up.inputs),
               hold(logits, rows, count),
               hold(residual, rows, down.outputs),
               hold<float>(out, rows, down.outputs),
               hold<float>(prepared, rows, up.inputs + kRotationBlock),
               hold<float>(hidden, pairs, up.outputs),
               hold<float>(products, pairs, down.outputs)};
    require(down.inputs == up.outputs, "an expert's matrices do not meet");
    for (int e = 0; e < count; ++e) {
      op.up.push_back(bank.up[e].geometry);
      op.down.push_back(bank.down[e].geometry);
    }
    objects_.push_back(nb::find(bank));
    add_experts(program_, kernels_, rows, std::move(op));
  }

  void convolve(Array x, Array weights, Array state, AttentionMetadata& metadata,
                OptionalArray residual, Array out) {
    const int rows = rows_of(x), width = int(x.shape(1)), taps = rows_of(weights);
    require(taps >= 2 && taps <= kMaxTaps, "a convolution has too few or too many taps");
    add_convolution(
        program_, kernels_, rows, rows_of(state) / (taps - 1),
        {hold(x, rows, width), hold(residual, rows, width), hold<float>(out, rows, width),
         hold(weights, taps, width), hold<float>(state, state.shape(0), width), width, taps},
        hold(metadata));
  }

  void delta_rule(Array x, Array gates, int key_heads, int key_size, Array filters, Vector rates,
                  NormArguments norm, Array state, Dense<int64_t, 2> slots, Array mixed,
                  Array out) {
    const int rows = rows_of(x), heads = int(rates.size()), width = int(out.shape(1));
    const int taps = rows_of(filters), channels = 2 * key_heads * key_size + width;
    require(key_heads > 0 && key_size > 0 && heads > 0 && width > 0 && heads % key_heads == 0 &&
                width % heads == 0,
            "the value heads do not divide among the key heads");
    require(taps <= kMaxTaps && norm.has_value(), "there are too many taps, or no norm");
    DeltaRule op{hold(x, rows, channels + width),
                 hold(gates, rows, 2 * heads),
                 hold<float>(mixed, rows, channels + 2 * heads),
                 hold<float>(out, rows, width),
                 hold(filters, taps, channels),
                 hold(std::optional(rates), heads),
                 hold(norm, width / heads),
                 hold<const int64_t>(std::optional(slots), rows, 2),
                 {},
                 key_heads,
                 heads,
                 key_size,
                 width / heads,
                 taps};
    op.state = hold<float>(state, state.shape(0), op.matrix_floats() + (taps - 1) * channels);
    add_delta_rule(program_, kernels_, rows, rows_of(state), op);
  }

  void elementwise(Formula formula, Array x, OptionalArray y, float a, float b, NormArguments norm,
                   OptionalArray residual, Array out) {
    const int rows = rows_of(x), width = int(x.shape(1));
    const bool is_column = y && y->shape(1) == 1;
    require(y || formula >= Formula::clamp, "the formula takes two arrays");
    add_elementwise(program_, kernels_, rows, width,
                    {formula, hold(x, rows, width), hold(y, rows, is_column ? 1 : width),
                     hold(residual, rows, width), is_column, a, b, hold<float>(out, rows, width)},
                    hold(norm, width));
  }

  void position(Array q, Array cos, Array sin, NormArguments norm) {
    const int rows = rows_of(q), dim = 2 * int(cos.shape(1));
    CacheWrite op{};
    op.cache.heads = 1;
    op.cache.head_dim = dim;
    require(dim > 0, "a head is empty");
    op.group = group_of(q, op.cache);
    op.q = hold<float>(q, rows, op.group * dim);
    op.cos = hold(cos, rows, dim / 2);
    op.sin = hold(sin, rows, dim / 2);
    op.q_norm = hold(norm, dim);
    add_positioning(program_, kernels_, rows, op);
  }

  void rescore(Array states, Weights<uint16_t> table, float scale, OptionalArray addend,
               Array logits) {
    const int rows = rows_of(states), width = int(states.shape(1)), count = rows_of(table);
    add_rescoring(
        program_, kernels_, rows,
        {hold(states, rows, width), hold<const uint16_t>(std::optional(table), count, width), width,
         count, scale, hold(addend, rows, count), hold<float>(logits, rows, count)});
  }

  // The draws' results lie end to end in `tokens` and `logprobs`.
  void sample(Weights<float> logits, const std::vector<DrawArguments>& arguments,
              Dense<int, 1> tokens, Dense<double, 1> logprobs) {
    const size_t rows = rows_of(logits), count = logits.shape(1);
    const auto all = hold<const float>(std::optional(logits), rows, count);
    require(logprobs.size() == tokens.size(), "each token needs room for its log-probability");
    std::vector<Draw> draws;
    size_t first = 0;
    for (const auto& [row, allowed, repeated, penalty, shifted, shifts, temperature, top_k, top_p,
                      min_p, uniform, listed] : arguments) {
      const size_t results = std::min(listed.value_or(0), count) + 1;
      const auto is_share = [](double x) { return x >= 0 && x <= 1; };
      require(row < rows && first + results <= tokens.size(), "a draw lies outside its arrays");
      require(!allowed || 8 * allowed->size() >= count, "a mask is shorter than the logits");
      require((shifted ? shifted->size() : 0) == (shifts ? shifts->size() : 0),
              "each shifted token needs a shift");
      require((!temperature || (temperature > 1e-30f && temperature < 1e30f)) && top_k >= 0 &&
                  is_share(top_p) && is_share(min_p) && is_share(uniform),
              "a draw's settings are out of range");
      draws.push_back({all[row], hold(allowed).data(), hold(repeated), penalty, hold(shifted),
                       hold(shifts).data(), temperature, top_k, top_p, min_p, uniform,
                       std::span(tokens.data() + first, results),
                       listed ? logprobs.data() + first : nullptr});
      first += results;
    }
    arrays_.emplace_back(tokens);
    arrays_.emplace_back(logprobs);
    add_sampling(program_, kernels_, int(count), std::move(draws));
  }

 private:
  template <class... Traits>
  static int rows_of(const nb::ndarray<Traits...>& x) {
    require(x.size() > 0, "an array is empty");
    return int(x.shape(0));
  }

  static int rows_of(const Matrix& matrix) { return matrix.outputs * (matrix.gated ? 2 : 1); }

  static int group_of(const Array& q, const Cache& cache) {
    const int group = int(q.shape(1)) / (cache.heads * cache.head_dim);
    require(group > 0 && size_t(group) * cache.heads * cache.head_dim == q.shape(1),
            "the query heads do not divide among the key heads");
    return group;
  }

  Linear product(Array x, const Stored<Matrix>& stored, NormArguments norm, Activation activation,
                 OptionalArray residual, Array out) {
    const Matrix& matrix = hold(stored);
    const int rows = rows_of(x);
    return {matrix, hold(x, rows, matrix.inputs), hold(norm, matrix.inputs),
            Epilogue{activation, hold(residual, rows, matrix.outputs),
                     hold<float>(out, rows, matrix.outputs)}};
  }

  template <class T = const float>
  Rows<T> hold(const Array& x, size_t rows, size_t width) {
    return hold<T>(OptionalArray(x), rows, width);
  }

  template <class T = const float, class Given>
  Rows<T> hold(const std::optional<Given>& x, size_t rows, size_t width) {
    if (!x) return {};
    require(x->shape(0) == rows && x->shape(1) == width, "an array has the wrong shape");
    require(width == 1 || x->stride(1) == 1, "an array's rows are not contiguous");
    arrays_.emplace_back(*x);
    return {x->data(), x->stride(0)};
  }

  const float* hold(const std::optional<Vector>& x, size_t size) {
    if (!x) return nullptr;
    require(x->size() == size, "a vector has the wrong size");
    arrays_.emplace_back(*x);
    return x->data();
  }

  template <class T>
  std::span<const T> hold(const List<T>& x) {
    if (!x) return {};
    arrays_.emplace_back(*x);
    return {x->data(), x->size()};
  }

  Norm hold(const NormArguments& norm, size_t width) {
    if (!norm) return {};
    const auto& [weight, bias, eps, centered] = *norm;
    return {hold(std::optional(weight), width), hold(bias, width), eps, centered};
  }

  template <class Geometry>
  const Geometry& hold(const Stored<Geometry>& stored) {
    require(stored.geometry.data, "no storage is attached");
    require(stored.kernels == &kernels_, "the data was laid out for another instruction set");
    arrays_.emplace_back(stored.storage);
    if (stored.coding) objects_.push_back(nb::find(stored));
    return stored.geometry;
  }

  const Matrix& hold(const Stored<Matrix>& stored, int first_row, int rows) {
    require(first_row >= 0 && first_row + rows <= rows_of(stored.geometry),
            "the rows lie outside the matrix");
    return hold(stored);
  }

  AttentionMetadata& hold(AttentionMetadata& metadata) {
    objects_.push_back(nb::find(metadata));
    return metadata;
  }

  const Kernels& kernels_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  std::vector<nb::object> objects_;
  Program program_;  // Last, so that it finishes before they are dropped.
};

}  // namespace inlaid
