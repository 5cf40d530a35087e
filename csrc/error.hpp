#pragma once

#include <stdexcept>

namespace ipu_bridge {

// A fault in what the user passed. Python sees it as `ipu_bridge.errors.InputError`.
class InputError : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

} // namespace ipu_bridge
