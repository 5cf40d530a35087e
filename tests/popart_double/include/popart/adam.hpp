#pragma once

#include "optimizer.hpp"

namespace popart {

enum class AdamMode { Adam, AdamNoBias, Lamb, LambNoBias };

struct Adam : Optimizer {
  Adam(const Values &values, AdamMode mode, WeightDecayMode decay, DataType, DataType, DataType, const Clipping &clipping)
      : Optimizer(std::array{"Adam/Adam", "Adam/AdamNoBias", "Adam/Lamb", "Adam/LambNoBias"}[int(mode)] + name(decay), values, clipping) {}
};

} // namespace popart
