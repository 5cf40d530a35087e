#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <popart/optimizer.hpp>
#include <popart/patterns/patterns.hpp>
#include <popart/sessionoptions.hpp>

namespace ipu_bridge {

// By PopART's keys: each value, and whether it is fixed.
using OptimizerValues = std::map<std::string, std::pair<float, bool>>;

struct OptimizerSettings {
  std::string mode = "SGD"; // or the name of an AdamMode, "RMSProp" or "CenteredRMSProp"
  OptimizerValues values;
  std::map<std::string, OptimizerValues> byWeight; // for the weights that do not take `values`
  std::optional<float> maxGradientNorm;
  bool decoupledDecay = false; // the decay shrinks the weights, and is not added to the gradient
  bool tensorflowVariant = false; // of RMSProp
};

std::unique_ptr<popart::Optimizer> makeOptimizer(const OptimizerSettings &settings);

// Sets the session options that the optimizer's arithmetic depends on.
void adaptOptions(const OptimizerSettings &settings, popart::SessionOptions &options);

// PopART's default patterns, but for those that break this optimizer.
popart::Patterns patternsFor(const OptimizerSettings &settings);

} // namespace ipu_bridge
