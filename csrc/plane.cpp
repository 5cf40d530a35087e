// `Size` is the item size as a constant, which turns each memcpy into a plain unaligned move.
#include "plane.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "transpose.hpp"

namespace ipu_bridge {
namespace {

using Index = std::int64_t;

constexpr int kAnySize = 0;
constexpr Index kCacheLine = 64;
constexpr Index kShortRow = 8;   // items; below this, the loop over a row costs more than its moves
constexpr Index kTileHeight = 64;  // items
constexpr Index kTileWidth = 256;
constexpr Index kTileItems = kTileHeight * kTileWidth;

template <int Size>
[[gnu::always_inline]] inline void copyStrided(const std::byte *__restrict source, Index sourceStride,
                                               std::byte *__restrict target, Index targetStride,
                                               Index count) {
#pragma GCC unroll 4
  for (Index i = 0; i < count; ++i)
    std::memcpy(target + i * targetStride, source + i * sourceStride, Size);
}

// Rows whose stride is `Step` items. As a constant, the step lets the compiler use shuffles.
template <int Size, int Step>
void copySteppedRows(const Plane &plane, const std::byte *source, std::byte *target) {
  const auto [rows, columns, size] = plane;
  for (Index r = 0; r < rows.extent; ++r)
    copyStrided<Size>(source + r * rows.sourceStride, Step * Size, target + r * rows.targetStride,
                      Size, columns.extent);
}

template <int Size> void copyRows(const Plane &plane, const std::byte *source, std::byte *target) {
  const auto [rows, columns, size] = plane;
  for (Index r = 0; r < rows.extent; ++r) {
    const std::byte *from = source + r * rows.sourceStride;
    std::byte *to = target + r * rows.targetStride;
    if constexpr (Size != kAnySize)
      copyStrided<Size>(from, columns.sourceStride, to, Size, columns.extent);
    else
      for (Index c = 0; c < columns.extent; ++c)
        std::memcpy(to + c * size, from + c * columns.sourceStride, size);
  }
}

template <int Size> void copyColumns(const Plane &plane, const std::byte *source, std::byte *target) {
  const auto [rows, columns, size] = plane;
  for (Index c = 0; c < columns.extent; ++c)
    copyStrided<Size>(source + c * columns.sourceStride, rows.sourceStride, target + c * Size,
                      rows.targetStride, rows.extent);
}

// For a plane whose columns are contiguous in the source.
template <int Size> void copySquares(const Plane &plane, const std::byte *source, std::byte *target) {
  constexpr int side = kSquareSide<Size>;
  const auto [rows, columns, size] = plane;
  if (rows.extent < side || columns.extent < side)
    return copyRows<Size>(plane, source, target);
  // The last square of a row or column overlaps its neighbour, so there is no remainder.
  for (Index row = 0; row < rows.extent; row += side)
    for (Index column = 0; column < columns.extent; column += side) {
      const Index r = std::min(row, rows.extent - side), c = std::min(column, columns.extent - side);
      transposeSquare<Size>(source + r * Size + c * columns.sourceStride, columns.sourceStride,
                            target + r * rows.targetStride + c * Size, rows.targetStride);
    }
}

// Cuts the plane into tiles that stay in the cache while `copyTile` crosses them.
template <PlaneCopier copyTile>
void copyTiles(const Plane &plane, const std::byte *source, std::byte *target) {
  const auto [rows, columns, size] = plane;
  const Index height = kTileItems / std::min(columns.extent, kTileWidth);
  const Index width = kTileItems / std::min(rows.extent, kTileHeight);
  Plane tile = plane;
  for (Index r = 0; r < rows.extent; r += height)
    for (Index c = 0; c < columns.extent; c += width) {
      tile.rows.extent = std::min(height, rows.extent - r);
      tile.columns.extent = std::min(width, columns.extent - c);
      copyTile(tile, source + r * rows.sourceStride + c * columns.sourceStride,
               target + r * rows.targetStride + c * size);
    }
}

template <PlaneCopier copy> PlaneCopier tiledIfTransposed(const Plane &plane) {
  const Index down = std::abs(plane.rows.sourceStride);
  return down != 0 && down < std::abs(plane.columns.sourceStride) ? copyTiles<copy> : copy;
}

template <int Size> PlaneCopier chooseForSize(const Plane &plane) {
  const auto [rows, columns, size] = plane;
  if constexpr (constexpr int side = kSquareSide<Size>; side != 0)
    if (rows.sourceStride == Size && columns.sourceStride != 0 && rows.extent >= side &&
        columns.extent >= side)
      return copyTiles<copySquares<Size>>;
  if (columns.extent < kShortRow && rows.extent > columns.extent)
    return copyTiles<copyColumns<Size>>;
  switch (columns.sourceStride) {
  case -Size: return copySteppedRows<Size, -1>;
  case 0: return copySteppedRows<Size, 0>;
  case 2 * Size: return tiledIfTransposed<copySteppedRows<Size, 2>>(plane);
  default: return tiledIfTransposed<copyRows<Size>>(plane);
  }
}

} // namespace

PlaneCopier chooseCopier(const Plane &plane) {
  switch (plane.itemSize) {
  case 1: return chooseForSize<1>(plane);
  case 2: return chooseForSize<2>(plane);
  case 3: return chooseForSize<3>(plane); // 3, 6 and 12 are pixels of three channels.
  case 4: return chooseForSize<4>(plane);
  case 6: return chooseForSize<6>(plane);
  case 8: return chooseForSize<8>(plane);
  case 12: return chooseForSize<12>(plane);
  case 16: return chooseForSize<16>(plane);
  default:
    if (plane.itemSize < 4 * kCacheLine)
      return tiledIfTransposed<copyRows<kAnySize>>(plane);
    return copyRows<kAnySize>;
  }
}

} // namespace ipu_bridge
