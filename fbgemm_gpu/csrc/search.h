// What the searches of a matrix and of a row map share.
#pragma once

#include "fbgemm_cpu/retrieval.h"
#include "jagged.h"

namespace fbgemm_gpu {

// Calls kernel(search, scores, ids), and returns the last two.
template <class Kernel>
std::tuple<Tensor, Tensor> searched(const Tensor& queries, int64_t k,
                                    const std::optional<Tensor>& exclude,
                                    const std::optional<Tensor>& offsets, Kernel kernel) {
  float_type(queries, "queries");
  require(exclude.has_value() == offsets.has_value(), "exclude and exclude_offsets go together");
  const Rows vectors(as_dtype(queries, ScalarType::Float), 1, INT64_MAX);
  fbgemm_cpu::Search search{data<float>(vectors.tensor), queries.size(0), k};
  search.strided_queries = vectors.strided.get();
  std::optional<Argument> excluded, bounds;
  if (exclude) {
    search.excluded = excluded.emplace(*exclude, "exclude");
    search.excluded_offsets = bounds.emplace(*offsets, "exclude_offsets");
    require_size(bounds->size, "the size of exclude_offsets", search.count + 1,
                 "the number of queries + 1");
  }
  const Tensor scores = empty({search.count, k}, ScalarType::Float);
  const Tensor ids = empty({search.count, k}, ScalarType::Long);
  kernel(search, data<float>(scores), data<int64_t>(ids));
  return {scores, ids};
}

}  // namespace fbgemm_gpu
