#pragma once

#include "optimizer.hpp"

namespace popart {

enum class SGDAccumulatorAndMomentum { Combined, Separate };

struct SGD : Optimizer {
  SGD(const Values &values, const Clipping &clipping, SGDAccumulatorAndMomentum mode, DataType, DataType)
      : Optimizer(std::array{"SGD/Combined", "SGD/Separate"}[int(mode)], values, clipping) {}
};

} // namespace popart
