// Tensors as the matrices and grids that fbgemm_cpu's products and quantization take.
#pragma once

#include <cmath>

#include "blocks.h"
#include "fbgemm_cpu/affine.h"

namespace fbgemm_gpu {

inline fbgemm_cpu::ElementType element_type(ScalarType dtype, const char* name) {
  using enum fbgemm_cpu::ElementType;
  if (dtype == ScalarType::Float) return fp32;
  if (dtype == ScalarType::Byte) return uint8;
  if (dtype == ScalarType::BFloat16) return bf16;
  if (dtype == ScalarType::Half) return fp16;
  if (dtype == ScalarType::Char) return int8;
  if (dtype == ScalarType::Int) return int32;
  if (dtype == ScalarType::Float8_e4m3fn) return fp8_e4m3;
  if (dtype == ScalarType::Float8_e5m2) return fp8_e5m2;
  fail(name, " must not be ", dtype_text(dtype));
}

// A contiguous tensor as a matrix whose rows lie along its last dimension.
inline fbgemm_cpu::Matrix matrix_of(const Tensor& tensor, const char* name) {
  const auto sizes = tensor.sizes();
  require(!sizes.empty(), name, " must be at least 1-D, but has shape []");
  int64_t rows = 1;
  for (size_t i = 0; i + 1 < sizes.size(); ++i) rows *= sizes[i];
  return {raw_data(tensor), element_type(tensor.scalar_type(), name), rows, sizes.back()};
}

// The same for an input of any strides. As a temporary, it lives until the kernel has returned.
struct InputMatrix : fbgemm_cpu::ConstMatrix {
  InputMatrix(const Tensor& tensor, const char* name)
      : MatrixView(matrix_of(tensor, name)), rows_(tensor, columns, columns) {
    stride = rows_.stride, strided = rows_.strided.get();
  }

 private:
  Rows rows_;
};

template <class T>
std::span<T> span_of(const Tensor& contiguous_tensor) {
  return {data<T>(contiguous_tensor), static_cast<size_t>(contiguous_tensor.numel())};
}

// A `float` argument, which would be undefined as a C++ float if it were too large.
inline float narrowed(double value) {
  return std::abs(value) > 0x1.fffffep127 ? (value < 0 ? -INFINITY : INFINITY) : value;
}

inline int32_t narrowed(int64_t value, const char* name) {
  require(value >= INT32_MIN && value <= INT32_MAX, name, " must fit int32, but is ", value);
  return value;
}

// Keeps the scales and zero points of a grid alive.
class GridTensors {
 public:
  GridTensors(const Tensor& scale, const Tensor& zero_point)
      : scale_(contiguous(scale)), zero_point_(contiguous(zero_point)) {
    require_dtype(scale, "scale", ScalarType::Float);
    require_dtype(zero_point, "zero_point", ScalarType::Int);
  }

  fbgemm_cpu::QuantizationGrid grid(int64_t group_size = 0) const {
    return {span_of<const float>(scale_), span_of<const int32_t>(zero_point_), group_size};
  }

 private:
  Tensor scale_, zero_point_;
};

}  // namespace fbgemm_gpu
