#include "plane.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace ipu_bridge {
namespace {

void copyItems(const Plane &plane, const std::byte *source, std::byte *target) {
  const auto [rows, columns, size] = plane;
  for (std::int64_t r = 0; r < rows.extent; ++r)
    for (std::int64_t c = 0; c < columns.extent; ++c)
      std::memcpy(target + r * rows.targetStride + c * size,
                  source + r * rows.sourceStride + c * columns.sourceStride, size);
}

} // namespace

PlaneCopier chooseCopier(const Plane &) { return copyItems; }

} // namespace ipu_bridge
