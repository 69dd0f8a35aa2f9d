// Tensors as the matrices that kernels do arithmetic on.
#pragma once

#include "fbgemm_cpu/jagged_math.h"
#include "jagged.h"

namespace fbgemm_gpu {

using fbgemm_cpu::NumberType;
using fbgemm_cpu::View;

inline NumberType real_type(const Tensor& tensor, const char* name) {
  const ScalarType dtype = tensor.scalar_type();
  if (dtype == ScalarType::Float) return NumberType::fp32;
  if (dtype == ScalarType::Half) return NumberType::fp16;
  if (dtype == ScalarType::BFloat16) return NumberType::bf16;
  if (dtype == ScalarType::Double) return NumberType::fp64;
  fail(name, " must be torch.float32, torch.float16, torch.bfloat16 or torch.float64, not ",
       dtype_text(dtype));
}

// A tensor as the matrix of its slices along `dim`, keeping its contiguous copy alive. The indices
// before `dim` number further matrices, which follow in memory.
struct Operand : View {
  Operand(const Tensor& strided, NumberType number, int dim = 0)
      : View{}, tensor(fbgemm_gpu::contiguous(strided)) {
    const auto sizes = tensor.sizes();
    int64_t width = 1;
    for (size_t i = dim + 1; i < sizes.size(); ++i) width *= sizes[i];
    static_cast<View&>(*this) = {raw_data(tensor), number, sizes[dim], width};
  }

  // The first operand of a call, which sets the type.
  static Operand first(const Tensor& strided, const char* name, int dim = 0) {
    require_rows(strided, name);
    return {strided, real_type(strided, name), dim};
  }

  // Another operand, which must have this one's type.
  Operand with(const Tensor& other, const char* name, int dim = 0) const {
    require_rows(other, name);
    require_dtype(other, name, tensor.scalar_type());
    return {other, type, dim};
  }

  // The same for kernels that take any distance between rows, and so need no copy of some columns.
  static Operand spaced(const Tensor& given, const char* name, const Operand* first = nullptr) {
    require_rows(given, name);
    if (first) require_dtype(given, name, first->tensor.scalar_type());
    return spaced(given, real_type(given, name));
  }

  static Operand spaced(const Tensor& given, NumberType number) {
    const int64_t width = given.numel() / std::max<int64_t>(given.size(0), 1);
    constexpr int64_t kNarrow = 4;  // a copy of fewer columns is cheaper than a call for each row
    if (given.is_contiguous() || width < kNarrow || row_stride_of(given).value_or(0) < width) {
      return {given, number};
    }
    return {{raw_data(given), number, given.size(0), width, given.stride(0)}, given};
  }

  Operand output(const std::vector<int64_t>& sizes, int dim = 0) const {
    return {empty(sizes, tensor.scalar_type()), type, dim};
  }
  Operand output_like(int dim = 0) const { return output(sizes_of(tensor), dim); }

  Tensor tensor;

 private:
  Operand(View view, const Tensor& owner) : View(view), tensor(owner) {}
};

inline void require_shape(const Tensor& tensor, const char* name,
                          const std::vector<int64_t>& shape) {
  if (sizes_of(tensor) == shape) return;
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  fail(name, " must have shape [", text, "], not ", shape_text(tensor));
}

}  // namespace fbgemm_gpu
