#pragma once

#include <map>
#include <string>

namespace popart {

struct Patterns {
  Patterns &enablePattern(const std::string &name, bool on) {
    enabled[name] = on;
    return *this;
  }
  std::map<std::string, bool> enabled; // those that differ from the default
};

} // namespace popart
