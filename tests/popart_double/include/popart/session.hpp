#pragma once

#include "patterns/patterns.hpp"
#include <popart/sessionoptions.hpp> // written by session_options.py

#include "optimizer.hpp"

namespace popart {

struct Session {
  virtual ~Session() = default;
  void prepareDevice(bool loadEngine = true) {
    invoke("session", id, "prepare");
    if (loadEngine)
      loadEngineAndConnectStreams();
  }
  void setDeviceInfo(std::shared_ptr<DeviceInfo> device) { invoke("set_device", id, device->id); }
  void loadEngineAndConnectStreams() { invoke("session", id, "load"); }
  bool hasInfo(TensorId name) const { return invoke<bool>("has_info", id, name); }
  void weightsFromHost() { invoke("session", id, "weights_from_host"); }
  void weightsToHost() { invoke("session", id, "weights_to_host"); }
  void readWeights(const WeightsIO &io) { invoke("session", id, "read_weights", io.buffers); }
  void writeWeights(const WeightsIO &io) { invoke("session", id, "write_weights", io.buffers); }
  void setRandomSeed(std::uint64_t seed) { invoke("session", id, "set_seed", seed); }
  void run(StepIO &io) { invoke("session", id, "run", io.inputs, io.outputs); }
  TensorInfo getInfo(TensorId name) const { return {invoke<std::pair<int, Shape>>("session", id, "info", name)}; }

  template <class Made, class... Training>
  static std::unique_ptr<Made> create(const std::string &model, const DataFlow &flow, const DeviceInfo &device,
                                      const SessionOptions &options, Training... training) {
    auto made = std::make_unique<Made>();
    made->id = call([&](py::object backend) {
      return backend.attr("create_session")(py::bytes(model), flow.fields, device.id, options.toPython(), training...).template cast<int>();
    });
    return made;
  }
  int id = -1;
};

struct InferenceSession : Session {
  static auto createFromOnnxModel(const std::string &model, const DataFlow &flow, std::shared_ptr<DeviceInfo> device,
                                  const InputShapeInfo &, const SessionOptions &options,
                                  const Patterns &patterns) {
    auto made = create<InferenceSession>(model, flow, *device, options);
    invoke("set_patterns", made->id, patterns.enabled);
    return made;
  }
};

struct TrainingSession : Session {
  static auto createFromOnnxModel(const std::string &model, const DataFlow &flow, const TensorId &loss,
                                  const Optimizer &optimizer, std::shared_ptr<DeviceInfo> device,
                                  const InputShapeInfo &, const SessionOptions &options,
                                  const Patterns &patterns) {
    return create<TrainingSession>(model, flow, *device, options, loss, optimizer.fields, patterns.enabled);
  }
  void updateOptimizerFromHost(const Optimizer *optimizer) { invoke("session", id, "update_optimizer", optimizer->fields); }
};

} // namespace popart
