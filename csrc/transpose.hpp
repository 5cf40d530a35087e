// Transposes a small square of items in registers.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace ipu_bridge {

#if defined(__SSE2__) // Every x86-64 processor has it.

// The side of the square for items of `Size` bytes, or 0 if there is no kernel for them.
template <int Size> inline constexpr int kSquareSide = Size < 16 && 16 % Size == 0 ? 16 / Size : 0;

template <int Size> void interleave(__m128i a, __m128i b, __m128i &low, __m128i &high) {
  if constexpr (Size == 1)
    low = _mm_unpacklo_epi8(a, b), high = _mm_unpackhi_epi8(a, b);
  else if constexpr (Size == 2)
    low = _mm_unpacklo_epi16(a, b), high = _mm_unpackhi_epi16(a, b);
  else if constexpr (Size == 4)
    low = _mm_unpacklo_epi32(a, b), high = _mm_unpackhi_epi32(a, b);
  else
    low = _mm_unpacklo_epi64(a, b), high = _mm_unpackhi_epi64(a, b);
}

template <int Size>
[[gnu::always_inline]] inline void transposeSquare(const std::byte *source, std::int64_t sourceStride,
                                                   std::byte *target, std::int64_t targetStride) {
  constexpr int side = kSquareSide<Size>;
  __m128i lines[side];
  for (int i = 0; i < side; ++i)
    lines[i] = _mm_loadu_si128(reinterpret_cast<const __m128i *>(source + i * sourceStride));
  // A perfect shuffle rotates the bits of an item's position by one; these rounds swap its halves.
  for (int round = 1; round < side; round *= 2) {
    __m128i next[side];
    for (int i = 0; i < side / 2; ++i)
      interleave<Size>(lines[i], lines[i + side / 2], next[2 * i], next[2 * i + 1]);
    for (int i = 0; i < side; ++i)
      lines[i] = next[i];
  }
  for (int i = 0; i < side; ++i)
    _mm_storeu_si128(reinterpret_cast<__m128i *>(target + i * targetStride), lines[i]);
}

#else

template <int Size> inline constexpr int kSquareSide = 0;
template <int Size> void transposeSquare(const std::byte *, std::int64_t, std::byte *, std::int64_t);

#endif

} // namespace ipu_bridge
