#pragma once

#include <pybind11/numpy.h>

namespace ipu_bridge {

// A plain NumPy view, with any strides, of a NumPy, DLPack or buffer-protocol tensor. The view keeps
// the tensor's memory alive. Throws InputError for anything else.
pybind11::array borrow(const pybind11::object &tensor);

} // namespace ipu_bridge
