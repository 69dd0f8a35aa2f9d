// Scores exist for one block of rows at a time, while it is in the L1 cache.
#include "retrieval/scan.h"

#include "embedding/tile.h"
#include "jagged/dense.h"
#include "quantize/affine.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// From this many queries on, decoding each row once repays the lanes that stay empty.
constexpr int64_t kManyQueries = 4;
// The queries of one product. Its scores and their rows take about half of the L1 cache.
constexpr int64_t kPanelQueries = 64, kBlockBytes = 8 << 10;

// The bytes of some of a scan's rows.
DenseBlock block_of(const RowScan& scan, int64_t first, int64_t count) {
  ConstMatrix all(scan.weights + scan.table.offset, scan.table.rows, scan.table.stride);
  all.strided = scan.strided;
  return {all, scan.first_row + first, count, 0, all.columns};
}

// Calls body(bags, first) on blocks of rows. `bags` has each row as a bag of its own.
template <class Body>
FBGEMM_INLINE void for_each_block(const RowScan& scan, int64_t height, Body body) {
  const Scratch<RowPointer> rows(height + kLookahead);
  const Scratch<int64_t> bounds(height + 1);
  for (int64_t i = 0; i <= height; ++i) bounds[i] = i;
  const uint64_t stride = scan.table.stride;
  for (int64_t first = 0; first < scan.rows; first += height) {
    const int64_t count = std::min(height, scan.rows - first);
    const DenseBlock block = block_of(scan, first, count);
    // The spare entries may lie past the table, since they are only prefetched.
    uintptr_t row = uintptr_t(block.data);
    for (int64_t i = 0; i < height + kLookahead; ++i, row += stride) rows[i] = RowPointer(row);
    body(BagList{&scan.table, rows.data(), nullptr, bounds.data(), count, false}, first);
  }
}

// A threshold of NaN lets every score pass.
FBGEMM_INLINE Ints passes(Floats scores, Floats thresholds) { return ~(scores <= thresholds); }

// Writes the scores of `count` rows, and up to three more.
template <class Codec>
void score_rows(const Feature& table, RowPointer first, int64_t count, const float* query,
                float* scores) {
  const Codec codec(table);
  const int64_t dim = table.dim, stride = table.stride;
  const int64_t ahead = 4 * std::min(stride, 2 * table.row_bytes());
  const RowPointer last = first + (count - 1) * stride;
  for (int64_t i = 0; i < count; i += 4) {
    RowPointer rows[4];
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) rows[r] = i + r < count ? first + (i + r) * stride : last;
    const uintptr_t coming = uintptr_t(rows[0]) + prefetch_distance(stride) * stride;
#pragma GCC unroll 1
    for (int64_t at = 0; at < ahead; at += 64) prefetch_line<kIntoL1>(RowPointer(coming + at));
    write(scores + i, dot_four(codec, rows, query, dim));
  }
}

void scan_for_few(const RowScan& scan) {
  const Feature& table = scan.table;
  const auto score = with_codec(table.format, []<class Codec>() { return &score_rows<Codec>; });
  const int64_t height = divide_up(2 * kBlockBytes, kLanes * table.row_bytes()) * kLanes;
  const Scratch<float> scores(height);
  float thresholds[kManyQueries];
  std::fill_n(thresholds, kManyQueries, NAN);
  for (int64_t first = 0; first < scan.rows; first += height) {
    const int64_t count = std::min(height, scan.rows - first);
    const DenseBlock block = block_of(scan, first, count);
    for (size_t q = 0; q < scan.selections.size(); ++q) {
      score(table, RowPointer(block.data), count, scan.queries + q * table.dim, scores.data());
      float& threshold = thresholds[q];
      for_each_vector(count, [&](int64_t start, auto lanes) {
        if (!any(passes(load(&scores[start], lanes), splat(threshold)))) return;
        for (int64_t i = start; i < start + lanes.count; ++i) {
          if (scores[i] <= threshold) continue;
          scan.selections[q].offer(scores[i], scan.first_row + first + i, threshold);
        }
      });
    }
  }
}

void scan_for_many(const RowScan& scan) {
  const int64_t count = std::ssize(scan.selections), dim = scan.table.dim;
  const int64_t width = divide_up(count, kLanes) * kLanes;
  const auto columns_from = [&](int64_t q) { return std::min(kPanelQueries, width - q); };
  const Scratch<float> panels(dim * width), thresholds(width);
  for (int64_t q = 0; q < width; ++q) {
    const int64_t start = q / kPanelQueries * kPanelQueries, columns = columns_from(start);
    for (int64_t d = 0; d < dim; ++d) {
      panels[start * dim + d * columns + q - start] = q < count ? scan.queries[q * dim + d] : 0;
    }
    thresholds[q] = q < count ? NAN : INFINITY;
  }
  const int64_t height = kTileRows * std::clamp<int64_t>(kBlockBytes / 4 / kTileRows / dim, 4, 8);
  const Scratch<float> values(height * padded(dim)), scores(height * kPanelQueries);
  for_each_block(scan, height, [&](const BagList& bags, int64_t first) {
    decode_rows(bags,
                {reinterpret_cast<char*>(values.data()), FloatType::fp32, 4 * padded(dim), false});
    const View rows{values.data(), NumberType::fp32, bags.count, dim, padded(dim)};
    for (int64_t start = 0; start < width; start += kPanelQueries) {
      const int64_t columns = columns_from(start);
      multiply_tiles(rows, {&panels[start * dim], rows.type, dim, columns},
                     {scores.data(), rows.type, rows.rows, columns}, {});
      float* own = &thresholds[start];
      for (int64_t i = 0; i < rows.rows; ++i) {
        const float* row = &scores[i * columns];
        Ints found = {};
        for (int64_t q = 0; q < columns; q += kLanes) found |= passes(load(row + q), load(own + q));
        if (!any(found)) continue;
        for (int64_t q = 0; q < std::min(columns, count - start); ++q) {
          if (row[q] <= own[q]) continue;
          scan.selections[start + q].offer(row[q], scan.first_row + first + i, own[q]);
        }
      }
    }
  });
}

}  // namespace

void scan_rows(const RowScan& scan, bool has_all_queries) {
  (has_all_queries && std::ssize(scan.selections) < kManyQueries ? scan_for_few
                                                                 : scan_for_many)(scan);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA
