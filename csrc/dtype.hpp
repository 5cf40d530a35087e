// The one table of element types, and what each framework calls them.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

#include <dlpack/dlpack.h>

namespace ipu_bridge {

enum class DType {
  Bool, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64,
  Float16, BFloat16, Float32, Float64, Complex64, Complex128,
  Float8E4M3FN, Float8E5M2, Float8E4M3FNUZ, Float8E5M2FNUZ,
};

using DLPackType = std::pair<int, int>; // code, bits

struct DTypeInfo {
  DType type;
  std::string_view numpy; // Paddle uses the same names for the types that it has.
  int onnx;
  std::optional<int> paddle;           // VarType.Type in framework.proto
  std::optional<std::string_view> pir; // after "0.t_" in a PIR file
  DLPackType dlpack;
  std::optional<std::string_view> popart; // an enumerator of popart::DataType

  constexpr std::size_t itemSize() const { return static_cast<std::size_t>(dlpack.second) / 8; }
};

// clang-format off
inline constexpr std::array<DTypeInfo, 19> kDTypes{{
  {DType::Bool,           "bool",             9,  0, "bool",     {kDLBool, 8},            "BOOL"},
  {DType::Int8,           "int8",             3, 21, "i8",       {kDLInt, 8},             "INT8"},
  {DType::Int16,          "int16",            5,  1, "i16",      {kDLInt, 16},            "INT16"},
  {DType::Int32,          "int32",            6,  2, "i32",      {kDLInt, 32},            "INT32"},
  {DType::Int64,          "int64",            7,  3, "i64",      {kDLInt, 64},            "INT64"},
  {DType::UInt8,          "uint8",            2, 20, "ui8",      {kDLUInt, 8},            "UINT8"},
  {DType::UInt16,         "uint16",           4, 36, {},         {kDLUInt, 16},           "UINT16"},
  {DType::UInt32,         "uint32",          12, 37, {},         {kDLUInt, 32},           "UINT32"},
  {DType::UInt64,         "uint64",          13, 38, {},         {kDLUInt, 64},           "UINT64"},
  {DType::Float16,        "float16",         10,  4, "f16",      {kDLFloat, 16},          "FLOAT16"},
  {DType::BFloat16,       "bfloat16",        16, 22, "bf16",     {kDLBfloat, 16},         "BFLOAT16"},
  {DType::Float32,        "float32",          1,  5, "f32",      {kDLFloat, 32},          "FLOAT"},
  {DType::Float64,        "float64",         11,  6, "f64",      {kDLFloat, 64},          "DOUBLE"},
  {DType::Complex64,      "complex64",       14, 23, "c64",      {kDLComplex, 64},        "COMPLEX64"},
  {DType::Complex128,     "complex128",      15, 24, "c128",     {kDLComplex, 128},       "COMPLEX128"},
  {DType::Float8E4M3FN,   "float8_e4m3fn",   17, 32, "f8e4m3fn", {kDLFloat8_e4m3fn, 8},   {}},
  {DType::Float8E5M2,     "float8_e5m2",     19, 33, "f8e5m2",   {kDLFloat8_e5m2, 8},     {}},
  {DType::Float8E4M3FNUZ, "float8_e4m3fnuz", 18, {}, {},         {kDLFloat8_e4m3fnuz, 8}, "FLOAT8_143"},
  {DType::Float8E5M2FNUZ, "float8_e5m2fnuz", 20, {}, {},         {kDLFloat8_e5m2fnuz, 8}, "FLOAT8_152"},
}};
// clang-format on

constexpr const DTypeInfo &info(DType type) { return kDTypes[static_cast<std::size_t>(type)]; }

static_assert(
    [] {
      for (const DTypeInfo &row : kDTypes)
        if (&info(row.type) != &row)
          return false;
      return true;
    }(),
    "the rows must be in the order of DType");

// The row that has `key` in `column`, or null.
template <class Column, class Key>
const DTypeInfo *findDType(Column DTypeInfo::*column, const Key &key) {
  for (const DTypeInfo &row : kDTypes)
    if (row.*column == key)
      return &row;
  return nullptr;
}

} // namespace ipu_bridge
