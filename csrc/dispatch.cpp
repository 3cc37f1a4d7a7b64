#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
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

std::vector<InstructionSet> instruction_sets() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  const bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  const bool vnni = wide && __builtin_cpu_supports("avx512vnni");
  // Not every compiler knows the newer features by name.
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);

  std::vector<InstructionSet> found;
  if (vnni && (features & bit_AVX512BF16)) found.push_back({"avx512", &avx512::kernels});
  if (vnni) found.push_back({"avx512vnni", &avx512vnni::kernels});
  if (wide) found.push_back({"avx512bw", &avx512bw::kernels});
  if (features & bit_AVXVNNI) found.push_back({"avxvnni", &avxvnni::kernels});
  found.push_back({"avx2", &avx2::kernels});
  return found;
}

#else

INLAID_DECLARE(neon)

std::vector<InstructionSet> instruction_sets() {
#if defined(__linux__)  // Every Apple processor has the dot product.
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return {};
#endif
  return {{"neon", &neon::kernels}};
}

#endif

}  // namespace inlaid
