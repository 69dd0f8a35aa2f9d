/// \file
/// The directory of a set-associative row cache: which row lies in which line.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// A row's set is the MurmurHash3 finalizer of its id, modulo `sets`.
struct CacheDirectory {
  int64_t* ids;  ///< [sets, ways]: the row in each line, or -1.
  int64_t sets;  ///< The number of sets.
  int64_t ways;  ///< The lines in each.
};

/// Which line a missing row may take.
struct CachePolicy {
  /// Under LRU each line's last use. Under LFU each row's number of uses.
  std::span<int64_t> ranks;
  bool is_lfu = false;             ///< Whether the policy is LFU.
  int64_t now = 0;                 ///< The stamp of the lines that this pass uses.
  int64_t keep_from = 0;           ///< Under LRU, lines stamped this late stay.
  const int32_t* locks = nullptr;  ///< Null, or for each line a count that keeps it if positive.
};

/// A row that was absent.
struct CacheMiss {
  int64_t id;         ///< The row.
  int64_t line;       ///< The line that it got, or -1.
  int64_t displaced;  ///< The row that was there, or -1.
};

/// Writes each id's line. It is -1 for an id that is absent, negative or `placeholder`.
void find_lines(const CacheDirectory& directory, std::span<const int64_t> ids, int64_t placeholder,
                int32_t* lines);

/// The same after giving lines to as many absent rows as the policy allows. Returns those rows,
/// ascending. It moves no data: that is for the caller to do.
std::vector<CacheMiss> admit_rows(const CacheDirectory& directory, const CachePolicy& policy,
                                  std::span<const int64_t> ids, int64_t placeholder,
                                  int32_t* lines);

/// Elements to copy from one buffer to another.
struct CopiedSpan {
  int64_t to;    ///< The first in the target.
  int64_t from;  ///< The first in the source.
  int64_t size;  ///< Their number.
};

/// Moves rows between tables and cache lines. It checks every span before it writes any.
void copy_spans(std::span<const CopiedSpan> spans, int64_t element_bytes,
                std::span<const uint8_t> source, std::span<uint8_t> target);

/// The bags of one feature, and the place of its table among the stacked ones.
struct StackedFeature {
  int64_t bags;      ///< Its number of bags.
  int64_t first_id;  ///< The id of the table's row 0, or -1 if the table is not cached.
  int64_t rows;      ///< The table's height.
};

/// Writes each index's id: `placeholder` in an uncached table, and -1 outside all bags or outside
/// its table. Returns whether all indices and offsets were sound.
bool stack_indices(std::span<const StackedFeature> features, Integers indices, Integers offsets,
                   int64_t placeholder, int64_t* ids);

/// The same for a feature of a shared row map.
struct KeyedFeature {
  int64_t bags;      ///< Its number of bags.
  int64_t first_id;  ///< What is added to its indices, modulo 2^64.
  int64_t rows;      ///< The table's height, or -1 if it takes any index.
  int64_t table;     ///< The table's number.
};

/// As stack_indices(), but writes pairs: the table and the id, or -1 twice.
bool key_indices(std::span<const KeyedFeature> features, Integers indices, Integers offsets,
                 int64_t* keys);

/// Fills [ids, dim] with draws from [0, 1) that depend on seed, id and column alone.
void draw_rows(std::span<const int64_t> ids, int64_t seed, int64_t dim, float* rows);

}  // namespace fbgemm_cpu
