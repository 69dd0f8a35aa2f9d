// Turns the tensors of the table operators into the kernels' arguments.
#pragma once

#include <array>

#include "binding.h"
#include "fbgemm_cpu/embedding.h"

namespace fbgemm_gpu {

using OptionalTensor = std::optional<Tensor>;

// The rows of a contiguous `layout`, [features, 10].
std::span<const fbgemm_cpu::Feature> features_of(const Tensor& layout);

// The bytes of contiguous weights, whose dtype must be uint8 or that of every table's format.
std::span<uint8_t> bytes_of(const Tensor& weights, std::span<const fbgemm_cpu::Feature> features);

// What a `BoundsCheckMode` asks of the kernels.
fbgemm_cpu::Bounds bounds_of(int64_t mode);

// In a WARNING mode, sets the counter `warning` to the number of repairs, and warns of the first.
void announce(const fbgemm_cpu::Repairs& repairs, int64_t mode, const Tensor& warning);

// A matrix with a vector for each bag. Kernels read those at random and often, so rows that are not
// dense are packed: all of them, or the one that all repeat.
struct BagVectors {
  explicit BagVectors(const Tensor& matrix);

  Tensor tensor;
  int64_t stride, size;  // in elements
};

// A Batch, and the contiguous tensors that it points into.
class BatchArguments {
 public:
  BatchArguments(const Tensor& layout, const Tensor& indices, const Tensor& offsets,
                 const OptionalTensor& per_sample_weights, const OptionalTensor& blocks,
                 int64_t pooling_mode, int64_t bounds_check_mode);

  // The shape of the output where there are no blocks.
  std::array<int64_t, 2> output_shape() const;

  fbgemm_cpu::Batch batch;

 private:
  Tensor layout_, indices_, offsets_;
  OptionalTensor sample_weights_, blocks_;
};

}  // namespace fbgemm_gpu
