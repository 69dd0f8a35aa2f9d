// What the bindings of the sparse operators share.
#pragma once

#include "blocks.h"
#include "fbgemm_cpu/jagged.h"
#include "fbgemm_cpu/sparse.h"
#include "integer_array.h"

namespace fbgemm_gpu {

using fbgemm_cpu::require_not_negative;
using OptionalTensor = std::optional<Tensor>;

// A tensor of any dtype and strides as kernels take it. Most need a contiguous tensor.
class ItemArray : public fbgemm_cpu::Items {
 public:
  // An absent array.
  ItemArray() = default;

  // Each element is an item.
  static ItemArray flat(const Tensor& strided) { return {strided, false}; }

  // Each slice along the first dimension is an item.
  static ItemArray rows(const Tensor& strided, const char* name) {
    require(strided.dim() > 0, name, " must be at least 1-D, but has shape []");
    return {strided, strided.dim() > 1};
  }

  explicit operator bool() const { return tensor_.has_value(); }
  const Tensor& tensor() const { return *tensor_; }

  // An uninitialized tensor of `count` such items.
  Tensor empty_like(int64_t count) const {
    if (!by_rows_) return empty({count}, tensor_->scalar_type());
    std::vector<int64_t> sizes = sizes_of(*tensor_);
    sizes[0] = count;
    return empty(sizes, tensor_->scalar_type());
  }

 private:
  ItemArray(const Tensor& strided, bool by_rows) : tensor_(strided), by_rows_(by_rows) {
    Items::strided = (gathered_ = Rows(strided, 1, INT64_MAX).strided).get();
    data = raw_data(*tensor_);
    size = by_rows ? strided.size(0) : strided.numel();
    item_bytes = strided.element_size();
    for (int64_t i = 1; by_rows && i < strided.dim(); ++i) {
      require(!__builtin_mul_overflow(item_bytes, strided.size(i), &item_bytes),
              "a row would exceed 2^63 bytes");
    }
  }

  OptionalTensor tensor_;
  bool by_rows_ = false;
  std::shared_ptr<const fbgemm_cpu::StridedArray> gathered_;
};

// The weights of `count` values, if there are any: one number or one row to each.
inline ItemArray weights_of(const OptionalTensor& weights, int64_t count, const char* of) {
  if (!weights) return {};
  ItemArray rows = ItemArray::rows(*weights, "weights");
  require(rows.size == count, "weights holds ", rows.size, " items, but ", of, " holds ", count);
  return rows;
}

inline OptionalTensor packed(const OptionalTensor& tensor) {
  return tensor ? OptionalTensor(fbgemm_gpu::contiguous(*tensor)) : std::nullopt;
}

// A size that the caller gave to spare GPUs a synchronization must be the true one.
inline void require_size_hint(std::optional<int64_t> hint, const char* name, int64_t actual) {
  require(hint.value_or(actual) == actual, name, " is ", hint.value_or(0),
          ", but the true size is ", actual);
}

}  // namespace fbgemm_gpu
