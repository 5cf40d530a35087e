#pragma once

#include "double.hpp"

namespace popart {

struct ClipNormSettings {
  static ClipNormSettings clipAllWeights(float norm) { return {norm}; }
  float norm;
};

struct Optimizer {
  using Values = std::map<std::string, std::pair<float, bool>>;
  using Clipping = std::vector<ClipNormSettings>;
  Optimizer(std::string kind, const Values &values, const Clipping &clipping) : fields(kind, values, clipping.empty() ? 0 : clipping[0].norm) {}
  virtual ~Optimizer() = default;
  std::tuple<std::string, Values, float> fields;
};

} // namespace popart
