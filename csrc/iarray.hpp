#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "dtype.hpp"
#include "error.hpp"

namespace ipu_bridge {

using Shape = std::vector<std::int64_t>;

// A dense, aligned, row-major tensor in memory that someone else owns. It has the methods of
// popart::IArray, and needs neither PopART nor Python.
class IArray {
public:
  IArray(void *data, DType type, Shape shape) : data_(data), type_(type), shape_(std::move(shape)) {}

  void *data() const { return data_; }
  DType dataType() const { return type_; }
  std::size_t rank() const { return shape_.size(); }
  const Shape &shape() const { return shape_; }

  std::int64_t dim(std::int64_t axis) const {
    if (axis < 0 || static_cast<std::size_t>(axis) >= rank())
      throw InputError("A tensor of rank " + std::to_string(rank()) + " has no axis " +
                       std::to_string(axis));
    return shape_[static_cast<std::size_t>(axis)];
  }

  std::size_t nelms() const {
    std::size_t count = 1;
    for (std::int64_t extent : shape_)
      count *= static_cast<std::size_t>(extent);
    return count;
  }

private:
  void *data_;
  DType type_;
  Shape shape_;
};

} // namespace ipu_bridge
