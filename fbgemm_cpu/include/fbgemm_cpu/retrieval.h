/// \file
/// Exact search for the rows of a table that have the largest inner products.
#pragma once

#include "fbgemm_cpu/embedding.h"

namespace fbgemm_cpu {

/// What to search for.
struct Search {
  const float* queries;            ///< [count, the table's dim]
  int64_t count;                   ///< The number of queries.
  int64_t k;                       ///< The results for each query: at most the table's rows.
  Integers excluded = {};          ///< Ids to leave out. Those that are no row are ignored.
  Integers excluded_offsets = {};  ///< None, or `count + 1` that bound each query's part of them.
  const StridedArray* strided_queries = nullptr;  ///< Set if the queries must be gathered.
  const StridedArray* strided_rows = nullptr;     ///< Likewise for the table.
};

/// Writes each query's `k` best scores and their ids, from the best down.
///
/// Of equal scores the lower id comes first, and NaN is above all. Places that no row is left for
/// get -infinity and -1. The result is the same for any number of threads, and sees all of a
/// write_rows() or update() on another thread, or none.
void top_k(std::span<const uint8_t> weights, const Feature& table, const Search& search,
           float* scores, int64_t* ids);

}  // namespace fbgemm_cpu
