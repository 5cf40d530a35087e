// Reduces a view to as few axes as possible, then copies it one plane at a time.
#include "gather.hpp"

#include <algorithm>
#include <cstdlib>

#include "plane.hpp"

namespace ipu_bridge {
namespace {

// Drops axes of one element, and joins neighbours that step through memory as one axis would.
std::vector<Axis> coalesce(const StridedView &view) {
  std::vector<Axis> axes;
  for (std::size_t i = 0; i < view.shape.size(); ++i) {
    const std::int64_t extent = view.shape[i], stride = view.strides[i];
    if (extent == 1)
      continue;
    if (!axes.empty() && axes.back().sourceStride == stride * extent)
      axes.back() = {axes.back().extent * extent, stride, 0};
    else
      axes.push_back({extent, stride, 0});
  }
  auto stride = static_cast<std::int64_t>(view.itemSize);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->targetStride = stride;
    stride *= axis->extent;
  }
  return axes;
}

Axis takeLast(std::vector<Axis> &axes) {
  if (axes.empty())
    return {1, 0, 0};
  const Axis last = axes.back();
  axes.pop_back();
  return last;
}

// Removes the two axes that the inner loops run over.
Plane takePlane(std::vector<Axis> &axes, std::int64_t itemSize) {
  // A contiguous run is copied as one wide item.
  if (!axes.empty() && axes.back().sourceStride == itemSize)
    itemSize *= takeLast(axes).extent;
  const Axis columns = takeLast(axes);

  // Pairing the target's fastest axis with the source's uses whole cache lines on both sides.
  auto fastest = axes.end();
  std::int64_t step = std::abs(columns.sourceStride);
  for (auto axis = axes.begin(); axis != axes.end(); ++axis)
    if (axis->sourceStride != 0 && std::abs(axis->sourceStride) < step) {
      fastest = axis;
      step = std::abs(axis->sourceStride);
    }
  if (fastest != axes.end())
    std::rotate(fastest, fastest + 1, axes.end());
  return {takeLast(axes), columns, itemSize};
}

void copyPlanes(const Axis *axis, const Axis *end, const Plane &plane, PlaneCopier copy,
                const std::byte *source, std::byte *target) {
  if (axis == end)
    return copy(plane, source, target);
  for (std::int64_t i = 0; i < axis->extent; ++i)
    copyPlanes(axis + 1, end, plane, copy, source + i * axis->sourceStride,
               target + i * axis->targetStride);
}

} // namespace

void gather(const StridedView &view, void *target) {
  if (std::count(view.shape.begin(), view.shape.end(), 0) > 0)
    return;
  std::vector<Axis> axes = coalesce(view);
  const Plane plane = takePlane(axes, static_cast<std::int64_t>(view.itemSize));
  copyPlanes(axes.data(), axes.data() + axes.size(), plane, chooseCopier(plane),
             static_cast<const std::byte *>(view.data), static_cast<std::byte *>(target));
}

} // namespace ipu_bridge
