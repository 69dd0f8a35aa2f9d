/// \file
/// The matrix views that products and quantization take.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// The bits of an 8-bit float that reaches 448 and has no infinity (`float8_e4m3fn`).
enum class Float8E4M3 : uint8_t {};

/// The bits of an 8-bit float that reaches 57344 (`float8_e5m2`).
enum class Float8E5M2 : uint8_t {};

/// The type of a matrix's elements.
enum class ElementType { fp32, fp16, bf16, fp8_e4m3, fp8_e5m2, uint8, int8, int32 };

/// The name of `type`, for messages.
const char* name_of(ElementType type);

/// The size of one element, in bytes.
constexpr int64_t size_of(ElementType type) {
  using enum ElementType;
  return type == fp32 || type == int32 ? 4 : type == fp16 || type == bf16 ? 2 : 1;
}

/// Whether `type` is FP32, FP16 or BF16.
constexpr bool is_float(ElementType type) { return type <= ElementType::bf16; }

/// Whether `type` is one of the 8-bit floats.
constexpr bool is_fp8(ElementType type) {
  return type == ElementType::fp8_e4m3 || type == ElementType::fp8_e5m2;
}

/// The ElementType that stands for `T`.
template <class T>
constexpr ElementType element_type_of() {
  if constexpr (std::is_same_v<T, float>) return ElementType::fp32;
  if constexpr (std::is_same_v<T, Half>) return ElementType::fp16;
  if constexpr (std::is_same_v<T, BFloat16>) return ElementType::bf16;
  if constexpr (std::is_same_v<T, Float8E4M3>) return ElementType::fp8_e4m3;
  if constexpr (std::is_same_v<T, Float8E5M2>) return ElementType::fp8_e5m2;
  if constexpr (std::is_same_v<T, uint8_t>) return ElementType::uint8;
  if constexpr (std::is_same_v<T, int8_t>) return ElementType::int8;
  if constexpr (std::is_same_v<T, int32_t>) return ElementType::int32;
}

/// A row-major matrix in the caller's memory. Use it as Matrix or ConstMatrix.
template <class Void>
struct MatrixView {
  Void* data;        ///< The first element.
  ElementType type;  ///< The type of the elements.
  int64_t rows;      ///< The number of rows.
  int64_t columns;   ///< The number of columns.
  int64_t stride;    ///< The elements from one row's start to the next's: at least `columns`.
  const StridedArray* strided = nullptr;  ///< Set for an input whose rows must be gathered.

  /// A view of untyped memory. A `row_stride` of 0 means that the rows are contiguous.
  MatrixView(Void* first, ElementType element_type, int64_t row_count, int64_t column_count,
             int64_t row_stride = 0)
      : data(first),
        type(element_type),
        rows(row_count),
        columns(column_count),
        stride(row_stride == 0 ? column_count : row_stride) {}

  /// A view whose element type is the pointer's.
  template <class T>
  MatrixView(T* first, int64_t row_count, int64_t column_count, int64_t row_stride = 0)
      : MatrixView(first, kTypeOf<std::remove_const_t<T>>, row_count, column_count, row_stride) {}

  /// A read-only view of a writable one.
  template <class Other>
  MatrixView(const MatrixView<Other>& other)
      : MatrixView(other.data, other.type, other.rows, other.columns, other.stride) {
    strided = other.strided;
  }

  /// The address of an element.
  Void* at(int64_t row, int64_t column = 0) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return static_cast<Byte*>(data) + (row * stride + column) * size_of(type);
  }

 private:
  template <class T>
  static constexpr ElementType kTypeOf = element_type_of<T>();
};

/// A matrix that is written.
using Matrix = MatrixView<void>;

/// A matrix that is only read.
using ConstMatrix = MatrixView<const void>;

}  // namespace fbgemm_cpu
