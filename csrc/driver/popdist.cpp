#include "popdist.hpp"

#include <popart/devicemanager.hpp>
#include <popdist/backend.hpp>
#include <popdist/context.hpp>

namespace ipu_bridge {

void bindPopdist(py::module_ &module) {
  module.def(
      "try_acquire_assigned",
      [](unsigned ipusPerReplica) {
        const auto id = static_cast<int>(popdist::getDeviceId(ipusPerReplica));
        return popart::DeviceManager::createDeviceManager().tryAcquireDeviceById(id);
      },
      WithoutGil());
  module.def(
      "start_popdist",
      [] {
        popdist::registerDefaultBackend();
        popdist::initializeBackend();
      },
      WithoutGil());
  module.def("stop_popdist", [] { popdist::finalizeBackend(); }, WithoutGil());
}

} // namespace ipu_bridge
