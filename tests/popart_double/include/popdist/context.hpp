#pragma once

#include <popart/double.hpp>

namespace popdist {
inline unsigned getDeviceId(unsigned ipusPerReplica) { return popart::invoke<unsigned>("assigned_id", ipusPerReplica); }
} // namespace popdist
