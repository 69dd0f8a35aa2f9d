// One thread's pass over some rows, for some queries.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "fbgemm_cpu/rowmap.h"
#include "runtime/dispatch.h"

namespace fbgemm_cpu {

// Floats in an order that integers can compare: NaN is greatest, and the zeros are equal.
inline uint32_t rank_of(float score) {
  const int32_t bits = std::bit_cast<int32_t>(score + 0.0f);
  return score != score ? UINT32_MAX : bits ^ ((bits >> 31) | INT32_MIN);
}

inline float score_of(uint32_t rank) {
  return std::bit_cast<float>(rank ^ ((int32_t(~rank) >> 31) | INT32_MIN));
}

// The better is the lesser.
struct Candidate {
  bool operator<(const Candidate& other) const {
    return rank != other.rank ? rank > other.rank : id < other.id;
  }

  uint32_t rank;
  int64_t id;
};

// One query's best rows. They gather unsorted, and the worse half is dropped when room runs out.
struct Selection {
  // A row whose score is at most `threshold` need not come.
  void offer(float score, int64_t row, float& threshold) {
    if (headers && headers[row].usage == RowMap::kFree) return;
    const int64_t id = headers ? headers[row].id : row;
    if (std::binary_search(excluded.begin(), excluded.end(), id)) return;
    candidates[size++] = {rank_of(score), id};
    if (size < 2 * k) return;
    std::nth_element(candidates, candidates + k - 1, candidates + size);
    size = k;
    const uint32_t worst = candidates[k - 1].rank;
    threshold = score_of(worst);
    // Raw ids come in no order, so a later row may still win a tie.
    if (headers)
      threshold = threshold == 0 ? -std::numeric_limits<float>::min() : score_of(worst - 1);
  }

  Candidate* candidates;  // room for 2k, or for all rows
  int64_t k, size;
  std::span<const int64_t> excluded;  // ascending
  const RowMap::Header* headers;      // null if a row's id is its number
};

struct RowScan {
  const uint8_t* weights;
  const StridedArray* strided;
  const Feature& table;
  int64_t first_row, rows;
  const float* queries;
  std::span<Selection> selections;  // one for each query
};

// A search of a few queries sums in another order, so no mere part of a search may do the same.
FBGEMM_PER_ISA(void scan_rows(const RowScan& scan, bool has_all_queries));

}  // namespace fbgemm_cpu
