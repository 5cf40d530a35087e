#include "optimizer.hpp"

#include <stdexcept>
#include <vector>

#include <popart/adam.hpp>
#include <popart/adaptive.hpp>
#include <popart/sgd.hpp>

#include "bindings.hpp"

namespace ipu_bridge {
namespace {

template <class Family, class... Arguments>
std::unique_ptr<popart::Optimizer> make(const OptimizerSettings &settings, const Arguments &...arguments) {
  auto optimizer = std::make_unique<Family>(settings.values, arguments...);
  for (const auto &[weight, values] : settings.byWeight)
    optimizer->insertSpecific(weight, values);
  return optimizer;
}

} // namespace

std::unique_ptr<popart::Optimizer> makeOptimizer(const OptimizerSettings &settings) {
  using popart::AdamMode, popart::AdaptiveMode;
  static const std::map<std::string, AdamMode> adamModes{{"Adam", AdamMode::Adam},
                                                         {"AdamNoBias", AdamMode::AdamNoBias},
                                                         {"Lamb", AdamMode::Lamb},
                                                         {"LambNoBias", AdamMode::LambNoBias}};
  static const std::map<std::string, AdaptiveMode> adaptiveModes{
      {"RMSProp", AdaptiveMode::RMSProp}, {"CenteredRMSProp", AdaptiveMode::CenteredRMSProp}};
  std::vector<popart::ClipNormSettings> clipping;
  if (settings.maxGradientNorm)
    clipping.push_back(popart::ClipNormSettings::clipAllWeights(*settings.maxGradientNorm));
  const auto full = popart::DataType::FLOAT;
  // Only when it is kept apart from the accumulator is the velocity the one that checkpoints hold.
  if (settings.mode == "SGD")
    return make<popart::SGD>(settings, clipping, popart::SGDAccumulatorAndMomentum::Separate, full, full);
  const auto decay =
      settings.decoupledDecay ? popart::WeightDecayMode::Decay : popart::WeightDecayMode::L2Regularization;
  if (const auto found = adamModes.find(settings.mode); found != adamModes.end())
    return make<popart::Adam>(settings, found->second, decay, full, full, full, clipping);
  const auto found = adaptiveModes.find(settings.mode);
  if (found == adaptiveModes.end() || !clipping.empty()) // Adaptive takes no clipping
    throw std::invalid_argument("PopART has no optimizer " + settings.mode + " with these settings");
  return make<popart::Adaptive>(settings, found->second, decay, full, full, full, full,
                                settings.tensorflowVariant);
}

void adaptOptions(const OptimizerSettings &settings, popart::SessionOptions &options) {
  // SGD's mean misses Nesterov's direct term, so SGD gets the sum, and values that divide it.
  options.accumulationAndReplicationReductionType =
      settings.mode == "SGD" ? popart::ReductionType::Sum : popart::ReductionType::Mean;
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
      .def(py::init<>())
      .def_readwrite("mode", &OptimizerSettings::mode)
      .def_readwrite("values", &OptimizerSettings::values)
      .def_readwrite("by_weight", &OptimizerSettings::byWeight)
      .def_readwrite("max_gradient_norm", &OptimizerSettings::maxGradientNorm)
      .def_readwrite("decoupled_decay", &OptimizerSettings::decoupledDecay)
      .def_readwrite("tensorflow_variant", &OptimizerSettings::tensorflowVariant);
}

} // namespace ipu_bridge
