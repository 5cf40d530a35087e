// Results are allocated by NumPy, whose huge pages make first touching them several times cheaper.
#include "python/owning_array.hpp"

#include <cstdint>
#include <optional>
#include <utility>

#include "gather.hpp"
#include "python/borrow.hpp"
#include "python/dtypes.hpp"

namespace ipu_bridge {
namespace {

// Below this size, getting the GIL back can take longer than the work.
constexpr py::ssize_t kReleaseGilBytes = 64 * 1024;

template <class Work> auto fill(py::array &result, Work work) {
  void *target = result.mutable_data();
  std::optional<py::gil_scoped_release> released;
  if (result.nbytes() >= kReleaseGilBytes)
    released.emplace();
  return work(target);
}

Shape shapeOf(const py::array &array) { return {array.shape(), array.shape() + array.ndim()}; }

bool isDense(const py::array &array) {
  constexpr int wanted = py::array::c_style | int{py::detail::npy_api::NPY_ARRAY_ALIGNED_};
  return (array.flags() & wanted) == wanted;
}

py::array gathered(const py::array &array) {
  const StridedView view{array.data(), static_cast<std::size_t>(array.itemsize()), shapeOf(array),
                         Shape(array.strides(), array.strides() + array.ndim())};
  py::array result(array.dtype(), view.shape);
  fill(result, [&](void *target) { gather(view, target); });
  return result;
}

} // namespace

OwningArray::OwningArray(py::array dense, DType type, bool saturated)
    : IArray(const_cast<void *>(dense.data()), type, shapeOf(dense)), array_(std::move(dense)),
      saturated_(saturated) {}

OwningArray OwningArray::wrap(const py::object &tensor) {
  py::array array = borrow(tensor);
  const py::dtype dtype = array.dtype();
  const DType type = fromNumpy(dtype);
  if (const py::dtype &usual = toNumpy(type); !dtype.is(usual))
    array = dtype.equal(usual) ? array.attr("view")(usual) // an alias, such as longlong
                               : array.attr("astype")(usual, "C"); // the other byte order
  return {isDense(array) ? std::move(array) : gathered(array), type};
}

OwningArray OwningArray::convertedTo(DType type, Kernels kernels) const {
  const Converter convert = findConverter(dataType(), type);
  py::array result(toNumpy(type), shape());
  const bool saturated =
      fill(result, [&](void *target) { return convert(*this, type, target, kernels); });
  return {std::move(result), type, saturated};
}

} // namespace ipu_bridge
