#include "fbgemm_cpu/cache.h"

#include "integer_array.h"

namespace fbgemm_gpu {
namespace {

struct Ids {
  explicit Ids(const Tensor& ids) : tensor(ids) {
    require_dims(ids, "ids", 1);
    require_dtype(ids, "ids", ScalarType::Long);
    tensor = fbgemm_gpu::contiguous(ids);
    values = {data<int64_t>(tensor), size_t(ids.numel())};
  }

  Tensor tensor;
  std::span<const int64_t> values;
};

fbgemm_cpu::CacheDirectory directory_of(const Tensor& dense_state) {
  require_dims(dense_state, "lxu_cache_state", 2);
  require_dtype(dense_state, "lxu_cache_state", ScalarType::Long);
  return {data<int64_t>(dense_state), dense_state.size(0), dense_state.size(1)};
}

Tensor find_lines(const Tensor& ids, int64_t placeholder, const Tensor& state) {
  const Ids rows(ids);
  const Tensor dense = contiguous(state), lines = empty({ids.numel()}, ScalarType::Int);
  fbgemm_cpu::find_lines(directory_of(dense), rows.values, placeholder, data<int32_t>(lines));
  return lines;
}

std::tuple<Tensor, Tensor> admit(const Tensor& ids, int64_t placeholder, const Tensor& state,
                                 const Tensor& ranks, bool is_lfu, int64_t now, int64_t keep_from,
                                 const std::optional<Tensor>& locks) {
  const Ids rows(ids);
  require_dtype(ranks, is_lfu ? "lfu_state" : "lru_state", ScalarType::Long);
  InPlace held(state), ranked(ranks);
  fbgemm_cpu::CachePolicy policy{
      {data<int64_t>(ranked.dense), size_t(ranks.numel())}, is_lfu, now, keep_from};
  std::optional<Tensor> dense_locks;
  if (locks) {
    require_dtype(*locks, "lxu_cache_locking_counter", ScalarType::Int);
    require(locks->numel() == state.numel(), "lxu_cache_locking_counter has ", locks->numel(),
            " elements, but the cache has ", state.numel(), " lines");
    policy.locks = data<int32_t>(dense_locks.emplace(contiguous(*locks)));
  }
  const Tensor lines = empty({ids.numel()}, ScalarType::Int);
  const auto misses = fbgemm_cpu::admit_rows(directory_of(held.dense), policy, rows.values,
                                             placeholder, data<int32_t>(lines));
  held.commit();
  ranked.commit();
  const Tensor records = empty({std::ssize(misses), 3}, ScalarType::Long);
  std::ranges::copy(misses, data<fbgemm_cpu::CacheMiss>(records));
  return {lines, records};
}

// stack(features, indices, offsets) returns whether they were sound.
template <class Feature, class Stack>
Tensor soundness(const Tensor& features, const Tensor& indices, const Tensor& offsets,
                 Stack stack) {
  constexpr int64_t kFields = sizeof(Feature) / sizeof(int64_t);
  require_dtype(features, "features", ScalarType::Long);
  require(features.dim() == 2 && features.size(0) > 0 && features.size(1) == kFields,
          "features must have 1 or more rows of ", kFields, ", but has shape ",
          shape_text(features));
  require_dims(indices, "indices", 1);
  require_dims(offsets, "offsets", 1);
  const Tensor records = contiguous(features), is_sound = empty({}, ScalarType::Bool);
  *data<bool>(is_sound) = stack(std::span(data<const Feature>(records), features.size(0)),
                                IntegerArray(indices, "indices"), IntegerArray(offsets, "offsets"));
  return is_sound;
}

std::tuple<Tensor, Tensor> stacked_ids(const Tensor& features, const Tensor& indices,
                                       const Tensor& offsets, int64_t placeholder) {
  const Tensor ids = empty({indices.numel()}, ScalarType::Long);
  return {ids, soundness<fbgemm_cpu::StackedFeature>(
                   features, indices, offsets, [&](const auto&... all) {
                     return fbgemm_cpu::stack_indices(all..., placeholder, data<int64_t>(ids));
                   })};
}

std::tuple<Tensor, Tensor> stacked_keys(const Tensor& features, const Tensor& indices,
                                        const Tensor& offsets) {
  const Tensor keys = empty({indices.numel(), 2}, ScalarType::Long);
  return {keys,
          soundness<fbgemm_cpu::KeyedFeature>(features, indices, offsets, [&](const auto&... all) {
            return fbgemm_cpu::key_indices(all..., data<int64_t>(keys));
          })};
}

void copy_spans(const Tensor& target, const Tensor& source, const Tensor& spans) {
  require_dtype(source, "source", target.scalar_type());
  require_dtype(spans, "spans", ScalarType::Long);
  require(spans.dim() == 2 && spans.size(1) == 3, "spans must be [N, 3], not ", shape_text(spans));
  const size_t element = target.element_size();
  require(element <= 8, "target has elements of ", element, " bytes, past 8");
  InPlace written(target);
  const Tensor read = contiguous(source), records = contiguous(spans);
  // What was checked must not change while the target is written.
  const auto* first = data<fbgemm_cpu::CopiedSpan>(records);
  const std::vector<fbgemm_cpu::CopiedSpan> own(first, first + spans.size(0));
  fbgemm_cpu::copy_spans(own, element, {data<uint8_t>(read), source.numel() * element},
                         {data<uint8_t>(written.dense), target.numel() * element});
  written.commit();
}

Tensor draw_rows(const Tensor& ids, int64_t seed, int64_t dim) {
  const Ids rows(ids);
  require(dim >= 1 && dim <= INT32_MAX, "dim is ", dim, ", outside [1, ", INT32_MAX, "]");
  const Tensor drawn = empty({ids.numel(), dim}, ScalarType::Float);
  fbgemm_cpu::draw_rows(rows.values, seed, dim, data<float>(drawn));
  return drawn;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_cache_find", find_lines>(m);
  bind<"_cache_admit", admit>(m);
  bind<"_cache_copy", copy_spans>(m);
  bind<"_stacked_ids", stacked_ids>(m);
  bind<"_stacked_keys", stacked_keys>(m);
  bind<"_draw_rows", draw_rows>(m);
}

}  // namespace fbgemm_gpu
