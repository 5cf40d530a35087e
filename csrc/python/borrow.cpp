#include "python/borrow.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include <pybind11/gil_safe_call_once.h>

#include "error.hpp"
#include "python/dtypes.hpp"

namespace ipu_bridge {
namespace {

std::string typeName(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

py::handle ndarrayType() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> storage;
  const auto find = []() -> py::object { return py::module_::import("numpy").attr("ndarray"); };
  return storage.call_once_and_store_result(find).get_stored();
}

DType elementType(const DLDataType &dtype) {
  const DTypeInfo *row = findDType(&DTypeInfo::dlpack, DLPackType{dtype.code, dtype.bits});
  if (row == nullptr || dtype.lanes != 1)
    throw InputError("The DLPack type with code " + std::to_string(dtype.code) + ", " +
                     std::to_string(dtype.bits) + " bits and " + std::to_string(dtype.lanes) +
                     " lanes is not supported");
  return row->type;
}

py::array viewOf(const DLTensor &tensor, const py::capsule &owner, bool writable) {
  if (tensor.device.device_type != kDLCPU)
    throw InputError("The tensor is on DLPack device type " +
                     std::to_string(tensor.device.device_type) + "; move it to the CPU first");
  const py::dtype &dtype = toNumpy(elementType(tensor.dtype));
  const std::vector<py::ssize_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  std::vector<py::ssize_t> strides; // None means row-major, to DLPack and to pybind11.
  if (tensor.strides != nullptr)
    for (int axis = 0; axis < tensor.ndim; ++axis)
      strides.push_back(tensor.strides[axis] * dtype.itemsize());

  if (tensor.data == nullptr) {
    if (std::count(shape.begin(), shape.end(), 0) == 0)
      throw InputError("The tensor has a shape but no data");
    return py::array(dtype, shape);
  }
  py::array view(dtype, shape, strides, static_cast<char *>(tensor.data) + tensor.byte_offset, owner);
  if (!writable)
    view.attr("setflags")(false);
  return view;
}

// Takes over the duty to call the producer's deleter; renaming the capsule tells the producer so.
template <class Managed> py::capsule consume(py::capsule exported, const char *usedName) {
  py::capsule owner(exported.get_pointer(), [](void *pointer) {
    auto *managed = static_cast<Managed *>(pointer);
    if (managed->deleter != nullptr)
      managed->deleter(managed);
  });
  exported.set_name(usedName);
  return owner;
}

py::object exportCapsule(const py::object &tensor) {
  const py::object method = tensor.attr("__dlpack__");
  try {
    return method(py::arg("max_version") = py::make_tuple(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION));
  } catch (const py::error_already_set &error) {
    if (!error.matches(PyExc_TypeError))
      throw;
  }
  return method(); // A producer from before DLPack 1.0.
}

py::array borrowDLPack(const py::object &tensor) {
  const py::object exported = exportCapsule(tensor);
  if (PyCapsule_IsValid(exported.ptr(), "dltensor_versioned")) {
    const py::capsule owner = consume<DLManagedTensorVersioned>(exported, "used_dltensor_versioned");
    const auto *managed = owner.get_pointer<DLManagedTensorVersioned>();
    if (managed->version.major != DLPACK_MAJOR_VERSION)
      throw InputError("DLPack " + std::to_string(managed->version.major) + " is not supported");
    return viewOf(managed->dl_tensor, owner, !(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY));
  }
  if (PyCapsule_IsValid(exported.ptr(), "dltensor")) {
    const py::capsule owner = consume<DLManagedTensor>(exported, "used_dltensor");
    // This older form cannot say whether writing is allowed.
    return viewOf(owner.get_pointer<DLManagedTensor>()->dl_tensor, owner, false);
  }
  throw InputError(typeName(tensor) + ".__dlpack__ did not return an unused DLPack capsule");
}

py::array borrowForeign(const py::object &tensor) {
  const py::module_ numpy = py::module_::import("numpy");
  if (py::isinstance<py::array>(tensor) || py::isinstance(tensor, numpy.attr("generic"))) {
    if (py::hasattr(tensor, "mask") && py::bool_(numpy.attr("ma").attr("is_masked")(tensor)))
      throw InputError("The array has masked values; give them a value with .filled() first");
    return numpy.attr("asarray")(tensor);
  }
  if (py::hasattr(tensor, "__dlpack__"))
    return borrowDLPack(tensor);
  if (PyObject_CheckBuffer(tensor.ptr()))
    return numpy.attr("asarray")(py::memoryview(tensor));
  throw InputError("Expected a tensor (a NumPy array, a paddle.Tensor, a torch.Tensor, or an object "
                   "with DLPack or the buffer protocol), got " +
                   typeName(tensor) + "; numpy.asarray(value, dtype) makes one from numbers");
}

} // namespace

py::array borrow(const py::object &tensor) {
  if (py::type::handle_of(tensor).is(ndarrayType()))
    return py::reinterpret_borrow<py::array>(tensor);
  try {
    return borrowForeign(tensor);
  } catch (const py::error_already_set &error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError))
      throw;
    throw InputError("Cannot read the memory of this " + typeName(tensor) + ": " +
                     std::string(py::str(error.value())));
  }
}

} // namespace ipu_bridge
