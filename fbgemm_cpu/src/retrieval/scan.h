// One thread's pass over some rows, for some queries.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "fbgemm_cpu/embedding.h"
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

// A rank, and then the complement of a row's number within its scan. The better is the greater.
using Candidate = uint64_t;

// One query's best rows. They gather unsorted, and the worse half is dropped when room runs out.
struct Selection {
  // Rows come in the order of their ids, so one whose score is at most `threshold` need not come.
  void offer(float score, int64_t first_row, uint32_t row, float& threshold) {
    if (std::binary_search(excluded.begin(), excluded.end(), first_row + row)) return;
    candidates[size++] = Candidate{rank_of(score)} << 32 | ~row;
    if (size < 2 * k) return;
    std::nth_element(candidates, candidates + k - 1, candidates + size, std::greater());
    size = k;
    threshold = score_of(candidates[k - 1] >> 32);
  }

  Candidate* candidates;  // room for 2k, or for all rows
  int64_t k, size;
  std::span<const int64_t> excluded;  // ascending
};

struct RowScan {
  const uint8_t* weights;
  const Feature& table;
  int64_t first_row, rows;
  const float* queries;
  std::span<Selection> selections;  // one for each query
};

// A search of a few queries sums in another order, so no mere part of a search may do the same.
FBGEMM_PER_ISA(void scan_rows(const RowScan& scan, bool has_all_queries));

}  // namespace fbgemm_cpu
