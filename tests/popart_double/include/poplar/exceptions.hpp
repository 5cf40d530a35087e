// Poplar's exceptions, with the hierarchy that PopART's own Python module gives them.
#pragma once

#include <stdexcept>
#include <string>

namespace poplar {

enum class RecoveryAction { IPU_RESET, PARTITION_RESET };

struct poplar_error : std::runtime_error { using std::runtime_error::runtime_error; };
struct invalid_option : poplar_error { using poplar_error::poplar_error; };
struct system_runtime_error : poplar_error { using poplar_error::poplar_error; };
struct unrecoverable_runtime_error : system_runtime_error { using system_runtime_error::system_runtime_error; };

struct recoverable_runtime_error : system_runtime_error {
  recoverable_runtime_error(RecoveryAction action, const std::string &message)
      : system_runtime_error(message), action(action) {}
  RecoveryAction getRecoveryAction() const { return action; }
  RecoveryAction action;
};

} // namespace poplar
