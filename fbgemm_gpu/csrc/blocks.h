// Lets kernels read tensors of any strides, with no copy of the whole.
#pragma once

#include <memory>

#include "binding.h"
#include "fbgemm_cpu/strided.h"

namespace fbgemm_gpu {

// Of a tensor that is not contiguous.
fbgemm_cpu::StridedArray strided_array(const Tensor& tensor);

// A tensor's elements as rows of `width`. Kernels read those where they lie if they are dense and
// evenly spaced, `least_stride` or more apart, and else gather them through `strided`.
struct Rows {
  Rows(const Tensor& given, int64_t width, int64_t least_stride);

  Tensor tensor;
  int64_t stride;  // in elements
  std::shared_ptr<const fbgemm_cpu::StridedArray> strided;
};

// The tensor itself, whatever its strides, or a converted copy.
inline Tensor as_dtype(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : contiguous_as(tensor, dtype);
}

// The slices along the last dimension.
inline int64_t rows_in(const Tensor& tensor) {
  int64_t rows = 1;
  for (int64_t i = 0; i + 1 < tensor.dim(); ++i) rows *= tensor.size(i);
  return rows;
}

// Calls body(data, first, count) on contiguous blocks of those slices, or else of single elements.
// A contiguous tensor is one block.
template <bool ByRows = true, class Body>
void in_blocks(const Tensor& tensor, const Body& body) {
  if (tensor.is_contiguous()) {
    return body(raw_data(tensor), 0, ByRows ? rows_in(tensor) : tensor.numel());
  }
  strided_array(tensor).for_each_block(ByRows ? tensor.sizes().back() : 1, std::cref(body));
}

inline const uint8_t* as_bytes(const void* data) { return static_cast<const uint8_t*>(data); }

}  // namespace fbgemm_gpu
