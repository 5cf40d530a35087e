// The gather's inner loops: copying a two-dimensional slice.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ipu_bridge {

struct Axis {
  std::int64_t extent;
  std::int64_t sourceStride; // in bytes
  std::int64_t targetStride;
};

// The items of a row are adjacent in the target.
struct Plane {
  Axis rows;
  Axis columns;
  std::int64_t itemSize;
};

using PlaneCopier = void (*)(const Plane &, const std::byte *source, std::byte *target);

PlaneCopier chooseCopier(const Plane &plane);

} // namespace ipu_bridge
