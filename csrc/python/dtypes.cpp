#include "python/dtypes.hpp"

#include <vector>

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/stl.h>

#include "error.hpp"

namespace ipu_bridge {
namespace {

const std::vector<py::dtype> &numpyDTypes() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<std::vector<py::dtype>> storage;
  const auto build = [] {
    py::module_::import("ml_dtypes"); // Teaches NumPy the names of bfloat16 and the 8-bit floats.
    std::vector<py::dtype> dtypes;
    for (const DTypeInfo &row : kDTypes)
      dtypes.emplace_back(std::string(row.numpy));
    return dtypes;
  };
  return storage.call_once_and_store_result(build).get_stored();
}

struct System {
  std::string_view key;
  std::string_view title;
  py::object (*spell)(const DTypeInfo &); // None if the system lacks the type
};

template <auto column> py::object spell(const DTypeInfo &row) { return py::cast(row.*column); }

constexpr System kSystems[] = {
    {"numpy", "NumPy", spell<&DTypeInfo::numpy>},    {"onnx", "ONNX", spell<&DTypeInfo::onnx>},
    {"paddle", "Paddle", spell<&DTypeInfo::paddle>}, {"pir", "Paddle PIR", spell<&DTypeInfo::pir>},
    {"dlpack", "DLPack", spell<&DTypeInfo::dlpack>}, {"popart", "PopART", spell<&DTypeInfo::popart>},
};

const System &findSystem(const std::string &key) {
  std::string keys;
  for (const System &system : kSystems) {
    if (system.key == key)
      return system;
    keys += (keys.empty() ? "" : ", ") + std::string(system.key);
  }
  throw InputError("Unknown dtype system '" + key + "'; the systems are " + keys);
}

const DTypeInfo &findRow(const py::object &value, const System &system) {
  const bool byName = system.key == "paddle" && py::isinstance<py::str>(value);
  // Other objects may claim equality too freely, as True and 1.0 do with 1.
  const bool comparable = py::isinstance<py::str>(value) || py::isinstance<py::tuple>(value) ||
                          py::isinstance<py::dtype>(value) ||
                          (PyIndex_Check(value.ptr()) && !py::isinstance<py::bool_>(value) &&
                           !py::isinstance<py::array>(value));
  if (comparable)
    for (const DTypeInfo &row : kDTypes) {
      const py::object spelling = system.spell(row);
      if (!spelling.is_none() && value.equal(byName ? py::cast(row.numpy) : spelling))
        return row;
    }
  throw InputError("The " + std::string(system.title) + " type " + std::string(py::repr(value)) +
                   " is unknown or not supported");
}

} // namespace

const py::dtype &toNumpy(DType type) { return numpyDTypes()[static_cast<std::size_t>(type)]; }

DType fromNumpy(const py::dtype &dtype) {
  // Nearly every array shares NumPy's one object for its dtype, and asking for a name is slow.
  const std::vector<py::dtype> &known = numpyDTypes();
  for (std::size_t i = 0; i < known.size(); ++i)
    if (dtype.is(known[i]))
      return kDTypes[i].type;
  for (std::size_t i = 0; i < known.size(); ++i)
    if (dtype.normalized_num() == known[i].normalized_num())
      return kDTypes[i].type;
  throw InputError("Tensors of dtype " + std::string(py::str(dtype)) +
                   " are not supported; use a bool, integer or floating-point dtype of at most "
                   "64 bits");
}

py::dtype parseNumpy(const py::object &value) {
  numpyDTypes(); // So that "bfloat16" is a name.
  try {
    return py::dtype::from_args(value);
  } catch (const py::error_already_set &error) {
    if (!error.matches(PyExc_Exception))
      throw;
    throw InputError(std::string(py::repr(value)) + " is not a NumPy dtype");
  }
}

py::object convertDType(const py::object &value, const std::string &source,
                        const std::string &target) {
  const System &from = findSystem(source), &to = findSystem(target);
  const DTypeInfo &row = findRow(value, from);
  py::object spelling = to.spell(row);
  if (spelling.is_none())
    throw InputError(std::string(to.title) + " has no counterpart of " + std::string(row.numpy));
  return spelling;
}

} // namespace ipu_bridge
