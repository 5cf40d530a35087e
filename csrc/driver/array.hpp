#pragma once

#include <map>
#include <string_view>
#include <utility>

#include <popart/iarray.hpp>

#include "iarray.hpp"

namespace ipu_bridge {

// Our IArray as PopART's, for the types that can be streamed to and from the device.
class PopartArray final : public popart::IArray {
public:
  explicit PopartArray(ipu_bridge::IArray array) : array_(std::move(array)), type_(translate(array_.dataType())) {}

  void *data() override { return array_.data(); }
  popart::DataType dataType() const override { return type_; }
  std::size_t rank() const override { return array_.rank(); }
  std::int64_t dim(std::size_t axis) const override { return array_.dim(static_cast<std::int64_t>(axis)); }
  std::size_t nelms() const override { return array_.nelms(); }
  const popart::Shape shape() const override { return array_.shape(); }

private:
  static popart::DataType translate(DType type) {
    using Type = popart::DataType;
    static const std::map<std::string_view, Type> byName{
        {"BOOL", Type::BOOL},     {"INT8", Type::INT8},       {"INT16", Type::INT16},
        {"INT32", Type::INT32},   {"UINT8", Type::UINT8},     {"UINT16", Type::UINT16},
        {"UINT32", Type::UINT32}, {"FLOAT16", Type::FLOAT16}, {"FLOAT", Type::FLOAT}};
    const auto found = byName.find(info(type).popart.value_or(""));
    if (found == byName.end())
      throw InputError(std::string(info(type).numpy) + " cannot be streamed to or from an IPU");
    return found->second;
  }

  ipu_bridge::IArray array_;
  popart::DataType type_;
};

} // namespace ipu_bridge
