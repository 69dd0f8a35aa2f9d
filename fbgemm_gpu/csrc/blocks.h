// Runs kernels that treat each row on its own over tensors of any strides.
#pragma once

#include "binding.h"
#include "fbgemm_cpu/strided.h"

namespace fbgemm_gpu {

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
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  fbgemm_cpu::for_each_block({raw_data(tensor),
                              static_cast<int64_t>(tensor.element_size()),
                              {sizes.data(), sizes.size()},
                              {strides.data(), strides.size()}},
                             ByRows ? sizes.back() : 1, std::cref(body));
}

inline const uint8_t* as_bytes(const void* data) { return static_cast<const uint8_t*>(data); }

}  // namespace fbgemm_gpu
