#include "cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace rt::cpu {

Processor& processor() {
  static Processor detected = [] {
    Processor found;
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C.
    found.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef RT_EMULATE_AVX512
    found.avx512 = found.avx2;
#else
    found.avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    found.avx512_vnni = __builtin_cpu_supports("avx512vnni");
#endif
    found.bfloat16_matmuls = __builtin_cpu_supports("avx512bf16");
    // Clang's builtin has no name for AVX-VNNI before version 18.
    unsigned features, unused;
    found.avx_vnni =
        __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit_AVXVNNI;
#elif defined(__aarch64__) && defined(__linux__)
    found.dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    found.i8mm = getauxval(AT_HWCAP2) & 1 << 13;  // HWCAP2_I8MM, which older headers lack.
#elif defined(__ARM_FEATURE_DOTPROD)
    found.dotprod = true;
#endif
    return found;
  }();
  return detected;
}

}  // namespace rt::cpu
