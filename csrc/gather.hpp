#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ipu_bridge {

// Any view of memory. Strides are in bytes and may be negative or zero; nothing need be aligned.
struct StridedView {
  const void *data;
  std::size_t itemSize;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
};

// Writes the view's elements to `target` in row-major order.
void gather(const StridedView &view, void *target);

} // namespace ipu_bridge
