#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace ipu_bridge {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bindOptimizer(py::module_ &module);

} // namespace ipu_bridge
