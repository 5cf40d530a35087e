#include "convert.hpp"

#include <algorithm>
#include <sstream>

#include "kernels.hpp"
#include "kernels_avx2.hpp"

namespace ipu_bridge {
namespace {

std::string describeIndex(std::size_t offset, const Shape &shape) {
  std::string text;
  for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) {
    text = std::to_string(offset % *extent) + (text.empty() ? "" : ", ") + text;
    offset /= *extent;
  }
  return "[" + text + "]";
}

template <class From, class To> [[noreturn]] void refuseFirstMisfit(const IArray &source, DType type) {
  const auto *begin = static_cast<const From *>(source.data()), *end = begin + source.nelms();
  const From *misfit = std::find_if(begin, end, outOfRange<To, From>);
  if (misfit == end)
    throw InputError("The tensor changed while it was being converted");
  std::ostringstream message;
  message.imbue(std::locale::classic());
  message.precision(9);
  message << "The value " << *misfit;
  if (source.rank() > 0)
    message << " at index " << describeIndex(misfit - begin, source.shape());
  message << " does not fit in " << info(type).numpy;
  throw InputError(message.str());
}

template <class From, class To>
bool runKernel(const From *source, To *target, std::size_t count, [[maybe_unused]] Kernels kernels) {
#ifdef IPU_BRIDGE_AVX2
  if (kernels == Kernels::Fastest && hasAvx2())
    return convertAvx2(source, target, count);
#endif
  return convertPortable(source, target, count);
}

template <class From, class To>
bool convert(const IArray &source, DType, void *target, Kernels kernels) {
  return runKernel(static_cast<const From *>(source.data()), static_cast<To *>(target),
                   source.nelms(), kernels);
}

template <class From, class To>
bool convertChecked(const IArray &source, DType type, void *target, Kernels kernels) {
  if (convert<From, To>(source, type, target, kernels))
    refuseFirstMisfit<From, To>(source, type);
  return false;
}

struct Conversion {
  DType from;
  DType to;
  Converter converter;
};

constexpr Conversion kConversions[] = {
    // To the device.
    {DType::Int64, DType::Int32, convertChecked<std::int64_t, std::int32_t>},
    {DType::UInt64, DType::UInt32, convertChecked<std::uint64_t, std::uint32_t>},
    {DType::Float64, DType::Float32, convertChecked<double, float>},
    {DType::Float64, DType::Float16, convert<double, Half>},
    {DType::Float32, DType::Float16, convert<float, Half>},
    {DType::BFloat16, DType::Float16, convert<BFloat16, Half>},
    {DType::BFloat16, DType::Float32, convert<BFloat16, float>},
    // And back.
    {DType::Int32, DType::Int64, convert<std::int32_t, std::int64_t>},
    {DType::UInt32, DType::UInt64, convert<std::uint32_t, std::uint64_t>},
    {DType::Float16, DType::Float32, convert<Half, float>},
    {DType::Float16, DType::Float64, convert<Half, double>},
    {DType::Float16, DType::BFloat16, convert<Half, BFloat16>},
    {DType::Float32, DType::Float64, convert<float, double>},
    {DType::Float32, DType::BFloat16, convert<float, BFloat16>},
};

} // namespace

Converter findConverter(DType from, DType to) {
  for (const Conversion &conversion : kConversions)
    if (conversion.from == from && conversion.to == to)
      return conversion.converter;
  const std::string wanted(info(to).numpy);
  throw InputError("Cannot convert " + std::string(info(from).numpy) + " to " + wanted +
                   "; cast the tensor to " + wanted + " first");
}

} // namespace ipu_bridge
