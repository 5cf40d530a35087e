// The changes of element type that a tensor undergoes on its way to the device and back.
#pragma once

#include "iarray.hpp"

namespace ipu_bridge {

enum class Kernels { Fastest, Portable };

// Writes `source` as `type` to `target`, and returns whether a value was clamped to the range of
// float16.
using Converter = bool (*)(const IArray &source, DType type, void *target, Kernels kernels);

// Throws InputError for a pair that has no conversion. The converter throws it for a value that
// does not fit.
Converter findConverter(DType from, DType to);

} // namespace ipu_bridge
