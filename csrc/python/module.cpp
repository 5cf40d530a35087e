// The bindings of ipu_bridge._native, which _native.pyi documents.
#include <cstdint>
#include <exception>

#include <pybind11/pybind11.h>

#include "error.hpp"
#include "python/dtypes.hpp"
#include "python/owning_array.hpp"

namespace ipu_bridge {
namespace {

void translateInputError(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError &error) {
    py::set_error(py::module_::import("ipu_bridge.errors").attr("InputError"), error.what());
  }
}

std::uintptr_t address(const OwningArray &array) {
  return reinterpret_cast<std::uintptr_t>(array.data());
}

py::object popartType(const OwningArray &array) {
  return convertDType(py::cast(info(array.dataType()).numpy), "numpy", "popart");
}

py::tuple shapeTuple(const OwningArray &array) {
  py::tuple shape(array.rank());
  for (std::size_t axis = 0; axis < array.rank(); ++axis)
    shape[axis] = array.shape()[axis];
  return shape;
}

template <Kernels kernels> py::object astype(const py::object &self, const py::object &wanted) {
  const auto &array = self.cast<const OwningArray &>();
  if (wanted.is(toNumpy(array.dataType())))
    return self;
  const py::dtype dtype = parseNumpy(wanted);
  const DType type = fromNumpy(dtype);
  if (!dtype.equal(toNumpy(type)))
    throw InputError("Cannot convert to " + std::string(py::str(dtype)) +
                     ", which is not in this machine's byte order");
  return type == array.dataType() ? self : py::cast(array.convertedTo(type, kernels));
}

py::str describe(const OwningArray &array) {
  return py::str("IArray({}, shape={})").format(info(array.dataType()).numpy, shapeTuple(array));
}

} // namespace
} // namespace ipu_bridge

PYBIND11_MODULE(_native, module) {
  using namespace ipu_bridge;

  module.doc() = "Dtype tables, and dense tensors with the interface of popart::IArray.";
  py::register_local_exception_translator(translateInputError);

  module.def("convert_dtype", convertDType, py::arg("value"), py::arg("source"), py::arg("target"));

  py::class_<OwningArray>(module, "IArray", py::is_final())
      .def(py::init(&OwningArray::wrap), py::arg("tensor"))
      .def("data", address)
      .def("dataType", popartType)
      .def("rank", &OwningArray::rank)
      .def("dim", &OwningArray::dim, py::arg("axis"))
      .def("nelms", &OwningArray::nelms)
      .def("shape", shapeTuple)
      .def("numpy", &OwningArray::numpy)
      .def("astype", astype<Kernels::Fastest>, py::arg("dtype"))
      .def("_astype_portable", astype<Kernels::Portable>, py::arg("dtype"))
      .def_property_readonly("dtype", [](const OwningArray &self) { return toNumpy(self.dataType()); })
      .def_property_readonly("saturated", &OwningArray::saturated)
      .def("__repr__", describe);
}
