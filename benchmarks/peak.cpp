// The machine's limits: the kernels' own dot products with nothing to load, and reading memory.
#include <omp.h>

#include "kernels/scaled.h"

using namespace inlaid;
using namespace inlaid::INLAID_ISA;

namespace {

template <class Format>
struct Fastest {
  using Type = Format;
};

template <HasShortSums Format>
struct Fastest<Format> {
  using Type = typename Format::Short;
};

template <class Format, int PerWord = Format::kPerWord>
double operations_per_second(int threads) {
  constexpr int kChains = 12, kSteps = 5'000'000;  // Enough chains to hide the latency.
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  {
    typename Format::Sum sums[kChains] = {};
    Words inputs{}, weights{};
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (auto& sum : sums) {
#if defined(__x86_64__)  // Hides the operands' values, so that nothing is hoisted or shared.
        asm volatile("" : "+v"(sum), "+v"(inputs), "+v"(weights));
#else
        asm volatile("" : "+w"(sum), "+w"(inputs), "+w"(weights));
#endif
        sum = Format::dot(sum, inputs, weights);
      }
    }
  }
  return 2.0 * threads * kSteps * kChains * kLanes * PerWord / (omp_get_wtime() - start);
}

}  // namespace

extern "C" double peak_int8(int threads) {
  return operations_per_second<Fastest<Int8>::Type, Int8::kPerWord>(threads);
}
extern "C" double peak_int16(int threads) { return operations_per_second<Int16>(threads); }
extern "C" double peak_bf16(int threads) { return operations_per_second<Bf16::Input>(threads); }
extern "C" double peak_fp32(int threads) { return operations_per_second<Fp32>(threads); }

extern "C" double peak_reading(int threads, const Word* words, long count) {
  constexpr int kStreams = 6;  // One reads a third slower.
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  {
    Words all{};
#pragma omp for
    for (long i = 0; i < count / kStreams; i += 16) {
      for (int stream = 0; stream < kStreams; ++stream) {
        all |= load<Words>(words + count / kStreams * stream + i);
      }
    }
    asm volatile("" : : "m"(all));
  }
  return sizeof(Word) * count / (omp_get_wtime() - start);
}
