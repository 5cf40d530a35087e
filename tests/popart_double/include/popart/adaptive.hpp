#pragma once

#include "optimizer.hpp"

namespace popart {

enum class AdaptiveMode { RMSProp, CenteredRMSProp };

struct Adaptive : Optimizer {
  Adaptive(const Values &values, AdaptiveMode mode, WeightDecayMode decay, DataType, DataType, DataType, DataType, bool tfVariant)
      : Optimizer(std::array{"Adaptive/RMSProp", "Adaptive/CenteredRMSProp"}[int(mode)] + name(decay) + (tfVariant ? "/TF" : ""), values, {}) {}
};

} // namespace popart
