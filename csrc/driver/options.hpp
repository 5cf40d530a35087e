#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include <popart/sessionoptions.hpp>

namespace ipu_bridge {

// A value as text: one word, or one for each item of a list.
using Words = std::vector<std::string>;

struct OptionError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Sets a field by its dotted name, or one entry of a table, as in "engineOptions.debug.instrument".
// ipu_bridge/base/popart_fields.py lists the same fields, so that they are checked without an SDK.
void setOption(popart::SessionOptions &options, const std::string &name, const Words &words);

} // namespace ipu_bridge
