// The dtype table, in terms of Python objects.
#pragma once

#include <string>

#include <pybind11/numpy.h>

#include "dtype.hpp"

namespace ipu_bridge {

namespace py = pybind11;

const py::dtype &toNumpy(DType type);

// Ignores byte order. Throws InputError for a dtype that is not in the table.
DType fromNumpy(const py::dtype &dtype);

// Like `numpy.dtype(value)`, but throws InputError.
py::dtype parseNumpy(const py::object &value);

py::object convertDType(const py::object &value, const std::string &source,
                        const std::string &target);

} // namespace ipu_bridge
