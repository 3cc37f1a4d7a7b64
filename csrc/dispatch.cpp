#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define INLAID_DECLARE(isa)     \
  namespace isa {               \
  extern const Kernels kernels; \
  }

namespace inlaid {

#if defined(__x86_64__)

INLAID_DECLARE(avx512)
INLAID_DECLARE(avx512vnni)
INLAID_DECLARE(avx512bw)
INLAID_DECLARE(avxvnni)
INLAID_DECLARE(avx2)

namespace {

struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // They stay zero if the CPU has no such leaf.

  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The kinds of register that the operating system saves when it switches threads (XCR0).
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

}  // namespace

// Asks the CPU itself: __builtin_cpu_supports needs a runtime library that clang-cl does not link.
std::vector<InstructionSet> instruction_sets() {
  constexpr unsigned kYmmRegisters = 0x06, kZmmRegisters = 0xE6;
  const Cpuid basic(1, 0), extended(7, 0), newest(7, 1);
  if (!has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA) || !(extended.ebx & bit_AVX2)) return {};
  const unsigned saved = saved_registers();
  if (!has_all(saved, kYmmRegisters)) return {};
  const bool wide = has_all(saved, kZmmRegisters) &&
                    has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  const bool vnni = wide && (extended.ecx & bit_AVX512VNNI);

  std::vector<InstructionSet> found;
  if (vnni && (newest.eax & bit_AVX512BF16)) found.push_back({"avx512", &avx512::kernels});
  if (vnni) found.push_back({"avx512vnni", &avx512vnni::kernels});
  if (wide) found.push_back({"avx512bw", &avx512bw::kernels});
  if (newest.eax & bit_AVXVNNI) found.push_back({"avxvnni", &avxvnni::kernels});
  found.push_back({"avx2", &avx2::kernels});
  return found;
}

#else

INLAID_DECLARE(i8mm)
INLAID_DECLARE(neon)

std::vector<InstructionSet> instruction_sets() {
#if defined(__linux__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return {};
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM)
    return {{"i8mm", &i8mm::kernels}, {"neon", &neon::kernels}};
#elif !defined(__APPLE__)  // Every Arm Mac has the dot product.
#error "On Arm, the kernels can check for dot products only on Linux and macOS"
#endif
  return {{"neon", &neon::kernels}};
}

#endif

}  // namespace inlaid
