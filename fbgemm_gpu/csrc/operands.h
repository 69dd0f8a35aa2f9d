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

// A tensor as the matrix of its slices along `dim`. The indices before `dim` number further
// matrices, which follow in memory.
struct Operand : View {
  Operand(const Tensor& given, NumberType number, int dim = 0) : View{}, tensor(given) {
    const auto sizes = tensor.sizes();
    int64_t width = 1;
    for (size_t i = dim + 1; i < sizes.size(); ++i) width *= sizes[i];
    static_cast<View&>(*this) = {raw_data(tensor), number, sizes[dim], width};
    if (tensor.is_contiguous()) return;
    constexpr int64_t kNarrow = 4;  // gathering fewer columns is cheaper than a call for each row
    const Rows own(tensor, width, width < kNarrow ? INT64_MAX : width);
    row_stride = own.stride, strided = (array_ = own.strided).get();
  }

  // The first operand of a call, which sets the type.
  static Operand first(const Tensor& given, const char* name) {
    require_rows(given, name);
    return {given, real_type(given, name)};
  }

  // Another operand, which must have this one's type.
  Operand with(const Tensor& other, const char* name) const {
    require_rows(other, name);
    require_dtype(other, name, tensor.scalar_type());
    return {other, type};
  }

  Operand output(const std::vector<int64_t>& sizes, int dim = 0) const {
    return {empty(sizes, tensor.scalar_type()), type, dim};
  }
  Operand output_like() const { return output(sizes_of(tensor)); }

  Tensor tensor;

 private:
  std::shared_ptr<const fbgemm_cpu::StridedArray> array_;
};

// The matrices along dimension 0 or 1 of a 3-D tensor, which are `step` elements apart.
struct Matrices : View {
  Matrices(const Tensor& given, const char* name, int along, bool may_be_transposed)
      : View{}, tensor(given) {
    const int down = 1 - along;
    const int64_t height = given.size(down), width = given.size(2);
    int64_t strides[] = {given.size(1) * width, width, 1};
    if (!given.is_contiguous()) {
      if (given.stride(2) == 1 || width == 1 || (may_be_transposed && given.stride(down) == 1)) {
        for (int i = 0; i < 2 + (width > 1); ++i) strides[i] = given.stride(i);
      } else {
        array_ = std::make_shared<fbgemm_cpu::StridedArray>(strided_array(given));
      }
    }
    static_cast<View&>(*this) = {raw_data(given), real_type(given, name), height,
                                 width,           strides[down],          strides[2],
                                 array_.get()};
    step = given.numel() ? strides[along] : 0;
  }

  Tensor tensor;
  int64_t step;

 private:
  std::shared_ptr<const fbgemm_cpu::StridedArray> array_;
};

inline void require_shape(const Tensor& tensor, const char* name,
                          const std::vector<int64_t>& shape) {
  if (sizes_of(tensor) == shape) return;
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  fail(name, " must have shape [", text, "], not ", shape_text(tensor));
}

}  // namespace fbgemm_gpu
