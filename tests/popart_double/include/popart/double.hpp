// The PopART calls that the driver uses. Each is handed to tests/popart_double/backend.py.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <poplar/exceptions.hpp>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace popart {

namespace py = pybind11;
using TensorId = std::string;
using Shape = std::vector<std::int64_t>;
using Strings = std::map<std::string, std::string>;

enum class DataType { BOOL, INT8, INT16, INT32, UINT8, UINT16, UINT32, FLOAT16, FLOAT };
enum class SyncPattern { Full };
enum class TileSet { Compute, IO };
enum class ExchangeStrategy { JustInTime, OverlapInnerLoop };

struct error : std::runtime_error { using std::runtime_error::runtime_error; };
struct memory_allocation_err : error { using error::error; };

// `body` gets the backend, with the GIL held. What the backend raises becomes the SDK's exception.
template <class Body> auto call(Body body) {
  py::gil_scoped_acquire held;
  try {
    return body(py::module_::import("tests.popart_double.backend").attr("current"));
  } catch (py::error_already_set &raised) {
    const std::string message = py::str(raised.value());
    if (raised.matches(PyExc_MemoryError))
      throw memory_allocation_err(message);
    const std::string type = py::str(raised.type().attr("__name__"));
    if (type == "NeedsIpuReset")
      throw poplar::recoverable_runtime_error(poplar::RecoveryAction::IPU_RESET, message);
    if (type == "NeedsPartitionReset")
      throw poplar::recoverable_runtime_error(poplar::RecoveryAction::PARTITION_RESET, message);
    if (type == "Unrecoverable")
      throw poplar::unrecoverable_runtime_error(message);
    if (type == "InvalidOption")
      throw poplar::invalid_option(message);
    if (raised.matches(PyExc_OSError))
      throw poplar::poplar_error(message);
    throw error(message);
  }
}

template <class Result = void, class... Arguments> Result invoke(const char *name, Arguments... arguments) {
  return call([&](py::object backend) { return backend.attr(name)(arguments...).template cast<Result>(); });
}

struct IArray {
  virtual ~IArray() = default;
  virtual void *data() = 0;
  virtual DataType dataType() const = 0;
  virtual std::size_t rank() const = 0;
  virtual std::int64_t dim(std::size_t) const = 0;
  virtual std::size_t nelms() const = 0;
  virtual const Shape shape() const = 0;
};

using Buffer = std::tuple<std::uintptr_t, int, Shape>; // address, DataType, shape
using Buffers = std::map<TensorId, Buffer>;

struct StepIO {
  StepIO(std::map<TensorId, IArray &> in, std::map<TensorId, IArray &> out) : inputs(describe(in)), outputs(describe(out)) {}
  static Buffers describe(const std::map<TensorId, IArray &> &arrays) {
    Buffers found;
    for (const auto &[name, array] : arrays) {
      Shape shape;
      for (std::size_t axis = 0; axis < array.rank(); ++axis)
        shape.push_back(array.dim(axis));
      if (shape != array.shape())
        throw error("dim() and shape() disagree");
      found[name] = {reinterpret_cast<std::uintptr_t>(array.data()), int(array.dataType()), shape};
    }
    return found;
  }
  Buffers inputs, outputs;
};

struct TensorInfo {
  DataType dataType() const { return DataType(fields.first); }
  std::int64_t nelms() const {
    std::int64_t count = 1;
    for (auto size : fields.second)
      count *= size;
    return count;
  }
  std::pair<int, Shape> fields;
};

struct MutableVoidData { void *data; TensorInfo info; };

struct WeightsIO {
  void insert(TensorId name, MutableVoidData weight) {
    buffers[name] = {reinterpret_cast<std::uintptr_t>(weight.data), weight.info.fields.first, weight.info.fields.second};
  }
  Buffers buffers;
};

struct DeviceInfo {
  int getNumIpus() const { return invoke<int>("device_field", id, "ipus"); }
  int getTilesPerIPU() const { return invoke<int>("device_field", id, "tiles"); }
  std::string getIpuVersion() const { return invoke<std::string>("device_field", id, "architecture"); }
  void detach() { invoke("detach", id); }
  int id;
};

struct DeviceManager {
  using Device = std::shared_ptr<DeviceInfo>;
  static DeviceManager &createDeviceManager() {
    static DeviceManager manager;
    return manager;
  }
  static Device wrap(int id) { return id < 0 ? nullptr : std::make_shared<DeviceInfo>(DeviceInfo{id}); }
  std::vector<Device> enumerateDevices(SyncPattern, int ipus) {
    std::vector<Device> found;
    for (int id : invoke<std::vector<int>>("enumerate", ipus))
      found.push_back(wrap(id));
    return found;
  }
  Device tryAcquireAvailableDevice(int ipus) { return wrap(invoke<int>("try_acquire", ipus)); }
  Device tryAcquireDeviceById(int id) { return wrap(invoke<int>("try_acquire_by_id", id)); }
  Device createOfflineIPUDevice(const Strings &options) { return wrap(invoke<int>("create_offline", options)); }
  Device createIpuModelDevice(const Strings &options) { return wrap(invoke<int>("create_ipu_model", options)); }
};

struct AnchorReturnType {
  AnchorReturnType(std::string type, TileSet tiles = TileSet::Compute, ExchangeStrategy strategy = ExchangeStrategy::JustInTime)
      : name(type + (tiles == TileSet::IO ? " IO" : "") + (strategy == ExchangeStrategy::OverlapInnerLoop ? " OverlapInnerLoop" : "")) {}
  std::string name;
};

struct DataFlow {
  DataFlow(int batches, std::vector<TensorId> anchors, const AnchorReturnType &type) : fields(batches, anchors, type.name) {}
  std::tuple<int, std::vector<TensorId>, std::string> fields;
};

struct InputShapeInfo {};

} // namespace popart
