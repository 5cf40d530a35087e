#pragma once

#include <pybind11/numpy.h>

#include "convert.hpp"
#include "iarray.hpp"

namespace ipu_bridge {

// What Python calls IArray: an IArray together with the NumPy array that keeps its memory alive.
// Create and destroy it only while holding the GIL.
class OwningArray : public IArray {
public:
  // Shares the tensor's memory if it is dense, and gathers it otherwise.
  static OwningArray wrap(const pybind11::object &tensor);

  OwningArray convertedTo(DType type, Kernels kernels) const;

  const pybind11::array &numpy() const { return array_; }
  bool saturated() const { return saturated_; }

private:
  OwningArray(pybind11::array dense, DType type, bool saturated = false);

  pybind11::array array_;
  bool saturated_;
};

} // namespace ipu_bridge
