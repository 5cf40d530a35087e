#pragma once

#include <popart/double.hpp>

namespace popdist {
inline void advanceBackend(const char *state) {
  popart::call([&](popart::py::object backend) { backend.attr("popdist").attr("advance")(state); });
}
inline void registerDefaultBackend() { advanceBackend("registered"); }
inline void initializeBackend() { advanceBackend("initialized"); }
inline void finalizeBackend() { advanceBackend("finalized"); }
} // namespace popdist
