#pragma once

#include "optimizer.hpp"

namespace popart {

enum class AdamMode { Adam };
enum class WeightDecayMode { Decay, L2Regularization };

struct Adam : Optimizer {
  Adam(const Values &values, AdamMode, WeightDecayMode decay, DataType, DataType, DataType, const Clipping &clipping)
      : Optimizer(std::array{"Adam/Decay", "Adam/L2Regularization"}[int(decay)], values, clipping) {}
};

} // namespace popart
