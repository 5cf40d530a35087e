#include "optimizer.hpp"

#include <vector>

#include <popart/adam.hpp>
#include <popart/sgd.hpp>

#include "bindings.hpp"

namespace ipu_bridge {

std::unique_ptr<popart::Optimizer> makeOptimizer(const OptimizerSettings &settings) {
  std::vector<popart::ClipNormSettings> clipping;
  if (settings.maxGradientNorm)
    clipping.push_back(popart::ClipNormSettings::clipAllWeights(*settings.maxGradientNorm));
  const auto full = popart::DataType::FLOAT;
  // Only when it is kept apart from the accumulator is the velocity the one that checkpoints hold.
  if (settings.kind == "sgd")
    return std::make_unique<popart::SGD>(settings.values, clipping,
                                         popart::SGDAccumulatorAndMomentum::Separate, full, full);
  const auto decay = settings.kind == "adamw" ? popart::WeightDecayMode::Decay
                                              : popart::WeightDecayMode::L2Regularization;
  return std::make_unique<popart::Adam>(settings.values, popart::AdamMode::Adam, decay, full, full,
                                        full, clipping);
}

void adaptOptions(const OptimizerSettings &settings, popart::SessionOptions &options) {
  // SGD's mean misses Nesterov's direct term, so SGD gets the sum, and values that divide it.
  options.accumulationAndReplicationReductionType =
      settings.kind == "sgd" ? popart::ReductionType::Sum : popart::ReductionType::Mean;
  // A pipeline updates one IPU after another by default, but the norm needs all their gradients.
  auto &schedule = options.accumulateOuterFragmentSettings.schedule;
  if (settings.maxGradientNorm && options.enablePipelining &&
      schedule == popart::AccumulateOuterFragmentSchedule::Serial)
    schedule = popart::AccumulateOuterFragmentSchedule::Scheduler;
}

popart::Patterns patternsFor(const OptimizerSettings &settings) {
  popart::Patterns patterns;
  // With two weights, this pattern moves the sum of their norms into the loop that accumulates
  // their gradients, and the schedule then has a cycle.
  if (settings.maxGradientNorm)
    patterns.enablePattern("SumToAdd", false);
  return patterns;
}

void bindOptimizer(py::module_ &module) {
  py::class_<OptimizerSettings>(module, "OptimizerSettings")
      .def(py::init<std::string, decltype(OptimizerSettings::values), std::optional<float>>());
}

} // namespace ipu_bridge
