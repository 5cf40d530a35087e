// Element-wise conversions, as loops that any compiler can vectorise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "floats.hpp"

namespace ipu_bridge {

template <class To, class From> To convertOne(From value) {
  if constexpr (std::is_same_v<To, Half>)
    return toHalf(toFloat(value));
  else if constexpr (std::is_same_v<To, BFloat16>)
    return toBFloat16(toFloat(value));
  else if constexpr (std::is_enum_v<From>)
    return toFloat(value);
  else
    return static_cast<To>(value);
}

// Not zero if `value` is finite and beyond the range of `To`. An integer, as compilers vectorise a
// running OR of integers but not of bools.
template <class To, class From> std::uint32_t outOfRange([[maybe_unused]] From value) {
  if constexpr (std::is_same_v<To, Half>)
    return saturatesHalf(toFloat(value));
  else if constexpr (std::is_same_v<To, float> && std::is_same_v<From, double>)
    return (std::fabs(static_cast<float>(value)) == kInfinity) & (std::fabs(value) < kInfinity);
  else if constexpr (std::is_same_v<To, std::int32_t>)
    return (static_cast<std::uint64_t>(value) + 0x80000000u) >> 32;
  else if constexpr (std::is_same_v<To, std::uint32_t>)
    return value >> 32;
  else
    return 0;
}

// Returns whether any value was out of range. Always inlined, so that it is compiled for the
// instruction set of its caller.
template <class From, class To>
[[gnu::always_inline]] inline bool convertPortable(const From *__restrict source,
                                                   To *__restrict target, std::size_t count) {
  std::uint32_t any = 0;
  for (std::size_t i = 0; i < count; ++i) {
    target[i] = convertOne<To>(source[i]);
    any |= outOfRange<To>(source[i]);
  }
  return any != 0;
}

} // namespace ipu_bridge
