// The bindings of ipu_bridge._popart, which _popart.pyi documents.
#include <exception>

#include <popart/error.hpp>
#include <poplar/exceptions.hpp>

#include "bindings.hpp"
#include "popdist.hpp"
#include "session.hpp"

namespace ipu_bridge {
namespace {

void raise(const char *type, const std::string &message) {
  py::set_error(py::module_::import("ipu_bridge.errors").attr(type), message.c_str());
}

void raiseFault(const char *type, const std::exception &error) {
  const std::string message = std::string("The IPU failed: ") + error.what();
  py::set_error(py::module_::import("ipu_bridge.runtime.popart.faults").attr(type), message.c_str());
}

// Poplar's and PopLibs' exceptions derive from std::exception, but not from PopART's.
void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const py::builtin_exception &) {
    throw;
  } catch (const InputError &error) {
    raise("InputError", error.what());
  } catch (const OptionError &error) {
    raise("OptionError", error.what());
  } catch (const popart::memory_allocation_err &error) {
    raise("DeviceError", std::string("The model does not fit the IPU's memory. `ipu-bridge report` or "
                                     "model.report() shows what takes it, and what would help. "
                                     "Poplar says: ") + error.what());
  } catch (const poplar::invalid_option &error) {
    raise("OptionError", std::string("Poplar refuses one of engine_options or popart_options: ") + error.what());
  } catch (const poplar::recoverable_runtime_error &error) {
    // The other actions reset links, the partition or the machine, which takes an operator.
    const bool reloadHelps = error.getRecoveryAction() == poplar::RecoveryAction::IPU_RESET;
    raiseFault(reloadHelps ? "TransientFault" : "FatalFault", error);
  } catch (const poplar::system_runtime_error &error) {
    raiseFault("FatalFault", error);
  } catch (const std::exception &error) {
    raise("DeviceError", std::string("The Poplar SDK failed: ") + error.what());
  }
}

popart::DeviceManager &manager() { return popart::DeviceManager::createDeviceManager(); }

// The dict, which the caller holds, keeps the memory alive.
Arrays borrow(const py::dict &arrays) {
  Arrays found;
  for (const auto &[name, array] : arrays) {
    const auto typeName = array.attr("dataType")().cast<std::string>();
    const DTypeInfo *type = findDType(&DTypeInfo::popart, std::string_view(typeName));
    if (!type)
      throw InputError("PopART has no type " + typeName);
    auto *data = reinterpret_cast<void *>(array.attr("data")().cast<std::uintptr_t>());
    found.emplace(name.cast<std::string>(), IArray(data, type->type, array.attr("shape")().cast<Shape>()));
  }
  return found;
}

void run(Session &session, const py::dict &inputs, const py::dict &outputs) {
  Arrays in = borrow(inputs), out = borrow(outputs);
  py::gil_scoped_release released;
  session.run(in, out);
}

template <void (Session::*transfer)(Arrays &)> void withWeights(Session &session, const py::dict &weights) {
  Arrays arrays = borrow(weights);
  py::gil_scoped_release released;
  (session.*transfer)(arrays);
}

void bindDevices(py::module_ &module) {
  py::class_<popart::DeviceInfo, Device>(module, "Device", py::module_local())
      .def_property_readonly("ipus", &popart::DeviceInfo::getNumIpus)
      .def_property_readonly("tiles", &popart::DeviceInfo::getTilesPerIPU)
      .def_property_readonly("architecture", &popart::DeviceInfo::getIpuVersion)
      .def("detach", &popart::DeviceInfo::detach, WithoutGil());
  module.def(
      "list_devices", [](int ipus) { return manager().enumerateDevices(popart::SyncPattern::Full, ipus); },
      WithoutGil());
  module.def("try_acquire", [](int ipus) { return manager().tryAcquireAvailableDevice(ipus); }, WithoutGil());
  module.def(
      "create_offline_device",
      [](const std::map<std::string, std::string> &options) { return manager().createOfflineIPUDevice(options); },
      WithoutGil());
  module.def(
      "create_ipu_model",
      [](const std::map<std::string, std::string> &options) { return manager().createIpuModelDevice(options); },
      WithoutGil());
}

void bindSessions(py::module_ &module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init<>())
      .def_readwrite("batches_per_step", &Settings::batchesPerStep)
      .def_readwrite("replicas", &Settings::replicas)
      .def_readwrite("sharded", &Settings::sharded)
      .def_readwrite("pipelining", &Settings::pipelining)
      .def_readwrite("constant_weights", &Settings::constantWeights)
      .def_readwrite("tied_gather", &Settings::tiedGather)
      .def_readwrite("overlap", &Settings::overlap)
      .def_readwrite("partials", &Settings::partials)
      .def_readwrite("cache_path", &Settings::cachePath)
      .def_readwrite("options", &Settings::options)
      .def_readwrite("accumulation", &Settings::accumulation)
      .def_readwrite("recompute", &Settings::recompute)
      .def_readwrite("global_replicas", &Settings::globalReplicas)
      .def_readwrite("replica_offset", &Settings::replicaOffset);
  py::class_<Session>(module, "Session")
      .def(py::init([](const std::string &model, const std::vector<std::string> &anchors, Device device,
                       const Settings &settings, const std::optional<OptimizerSettings> &optimizer) {
        py::gil_scoped_release released; // this compiles, for minutes
        return std::make_unique<Session>(model, anchors, device, settings, optimizer);
      }))
      .def("load", &Session::load, WithoutGil())
      .def("has_tensor", &Session::hasTensor)
      .def("run", run)
      .def("read_weights", withWeights<&Session::readWeights>)
      .def("write_weights", withWeights<&Session::writeWeights>)
      .def("set_optimizer", &Session::setOptimizer, WithoutGil())
      .def("set_seed", &Session::setSeed, WithoutGil());
}

} // namespace
} // namespace ipu_bridge

PYBIND11_MODULE(_popart, module) {
  module.doc() = "The PopART driver.";
  pybind11::register_local_exception_translator(ipu_bridge::translate);
  ipu_bridge::bindDevices(module);
  ipu_bridge::bindPopdist(module);
  ipu_bridge::bindOptimizer(module);
  ipu_bridge::bindSessions(module);
}
