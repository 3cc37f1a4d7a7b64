// What Python passes to the ops: arrays, and the matrices and caches that it keeps.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>

#include "ops.h"

namespace nb = nanobind;

template <>
struct nb::detail::dtype_traits<inlaid::Float16> {
  static constexpr dlpack::dtype value{uint8_t(dlpack::dtype_code::Float), 16, 1};
  static constexpr auto name = const_name("float16");
};

namespace inlaid {

using Array = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
// Weights are only read, so they may lie in a read-only mapping of their file.
template <class T>
using Weights = nb::ndarray<const T, nb::ndim<2>, nb::device::cpu>;
template <class T, size_t Axes>
using Dense = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Vector = Dense<float, 1>;
using Storage = Dense<Word, 1>;
using OptionalArray = std::optional<Array>;
using NormArguments = std::optional<std::tuple<Vector, std::optional<Vector>, float, bool>>;
// Levels, each input's group, the number of groups, and whether they have zeros.
using CodingArguments = std::optional<std::tuple<Vector, Dense<int, 1>, int, bool>>;
// A row of logits, then the fields of `Draw` in ops/sampling.py.
template <class T>
using List = std::optional<Dense<const T, 1>>;
using DrawArguments = std::tuple<size_t, List<uint8_t>, List<int>, float, List<int>, List<float>,
                                 float, int, double, double, double, std::optional<size_t>>;

// A matrix or a cache, with the memory that holds it and the kernels that laid it out.
template <class Geometry>
struct Stored {
  const Kernels* kernels;
  Geometry geometry;
  size_t words;
  CodingArguments coding{};
  Storage storage{};

  void attach(Storage memory) {
    require(memory.size() == words, "the storage has the wrong size");
    storage = memory;
    geometry.data = storage.data();
  }
};

// The matrices of one layer's experts, whose shapes are checked once and not at each call.
struct Bank {
  std::vector<Stored<Matrix>> up, down;

  Bank(std::vector<Stored<Matrix>> ups, std::vector<Stored<Matrix>> downs)
      : up(std::move(ups)), down(std::move(downs)) {
    require(!up.empty() && up.size() == down.size(), "each expert needs both its matrices");
    const auto kind = [](const Stored<Matrix>& stored) {
      const Matrix& m = stored.geometry;
      return std::tuple(stored.kernels, m.data != nullptr, m.precision, m.gated, m.inputs,
                        m.outputs);
    };
    // Scratch is sized for the first expert, so no other may need more.
    const auto fits = [&](const Stored<Matrix>& one, const Stored<Matrix>& first) {
      return kind(one) == kind(first) && one.geometry.coding.groups <= first.geometry.coding.groups;
    };
    for (size_t e = 0; e < up.size(); ++e) {
      require(fits(up[e], up[0]) && fits(down[e], down[0]), "the experts differ");
    }
  }
};

}  // namespace inlaid
