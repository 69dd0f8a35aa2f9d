// The per-instruction-set loops of the embedding kernels. Their arguments are already checked.
#pragma once

#include "embedding/layout.h"
#include "fbgemm_cpu/training.h"
#include "runtime/dispatch.h"
#include "runtime/processor.h"

namespace fbgemm_cpu {

// The address of a row. Null stands for a pruned one.
using RowPointer = const uint8_t*;

// How many rows ahead to prefetch: enough to cover the latency of memory. More is slower.
constexpr int kFarthest = 32;
constexpr int prefetch_distance(int64_t row_bytes) { return row_bytes <= 320 ? kFarthest : 16; }

// Where prefetches may be dropped, a row is asked for again this many rows ahead.
constexpr int kSecondDistance = 10;

// A prefetch that misses the TLB holds up the work behind it. So the first lines of this many rows
// are asked for in one burst, in which their page walks overlap.
constexpr int kBurst = 32;

// Lists of rows have this many spare entries at their end, so prefetching needs no test.
constexpr int kLookahead = kFarthest + kBurst;

// A table up to this size is likely to stay in the cache between steps.
constexpr int64_t kCachedBytes = 2 << 20;

// Functions that only prefetch must be inlined: GCC finds them free of effects, and drops the call.
constexpr int kIntoL1 = 3, kIntoL2 = 2;

template <int Level = kIntoL2>
[[gnu::always_inline]] inline void prefetch_line(const void* at) {
  __builtin_prefetch(at, 0, Level);
}

template <int Level>
[[gnu::always_inline]] inline void prefetch_lines(const uint8_t* from, int64_t bytes) {
  // Rows mostly start at a multiple of 4, so the last line holds their last 4 bytes.
  for (int64_t offset = 0; offset < bytes - 4; offset += 64) prefetch_line<Level>(from + offset);
  prefetch_line<Level>(from + bytes - 1);
}

// Prefetches the cache lines of `bytes` bytes.
[[gnu::always_inline]] inline void prefetch_bytes(const uint8_t* from, int64_t bytes) {
  processor.prefetches_into_l1 ? prefetch_lines<kIntoL1>(from, bytes)
                               : prefetch_lines<kIntoL2>(from, bytes);
}

// Prefetches `bytes` bytes from `offset` on, of the table rows that come some way after rows[i].
// On Zen, the burst and the second request together make quantized lookups a fifth faster.
[[gnu::always_inline]] inline void prefetch_after(const RowPointer* rows, int64_t i, int64_t offset,
                                                  int64_t bytes) {
  prefetch_bytes(rows[i + prefetch_distance(bytes)] + offset, bytes);
  if (!processor.drops_prefetches) return;
  prefetch_lines<kIntoL2>(rows[i + kSecondDistance] + offset, bytes);
  if (i % kBurst == 0 && offset == 0) [[unlikely]] {
#pragma GCC unroll 8
    for (int k = 0; k < kBurst; ++k) prefetch_line(rows[i + kFarthest + k]);
  }
}

// Bags of one feature. Bag b has the rows from bounds[b] up to bounds[b + 1].
struct BagList {
  const Feature* feature;
  const RowPointer* rows;
  const float* weights;  // beside `rows`, or null
  const int64_t* bounds;
  int64_t count;
  bool mean;
};

// Where the vectors of a BagList go.
struct Destination {
  char* data;
  FloatType type;
  int64_t stride;  // in bytes
  bool bypass_cache;
};

// The room that a row of floats takes in a workspace, where whole vectors are stored.
constexpr int64_t padded(int64_t dim) { return (dim + 15) & -16; }

// Writes the sum of `count` gradient vectors, each times its weight if there are any, padded.
using SumGradients = void (*)(const RowPointer* gradients, const float* weights, int64_t count,
                              int64_t dim, float* sum);

// Rows are updated in groups of at most this many, whose summed gradients stay in L1.
constexpr int64_t kGroupRows = 4, kGroupFloats = 2048;

// Distinct rows of one table. Row r has the gradients from bounds[r] up to bounds[r + 1].
struct RowList {
  const StackedTable* table;
  const int64_t* rows;
  const int64_t* bounds;
  int64_t count;
  const RowPointer* gradients;
  const float* weights;  // beside `gradients`, or null
  FloatType gradient_type;
  float* workspace;  // room for three padded rows and kGroupFloats
};

struct Step;

// Whether the offsets start at 0 or more and never fall.
FBGEMM_PER_ISA(bool rise_from_zero(Integers offsets));

// Finds the rows of indices [begin, end). Returns false if any must be reported; those get row 0.
FBGEMM_PER_ISA(bool find_rows(const uint8_t* weights, const Feature& feature, const Batch& batch,
                              int64_t begin, int64_t end, RowPointer* rows));

FBGEMM_PER_ISA(void pool_bags(const BagList& bags, const Destination& destination));

// For bags of one row each, in the destination's type. Unlike a sum, it keeps every bit.
FBGEMM_PER_ISA(void copy_rows(const BagList& bags, const Destination& destination));

// The same for rows of another format.
FBGEMM_PER_ISA(void decode_rows(const BagList& bags, const Destination& destination));

// Writes each row's dot product with its bag's FP32 gradient to `output`, beside `bags.rows`.
FBGEMM_PER_ISA(void dot_bags(const BagList& bags, const float* gradient, int64_t stride,
                             float* output));

FBGEMM_PER_ISA(SumGradients gradient_summer(FloatType type, int64_t dim));

// Returns the number of rows that it skipped.
FBGEMM_PER_ISA(int64_t update_rows(const Step& step, const RowList& rows));

}  // namespace fbgemm_cpu
