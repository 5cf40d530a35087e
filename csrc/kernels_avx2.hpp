// The conversions for x86 processors with AVX2 and F16C. Only these functions are compiled for
// those instructions; call them only if `hasAvx2()`.
#pragma once

#include "kernels.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define IPU_BRIDGE_AVX2 __attribute__((target("avx2,f16c")))

namespace ipu_bridge {

inline bool hasAvx2() {
  static const bool supported = [] {
    unsigned a, b, c, d; // Before GCC 11, __builtin_cpu_supports does not know F16C.
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  }();
  return supported;
}

namespace avx2 {

inline constexpr std::size_t kLanes = 8;

template <class T> IPU_BRIDGE_AVX2 __m128i loadBits(const T *source) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i *>(source));
}

// Each `load` is `toFloat` of eight values.
IPU_BRIDGE_AVX2 inline __m256 load(const float *source) { return _mm256_loadu_ps(source); }

IPU_BRIDGE_AVX2 inline __m256 load(const Half *source) { return _mm256_cvtph_ps(loadBits(source)); }

IPU_BRIDGE_AVX2 inline __m256 load(const BFloat16 *source) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(loadBits(source)), 16));
}

IPU_BRIDGE_AVX2 inline __m128 roundToOdd(__m256d value) {
  const __m256d largest = _mm256_set1_pd(std::numeric_limits<float>::max());
  const __m256d magnitude = _mm256_andnot_pd(_mm256_set1_pd(-0.0), value);
  const __m256d finite = _mm256_cmp_pd(magnitude, _mm256_set1_pd(kInfinity), _CMP_LT_OQ);
  const __m256d clamped = _mm256_max_pd(_mm256_min_pd(value, largest), -largest);
  const __m256i bits = _mm256_castpd_si256(_mm256_blendv_pd(value, clamped, finite));
  const __m256i dropped = _mm256_set1_epi64x(kDroppedBits);
  const __m256i odd = (bits | _mm256_add_epi64(bits & dropped, dropped)) & ~dropped;
  return _mm256_cvtpd_ps(_mm256_castsi256_pd(odd));
}

IPU_BRIDGE_AVX2 inline __m256 load(const double *source) {
  return _mm256_set_m128(roundToOdd(_mm256_loadu_pd(source + 4)),
                         roundToOdd(_mm256_loadu_pd(source)));
}

template <class From>
IPU_BRIDGE_AVX2 bool narrowToHalf(const From *source, Half *target, std::size_t count) {
  const __m256 sign = _mm256_set1_ps(-0.0f), largest = _mm256_set1_ps(kHalfMax);
  __m256 any = _mm256_setzero_ps();
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const __m256 value = load(source + i);
    const __m256 magnitude = _mm256_andnot_ps(sign, value);
    const __m256 saturates =
        _mm256_and_ps(_mm256_cmp_ps(magnitude, largest, _CMP_GT_OQ),
                      _mm256_cmp_ps(magnitude, _mm256_set1_ps(kInfinity), _CMP_LT_OQ));
    const __m256 limit = _mm256_or_ps(largest, _mm256_and_ps(sign, value));
    const __m256 clamped = _mm256_blendv_ps(value, limit, saturates);
    _mm_storeu_si128(reinterpret_cast<__m128i *>(target + i),
                     _mm256_cvtps_ph(clamped, _MM_FROUND_TO_NEAREST_INT));
    any = _mm256_or_ps(any, saturates);
  }
  const bool inTail = convertPortable(source + i, target + i, count - i);
  return inTail || _mm256_movemask_ps(any) != 0;
}

template <class To>
IPU_BRIDGE_AVX2 bool widenFromHalf(const Half *source, To *target, std::size_t count) {
  constexpr std::size_t block = 4 * kLanes;
  std::size_t i = 0;
  for (; i + block <= count; i += block) {
    float floats[block];
    for (std::size_t j = 0; j < block; j += kLanes)
      _mm256_storeu_ps(floats + j, load(source + i + j));
    convertPortable(floats, target + i, block);
  }
  return convertPortable(source + i, target + i, count - i);
}

} // namespace avx2

template <class From, class To>
IPU_BRIDGE_AVX2 bool convertAvx2(const From *source, To *target, std::size_t count) {
  if constexpr (std::is_same_v<To, Half>)
    return avx2::narrowToHalf(source, target, count);
  else if constexpr (std::is_same_v<From, Half>)
    return avx2::widenFromHalf(source, target, count);
  else
    return convertPortable(source, target, count);
}

} // namespace ipu_bridge

#endif
