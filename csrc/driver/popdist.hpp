#pragma once

#include "bindings.hpp"

namespace ipu_bridge {

// What a process that poprun started needs from PopDist.
void bindPopdist(py::module_ &module);

} // namespace ipu_bridge
