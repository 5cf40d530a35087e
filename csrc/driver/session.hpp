#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <popart/devicemanager.hpp>
#include <popart/session.hpp>
#include <popart/stepio.hpp>

#include "array.hpp"
#include "optimizer.hpp"
#include "options.hpp"

namespace ipu_bridge {

using Device = std::shared_ptr<popart::DeviceInfo>;
using Arrays = std::map<std::string, PopartArray>;

struct Settings {
  int batchesPerStep = 1;
  int replicas = 1;
  bool sharded = false;
  bool pipelining = false;
  bool constantWeights = true;
  bool tiedGather = false; // in inference, a table is also the weight of a product
  bool overlap = false;    // results leave through the I/O tiles, while the next batch computes
  std::string partials = "float";
  std::string cachePath; // empty for no engine cache
  std::map<std::string, Words> options; // for setOption; they override the other settings
  // For training.
  int accumulation = 1;
  bool recompute = false;
  int globalReplicas = 0; // over all processes; 0 if there is only this one
  int replicaOffset = 0;
};

// A compiled graph on a device. It needs neither Python nor its lock.
class Session {
public:
  // Compiles, and needs no attached device for that. With an optimizer it trains,
  // and the first anchor is the loss.
  Session(const std::string &model, const std::vector<std::string> &anchors, Device device,
          const Settings &settings, const std::optional<OptimizerSettings> &optimizer);

  void load(Device device);
  bool hasTensor(const std::string &name) const;
  void run(Arrays &inputs, Arrays &outputs);
  void readWeights(Arrays &weights);
  void writeWeights(Arrays &weights);
  void setOptimizer(const OptimizerSettings &optimizer);
  void setSeed(std::uint64_t seed);

private:
  void check(const std::string &name, const PopartArray &array, std::size_t copies) const;
  popart::WeightsIO weightsIo(Arrays &weights) const;

  std::unique_ptr<popart::Session> session_;
  popart::TrainingSession *training_ = nullptr;
  std::size_t microBatches_;
};

} // namespace ipu_bridge
