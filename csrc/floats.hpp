// Exact conversions of one number to and from the 16-bit formats, in portable C++.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace ipu_bridge {

enum class Half : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

inline constexpr float kHalfMax = 65504.0f;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To, class From> To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float toFloat(float value) { return value; }

inline float toFloat(BFloat16 value) {
  return bitCast<float>(static_cast<std::uint32_t>(value) << 16);
}

inline float toFloat(Half value) {
  const auto bits = static_cast<std::int32_t>(value);
  const std::int32_t magnitude = bits & 0x7fff;
  const std::int32_t subnormal = bitCast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const std::int32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const std::int32_t wide = magnitude < 0x400 ? subnormal : (magnitude << 13) + (rebias << 23);
  return bitCast<float>(wide | static_cast<std::uint32_t>(bits & 0x8000) << 16);
}

// The bits of a double's significand that a float lacks.
inline constexpr std::uint64_t kDroppedBits = (std::uint64_t{1} << 29) - 1;

// A float that becomes the same half as `value` would. Rounding to odd keeps a trace of the dropped
// bits, so that the second rounding sees no false tie. Finite values stay finite.
inline float toFloat(double value) {
  constexpr double largest = std::numeric_limits<float>::max();
  const double magnitude = std::fabs(value);
  if ((magnitude > largest) & (magnitude < kInfinity))
    value = std::copysign(largest, value);
  const auto bits = bitCast<std::uint64_t>(value);
  const std::uint64_t odd = (bits | ((bits & kDroppedBits) + kDroppedBits)) & ~kDroppedBits;
  return static_cast<float>(bitCast<double>(odd));
}

inline bool saturatesHalf(float value) {
  const float magnitude = std::fabs(value);
  return (magnitude > kHalfMax) & (magnitude < kInfinity);
}

// Rounds to nearest even. Finite values saturate, as on the IPU.
inline Half toHalf(float value) {
  const auto bits = bitCast<std::uint32_t>(value);
  const auto magnitude = static_cast<std::int32_t>(bits & 0x7fffffff);
  // Floats just above 0.5 are as far apart as subnormal halves, so the addition does the rounding.
  const std::int32_t subnormal =
      bitCast<std::int32_t>(std::fabs(value) + 0.5f) - bitCast<std::int32_t>(0.5f);
  const std::int32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  std::int32_t half = magnitude < bitCast<std::int32_t>(0x1p-14f) ? subnormal : normal;
  half = magnitude > bitCast<std::int32_t>(kHalfMax) ? 0x7bff : half;
  half = magnitude == bitCast<std::int32_t>(kInfinity) ? 0x7c00 : half;
  half = magnitude > bitCast<std::int32_t>(kInfinity) ? 0x7e00 : half;
  return static_cast<Half>(half | (bits >> 16 & 0x8000));
}

// Rounds to nearest even.
inline BFloat16 toBFloat16(float value) {
  const auto bits = bitCast<std::uint32_t>(value);
  const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  return static_cast<BFloat16>((std::isnan(value) ? bits | 0x400000 : rounded) >> 16);
}

} // namespace ipu_bridge
