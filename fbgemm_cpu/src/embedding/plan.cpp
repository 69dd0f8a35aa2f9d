#include "embedding/plan.h"

#include "embedding/kernels.h"
#include "fbgemm_cpu/error.h"

namespace fbgemm_cpu {
namespace {

// Whether `count` vectors of `dim` elements, `stride` apart from `start` on, end within `size`.
bool fits(int64_t start, int64_t count, int64_t stride, int64_t dim, int64_t size) {
  int64_t last = 0;
  return count == 0 ||
         (start >= 0 && start <= size - dim && !__builtin_mul_overflow(count - 1, stride, &last) &&
          last <= size - dim - start);
}

}  // namespace

Plan::Plan(const Batch& batch, int64_t weight_bytes, int64_t output_size, int64_t row_size)
    : batch(batch),
      is_pooled(batch.pooling != Pooling::none),
      offsets(batch.offsets),
      reporter(batch.bounds),
      stretch_count_(batch.blocks.empty() ? batch.features.size() : batch.blocks.size()),
      stretches_(stretch_count_) {
  check_layout(batch.features, weight_bytes);
  require(static_cast<uint64_t>(batch.pooling) <= 2,
          "pooling_mode must be 0 (SUM), 1 (MEAN) or 2 (NONE), not ",
          static_cast<int64_t>(batch.pooling));
  require(is_pooled || !batch.sample_weights, "per_sample_weights need a pooling_mode, not NONE");
  require(offsets.size >= 1, "offsets is empty, but must have one entry more than there are bags");
  batch.blocks.empty() ? place_features(is_pooled ? output_size : kAnySize)
                       : place_blocks(is_pooled ? output_size : kAnySize);
  check_offsets();
  if (!is_pooled) place_indices(output_size, row_size);
}

void Plan::place_features(int64_t output_size) {
  const int64_t features = stretch_count_, bags = (offsets.size - 1) / features;
  require(bags * features == offsets.size - 1, "offsets has ", offsets.size, " entries, but ",
          features, " features need a multiple of ", features, ", plus 1");
  int64_t width = 0;
  for (const Feature& feature : batch.features) width += feature.dim;
  require(fits(0, bags, width, width, output_size), "the output has ", output_size,
          " elements, but the batch needs ", bags, " rows of ", width);
  for (int64_t i = 0, column = 0; i < features; column += batch.features[i++].dim) {
    stretches_[i] = {&batch.features[i], i * bags, (i + 1) * bags, column, width};
  }
}

void Plan::place_blocks(int64_t output_size) {
  const int64_t bags = offsets.size - 1;
  int64_t first = 0;
  Stretch* stretch = stretches_.data();
  for (const Block& block : batch.blocks) {
    require(static_cast<uint64_t>(block.feature) < batch.features.size(), "a block has feature ",
            block.feature, ", outside [0, ", batch.features.size(), ")");
    const Feature& feature = batch.features[block.feature];
    require(block.bags >= 0 && block.bags <= bags - first, "feature ", block.feature,
            " has a batch size of ", block.bags, ", but offsets has only ", bags - first,
            " bags left");
    require(block.stride >= (batch.blocks_may_overlap ? 0 : feature.dim) &&
                fits(block.start, block.bags, block.stride, feature.dim, output_size),
            "feature ", block.feature, " has ", block.bags, " vectors of ", feature.dim, ", ",
            block.stride, " apart from element ", block.start, ", but the output has ", output_size,
            " elements");
    *stretch++ = {&feature, first, first + block.bags, block.start, block.stride};
    first += block.bags;
  }
  require(first == bags, "the batch sizes add up to ", first, ", but offsets has ", bags, " bags");
}

void Plan::check_offsets() {
  const int64_t indices = batch.indices.size;
  if (offsets[offsets.size - 1] == indices && FBGEMM_DISPATCH(rise_from_zero)(offsets)) return;
  int64_t* repaired = repaired_offsets_.emplace(offsets.size).data();
  reporter.repair_offsets(offsets, indices, repaired);
  offsets = {repaired, offsets.size, true};
}

void Plan::place_indices(int64_t output_size, int64_t row_size) {
  const Feature& model = batch.features[0];
  const int64_t width = row_size ? row_size : model.dim;
  for (const Feature& feature : batch.features) {
    require(feature.dim == model.dim, "without pooling all tables need one dimension, but table ",
            feature.table, " has ", feature.dim, " and table ", model.table, " has ", model.dim);
  }
  require(fits(0, batch.indices.size, width, width, output_size), "the output has ", output_size,
          " elements, but the batch needs ", batch.indices.size, " rows of ", width);
  for (size_t i = 0; i < stretch_count_; ++i) {
    Stretch& stretch = stretches_[i];
    const int64_t first = offsets[stretch.first];
    stretch = {stretch.feature, first, offsets[stretch.end], first * width, width};
  }
}

bool Plan::check_indices() {
  uint64_t signs = 0;
  for (const Stretch& stretch : stretches()) {
    const uint64_t shift = batch.skip_pruned, highest = stretch.feature->rows - 1 + shift;
    const int64_t begin = position(stretch.first), end = position(stretch.end);
    signs |= batch.indices.visit([=](const auto* indices) {
      uint64_t own = 0;
      for (int64_t i = begin; i < end; ++i)
        own |= (indices[i] + shift) | (highest - indices[i] - shift);
      return own;
    });
  }
  if (static_cast<int64_t>(signs) >= 0) return true;
  report_indices();
  return false;
}

void Plan::report_indices() {
  for (const Stretch& stretch : stretches()) {
    const Feature& feature = *stretch.feature;
    for (int64_t i = position(stretch.first), end = position(stretch.end); i < end; ++i) {
      const int64_t index = batch.indices[i];
      if ((index >= 0 && index < feature.rows) || (index == -1 && batch.skip_pruned)) continue;
      require(index != -1, "indices[", i, "] is -1, which marks a pruned row, but table ",
              feature.table, " is not served by a quantized module");
      require(feature.rows > 0, "indices[", i, "] is ", index, ", but table ", feature.table,
              " has 0 rows");
      reporter.bad_index(i, index, feature.table, feature.rows);
    }
  }
}

}  // namespace fbgemm_cpu
