// What the bindings of the jagged operators share.
#pragma once

#include <numeric>

#include "blocks.h"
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

// The slices of a tensor along its first `dims` dimensions.
struct SlicesOf : fbgemm_cpu::SpacedItems {
  SlicesOf(const Tensor& given, const char* name, size_t dims = 1) : tensor(given) {
    if (dims == 1) require_rows(given, name);
    require(size_t(given.dim()) >= dims, name, " must be at least ", dims, "-D, but is ",
            given.dim(), "-D");
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t element = item_bytes = tensor.element_size();
    bool are_dense = true;
    for (size_t i = sizes.size(); i-- > dims;) {
      are_dense &= sizes[i] == 1 || strides[i] * element == item_bytes;
      require(!__builtin_mul_overflow(item_bytes, sizes[i], &item_bytes),
              "a row would exceed 2^63 bytes");
    }
    if (!are_dense && !tensor.is_contiguous()) {
      strided = (array_ = std::make_shared<fbgemm_cpu::StridedArray>(strided_array(tensor))).get();
    }
    size = std::accumulate(sizes.begin(), sizes.begin() + dims, uint64_t{1}, std::multiplies());
    data = raw_data(tensor), extent = tensor.numel() ? element : 0;
    for (size_t i = 0; i < sizes.size() && extent; ++i)
      extent += (sizes[i] - 1) * strides[i] * element;
    stride = is_spaced() ? strides[dims - 1] * element : item_bytes;
  }

  // Whether the kernel must follow the strides of those dimensions.
  bool is_spaced() const { return !strided && !tensor.is_contiguous(); }

  // An uninitialized tensor of `count` such slices, of one leading dimension.
  Tensor empty_like(int64_t count) const {
    std::vector<int64_t> sizes = sizes_of(tensor);
    sizes[0] = count;
    return empty(sizes, tensor.scalar_type());
  }

  Tensor tensor;

 private:
  std::shared_ptr<const fbgemm_cpu::StridedArray> array_;
};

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
    for (size_t i = 0; i < offsets.size() && is_spaced(); ++i) {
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
