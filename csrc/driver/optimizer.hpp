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

struct OptimizerSettings {
  std::string kind;                                      // "sgd", "adam" or "adamw"
  std::map<std::string, std::pair<float, bool>> values;  // PopART's keys, and whether each is fixed
  std::optional<float> maxGradientNorm;
};

std::unique_ptr<popart::Optimizer> makeOptimizer(const OptimizerSettings &settings);

// Sets the session options that the optimizer's arithmetic depends on.
void adaptOptions(const OptimizerSettings &settings, popart::SessionOptions &options);

// PopART's default patterns, but for those that break this optimizer.
popart::Patterns patternsFor(const OptimizerSettings &settings);

} // namespace ipu_bridge
