#pragma once

#include <array>

#include "double.hpp"

namespace popart {

enum class WeightDecayMode { Decay, L2Regularization };

struct ClipNormSettings {
  static ClipNormSettings clipAllWeights(float norm) { return {norm}; }
  float norm;
};

struct Optimizer {
  using Values = std::map<std::string, std::pair<float, bool>>;
  using Clipping = std::vector<ClipNormSettings>;
  Optimizer(std::string kind, const Values &values, const Clipping &clipping) : fields(kind, values, clipping.empty() ? 0 : clipping[0].norm, {}) {}
  virtual ~Optimizer() = default;
  void insertSpecific(const TensorId &weight, const Values &values) { std::get<3>(fields)[weight] = values; }
  static std::string name(WeightDecayMode mode) { return std::array{"/Decay", "/L2Regularization"}[int(mode)]; }
  std::tuple<std::string, Values, float, std::map<TensorId, Values>> fields;
};

} // namespace popart
