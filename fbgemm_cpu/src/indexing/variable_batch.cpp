#include "fbgemm_cpu/variable_batch.h"

#include "indexing/features.h"

namespace fbgemm_cpu {

void locate_bags(const VariableBatch& batch, int64_t bags, int64_t sample_bits, int64_t* row_starts,
                 int32_t* tags) {
  const int64_t features = check_table_offsets(batch.bag_offsets, "B_offsets", bags);
  require_span(batch.bag_offsets, "B_offsets", bags);
  bool has_columns = false;
  for (int64_t t = 0; t <= features; ++t) has_columns |= batch.column_offsets[t] != -1;
  if (has_columns) check_table_offsets(batch.column_offsets, "D_offsets", INT64_MAX);
  require(sample_bits >= 0 && sample_bits <= 32, "info_B_num_bits is ", sample_bits,
          ", outside [0, 33)");
  const int64_t bytes = features > 0 ? bags / features * 12 : 0;
  parallel_ranges(features, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      const int64_t first = batch.bag_offsets[t], size = batch.bag_offsets[t + 1] - first;
      require(size == 0 || ((size - 1) >> sample_bits == 0 && t >> (32 - sample_bits) == 0),
              "info_B_num_bits is ", sample_bits, ", leaving no room for feature ", t,
              " and sample ", size - 1);
      for (int64_t b = 0; b < size; ++b) tags[first + b] = t << sample_bits | b;

      const uint64_t width =
          batch.width > 0 ? batch.width : batch.column_offsets[t + 1] - batch.column_offsets[t];
      const auto bound = [&](int64_t r) { return batch.rank_offsets[t * (batch.ranks + 1) + r]; };
      bool rises = bound(0) == 0 && bound(batch.ranks) == size;
      for (int64_t r = 0; r < batch.ranks; ++r) rises &= bound(r) <= bound(r + 1);
      require(rises, "row ", t, " of B_offsets_rank_per_feature must rise from 0 to ", size);
      for (int64_t r = 0; r < batch.ranks; ++r) {
        uint64_t start = batch.block_starts[r * features + t];
        for (int64_t b = bound(r), stop = bound(r + 1); b < stop; ++b, start += width) {
          row_starts[first + b] = start;
        }
      }
    }
  });
}

}  // namespace fbgemm_cpu
