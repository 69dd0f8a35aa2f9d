// What the bindings of the jagged operators share.
#pragma once

#include <numeric>

#include "binding.h"
#include "fbgemm_cpu/jagged.h"

namespace fbgemm_gpu {

using fbgemm_cpu::Items;
using fbgemm_cpu::require_not_negative;
using fbgemm_cpu::require_size;
using fbgemm_cpu::segment_count;

// An int32 or int64 tensor, read flat. As a temporary, it lives until the kernel has returned.
struct Argument : fbgemm_cpu::NamedIntegers {
  Argument(const Tensor& strided, const char* argument) : tensor(fbgemm_gpu::contiguous(strided)) {
    static_cast<NamedIntegers&>(*this) = {integers(tensor, argument), argument};
  }

  Tensor tensor;
};

inline void require_rows(const Tensor& tensor, const char* name) {
  require(tensor.dim() > 0, name, " must be at least 1-D, but has shape []");
}

// The offsets of every jagged dimension.
struct Levels {
  Levels(const std::vector<Tensor>& strided, const char* name) {
    require(!strided.empty(), name, " must hold at least 1 tensor");
    for (const Tensor& level : strided) {
      offsets.push_back(integers(tensors.emplace_back(fbgemm_gpu::contiguous(level)), name));
    }
  }

  std::vector<Tensor> tensors;
  std::vector<Integers> offsets;
};

// The slices of a tensor along its first `dims` dimensions, read where they lie. Only slices that
// are no evenly spaced pieces cost a copy.
struct SlicesOf : fbgemm_cpu::SpacedItems {
  SlicesOf(const Tensor& strided, const char* name, size_t dims = 1) : tensor(strided) {
    if (dims == 1) require_rows(strided, name);
    require(size_t(strided.dim()) >= dims, name, " must be at least ", dims, "-D, but is ",
            strided.dim(), "-D");
    if (!describe(dims)) tensor = fbgemm_gpu::contiguous(strided), describe(dims);
  }

  // An uninitialized tensor of `count` such slices, of one leading dimension.
  Tensor empty_like(int64_t count) const {
    std::vector<int64_t> sizes = sizes_of(tensor);
    sizes[0] = count;
    return empty(sizes, tensor.scalar_type());
  }

  Tensor tensor;

 private:
  bool describe(size_t dims) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t element = tensor.element_size();
    const bool is_dense = tensor.is_contiguous();
    int64_t piece = element;
    pieces = 1;
    for (size_t i = sizes.size(); i-- > dims;) {
      if (is_dense || (pieces == 1 && (sizes[i] == 1 || strides[i] * element == piece))) {
        require(!__builtin_mul_overflow(piece, sizes[i], &piece), "a row would exceed 2^63 bytes");
        continue;
      }
      if (pieces == 1) piece_stride = strides[i] * element;
      if (sizes[i] > 1 && strides[i] * element != pieces * piece_stride) return false;
      pieces *= sizes[i];
    }
    size = std::accumulate(sizes.begin(), sizes.begin() + dims, uint64_t{1}, std::multiplies());
    data = raw_data(tensor), item_bytes = piece * pieces, extent = tensor.numel() ? element : 0;
    for (size_t i = 0; i < sizes.size() && extent; ++i)
      extent += (sizes[i] - 1) * strides[i] * element;
    stride = is_dense ? item_bytes : strides[dims - 1] * element;
    return true;
  }
};

// The distance in elements between the slices along the first dimension, if each is contiguous.
inline std::optional<int64_t> row_stride_of(const Tensor& tensor) {
  uint64_t width = 1;
  for (int64_t i = tensor.dim() - 1; i > 0; width *= tensor.size(i--)) {
    if (!tensor.is_contiguous() && tensor.size(i) > 1 && uint64_t(tensor.stride(i)) != width)
      return {};
  }
  return tensor.is_contiguous() ? width : tensor.stride(0);
}

// A padded tensor, checked against the offsets of its jagged counterpart.
struct Padded : SlicesOf {
  Padded(const Tensor& strided, const char* name, const std::vector<Tensor>& offsets,
         const char* offsets_name)
      : SlicesOf(strided, name, std::max<size_t>(offsets.size(), 1) + 1),
        levels(offsets, offsets_name),
        sizes(sizes_of(strided)) {
    const int64_t segments = segment_count(levels.offsets[0]);
    require(sizes[0] == segments, name, ".size(0) is ", sizes[0],
            ", but must equal the number of segments, ", segments);
    for (size_t i = 0; i < offsets.size() && !tensor.is_contiguous(); ++i) {
      strides.push_back(tensor.stride(i) * tensor.element_size());
    }
    shape = {levels.offsets, std::span(sizes).subspan(1, offsets.size()), offsets_name, strides};
  }

  std::vector<int64_t> jagged_sizes(int64_t rows) const {
    std::vector<int64_t> jagged(sizes.begin() + levels.offsets.size(), sizes.end());
    jagged[0] = rows;
    return jagged;
  }

  Levels levels;
  std::vector<int64_t> sizes, strides;
  fbgemm_cpu::JaggedShape shape;
};

}  // namespace fbgemm_gpu
