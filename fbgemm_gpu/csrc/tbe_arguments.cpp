#include "tbe_arguments.h"

#include <atomic>

#include "blocks.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::Block;
using fbgemm_cpu::Bounds;
using fbgemm_cpu::Feature;
using fbgemm_cpu::RowFormat;

template <class Record>
std::span<const Record> records_of(const Tensor& tensor, const char* name) {
  constexpr int64_t kFields = sizeof(Record) / sizeof(int64_t);
  require_dtype(tensor, name, ScalarType::Long);
  if (tensor.dim() != 2 || tensor.size(1) != kFields || tensor.size(0) == 0) {
    fail(name, " must have 1 or more rows of ", kFields, ", but has shape ", shape_text(tensor));
  }
  return {data<const Record>(tensor), static_cast<size_t>(tensor.size(0))};
}

ScalarType dtype_of(RowFormat format) {
  return format == RowFormat::fp32       ? ScalarType::Float
         : format == RowFormat::fp16     ? ScalarType::Half
         : format == RowFormat::bf16     ? ScalarType::BFloat16
         : format == RowFormat::e4m3fn   ? ScalarType::Float8_e4m3fn
         : format == RowFormat::e4m3fnuz ? ScalarType::Float8_e4m3fnuz
                                         : ScalarType::Byte;
}

}  // namespace

std::span<const Feature> features_of(const Tensor& layout) {
  return records_of<Feature>(layout, "layout");
}

std::span<uint8_t> bytes_of(const Tensor& weights, std::span<const Feature> features) {
  if (const ScalarType dtype = weights.scalar_type(); dtype != ScalarType::Byte) {
    for (const Feature& feature : features) {
      if (dtype != dtype_of(feature.format))
        require_dtype(weights, "weights", dtype_of(feature.format));
    }
  }
  return {data<uint8_t>(weights), weights.numel() * weights.element_size()};
}

Bounds bounds_of(int64_t mode) {
  require(mode >= 0 && mode <= 6, "bounds_check_mode must be 0 to 6, not ", mode);
  return mode == 0 || mode == 6 ? Bounds::refuse
         : mode == 3            ? Bounds::refuse_unsafe
                                : Bounds::repair;
}

void announce(const fbgemm_cpu::Repairs& repairs, int64_t mode, const Tensor& warning) {
  if (mode != 1 && mode != 5) return;
  require_dtype(warning, "warning", ScalarType::Long);
  require(warning.numel() == 1, "warning must have 1 element, not ", warning.numel());
  // Serving threads share the counter, so it is written only when it changes.
  const std::atomic_ref counter(*data<int64_t>(warning));
  if (counter.load(std::memory_order_relaxed) != repairs.count) counter = repairs.count;
  if (repairs.count == 0) return;
  warn("fbgemm: " + repairs.first + ". Repairs in this batch: " + std::to_string(repairs.count) +
       ".");
}

BagVectors::BagVectors(const Tensor& matrix) : tensor(matrix) {
  const int64_t width = matrix.size(1), bytes = width * matrix.element_size();
  const Rows rows(matrix, width, 0);
  stride = rows.stride;
  if (rows.strided && matrix.stride(0) == 0) {
    tensor = empty({width}, matrix.scalar_type()), stride = 0;
    rows.strided->gather(raw_data(matrix), 1, bytes, bytes, raw_data(tensor), bytes);
  } else if (rows.strided) {
    tensor = fbgemm_gpu::contiguous(matrix);
  }
  size = matrix.numel() ? (matrix.size(0) - 1) * stride + width : 0;
}

BatchArguments::BatchArguments(const Tensor& layout, const Tensor& indices, const Tensor& offsets,
                               const OptionalTensor& per_sample_weights,
                               const OptionalTensor& blocks, int64_t pooling_mode,
                               int64_t bounds_check_mode)
    : layout_(fbgemm_gpu::contiguous(layout)),
      indices_(fbgemm_gpu::contiguous(indices)),
      offsets_(fbgemm_gpu::contiguous(offsets)) {
  require_dims(indices, "indices", 1);
  require_dims(offsets, "offsets", 1);
  batch.features = features_of(layout_);
  batch.indices = integers(indices_, "indices");
  batch.offsets = integers(offsets_, "offsets");
  batch.pooling = static_cast<fbgemm_cpu::Pooling>(pooling_mode);
  batch.bounds = bounds_of(bounds_check_mode);
  if (per_sample_weights) {
    if (per_sample_weights->scalar_type() != ScalarType::Double) {
      float_type(*per_sample_weights, "per_sample_weights");
    }
    if (per_sample_weights->dim() != 1 || per_sample_weights->numel() != batch.indices.size) {
      fail("per_sample_weights has shape ", shape_text(*per_sample_weights),
           ", but indices has shape ", shape_text(indices));
    }
    require(batch.pooling != fbgemm_cpu::Pooling::none,
            "per_sample_weights need a pooling_mode, not NONE");
    sample_weights_ = contiguous_as(*per_sample_weights, ScalarType::Float);
    batch.sample_weights = data<float>(*sample_weights_);
  }
  if (blocks) {
    blocks_ = fbgemm_gpu::contiguous(*blocks);
    batch.blocks = records_of<Block>(*blocks_, "blocks");
  }
}

std::array<int64_t, 2> BatchArguments::output_shape() const {
  if (batch.pooling == fbgemm_cpu::Pooling::none)
    return {batch.indices.size, batch.features[0].dim};
  uint64_t width = 0;  // the layout is not checked yet, so this may wrap
  for (const Feature& feature : batch.features) width += feature.dim;
  return {std::max<int64_t>(batch.offsets.size - 1, 0) / std::ssize(batch.features),
          int64_t(width)};
}

}  // namespace fbgemm_gpu
