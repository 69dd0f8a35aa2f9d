#include <torch/csrc/stable/ops.h>

#include "fbgemm_cpu/bucketize.h"
#include "sparse.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::BucketRule;
using TensorList = std::optional<std::vector<Tensor>>;
using Six =
    std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;
using Five = std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor>;

Six bucketize(const Tensor& strided_lengths, const Tensor& strided_indices,
              const OptionalTensor& strided_weights, int64_t buckets,
              std::span<const BucketRule> rules, bool positions, bool destinations, bool mapping) {
  const IntegerArray lengths(strided_lengths, "lengths"), indices(strided_indices, "indices");
  const ItemArray weights = weights_of(packed(strided_weights), indices.size, "indices");
  fbgemm_cpu::require_bucket_count(buckets);
  const auto like_indices = [&](bool wanted) -> OptionalTensor {
    if (!wanted) return std::nullopt;
    return empty({indices.size}, indices.tensor.scalar_type());
  };
  const Six out(empty({buckets * lengths.size}, lengths.tensor.scalar_type()), *like_indices(true),
                weights ? OptionalTensor(weights.empty_like(indices.size)) : std::nullopt,
                like_indices(positions), like_indices(destinations), like_indices(mapping));
  const auto pointers = [](const auto&... tensors) {
    const auto pointer = [](const OptionalTensor& tensor) {
      return tensor ? tensor->data_ptr() : nullptr;
    };
    return fbgemm_cpu::Bucketized{pointer(tensors)...};
  };
  fbgemm_cpu::bucketize(lengths, indices, weights, buckets, rules, std::apply(pointers, out));
  return out;
}

void require_one_per_feature(int64_t size, const char* name, size_t features) {
  require(size >= int64_t(features), name, " holds ", size, " entries, but block_sizes holds ",
          features);
}

void set_each(std::vector<BucketRule>& rules, int64_t BucketRule::* field,
              const OptionalTensor& tensor, const char* name) {
  if (!tensor) return;
  const IntegerArray values(*tensor, name);
  require_one_per_feature(values.size, name, rules.size());
  for (size_t i = 0; i < rules.size(); ++i) rules[i].*field = values[i];
}

Six block_bucketize_inference(const Tensor& lengths, const Tensor& indices, bool bucketize_pos,
                              bool sequence, const Tensor& block_sizes, int64_t my_size,
                              const OptionalTensor& weights, const OptionalTensor& batch_sizes,
                              int64_t /*max_B*/, const TensorList& boundaries, bool return_mapping,
                              bool keep_index, const OptionalTensor& total_num_blocks,
                              const OptionalTensor& keep_index_per_feature) {
  const int64_t features = block_sizes.numel(), bags = lengths.numel();
  require(batch_sizes || (features ? bags % features == 0 : bags == 0), "lengths holds ", bags,
          " entries, which is no multiple of the ", features, " of block_sizes");
  std::vector<BucketRule> rules(features,
                                {features ? bags / features : 0, 0, my_size, {}, keep_index});
  set_each(rules, &BucketRule::block_size, block_sizes, "block_sizes");
  set_each(rules, &BucketRule::bags, batch_sizes, "batch_size_per_feature");
  set_each(rules, &BucketRule::blocks, total_num_blocks, "total_num_blocks");
  if (keep_index_per_feature) {
    require_dtype(*keep_index_per_feature, "keep_orig_idx_per_feature", ScalarType::Bool);
    const Tensor flags = fbgemm_gpu::contiguous(*keep_index_per_feature);
    require_one_per_feature(flags.numel(), "keep_orig_idx_per_feature", features);
    const uint8_t* flag = data<uint8_t>(flags);
    for (BucketRule& rule : rules) rule.keep_index = *flag++;
  }
  std::vector<IntegerArray> alive;
  if (boundaries && !boundaries->empty()) {  // TorchRec passes an empty list for even shards
    require_one_per_feature(boundaries->size(), "block_bucketize_pos", features);
    alive.reserve(features);
    for (int64_t i = 0; i < features; ++i) {
      rules[i].boundaries = alive.emplace_back((*boundaries)[i], "block_bucketize_pos");
      require(rules[i].boundaries.size > 0, "block_bucketize_pos[", i, "] must not be empty");
    }
  }
  return bucketize(lengths, indices, weights, my_size, rules, bucketize_pos, sequence,
                   return_mapping);
}

Five block_bucketize(const Tensor& lengths, const Tensor& indices, bool bucketize_pos,
                     bool sequence, const Tensor& block_sizes, int64_t my_size,
                     const OptionalTensor& weights, const OptionalTensor& batch_sizes,
                     int64_t max_B, const TensorList& boundaries, bool keep_index,
                     const OptionalTensor& total_num_blocks,
                     const OptionalTensor& keep_index_per_feature) {
  const Six out = block_bucketize_inference(lengths, indices, bucketize_pos, sequence, block_sizes,
                                            my_size, weights, batch_sizes, max_B, boundaries, false,
                                            keep_index, total_num_blocks, keep_index_per_feature);
  return {get<0>(out), get<1>(out), get<2>(out), get<3>(out), get<4>(out)};
}

std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor> block_bucketize_2d_weights(
    const Tensor& lengths, const Tensor& indices, bool bucketize_pos, bool sequence,
    const Tensor& block_sizes, int64_t my_size, const Tensor& weights, int64_t weights_dim,
    const OptionalTensor& batch_sizes, int64_t max_B, const TensorList& boundaries, bool keep_index,
    const OptionalTensor& total_num_blocks, const OptionalTensor& keep_index_per_feature) {
  const int64_t shape[] = {indices.numel(), weights_dim};
  int64_t size = 0;
  require(weights_dim >= 0 && !__builtin_mul_overflow(shape[0], weights_dim, &size) &&
              size == weights.numel(),
          "weights holds ", weights.numel(), " elements, not a weights_dim of ", weights_dim,
          " for each of ", shape[0], " indices");
  const bool shaped =
      weights.dim() == 2 && weights.size(0) == shape[0] && weights.size(1) == weights_dim;
  const Five out =
      block_bucketize(lengths, indices, bucketize_pos, sequence, block_sizes, my_size,
                      shaped ? weights : torch::stable::reshape(weights, shape), batch_sizes, max_B,
                      boundaries, keep_index, total_num_blocks, keep_index_per_feature);
  return {get<0>(out), get<1>(out), *get<2>(out), get<3>(out), get<4>(out)};
}

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> bucketize_in_turn(
    const Tensor& lengths, const Tensor& indices, bool bucketize_pos, int64_t my_size,
    const OptionalTensor& weights) {
  const BucketRule rule{lengths.numel(), 0, my_size, {}, false};
  const Six out =
      bucketize(lengths, indices, weights, my_size, {&rule, 1}, bucketize_pos, false, false);
  return {get<0>(out), get<1>(out), get<2>(out), get<3>(out)};
}

Tensor populate_bucketized_permute(const Tensor& lengths, const Tensor& bucketized_lengths,
                                   const Tensor& bucket_mapping) {
  const IntegerArray mapping(bucket_mapping, "bucket_mapping");
  const Tensor destinations = mapping.empty_like();
  fbgemm_cpu::bucketized_destinations(IntegerArray(lengths, "lengths"),
                                      IntegerArray(bucketized_lengths, "bucketized_lengths"),
                                      mapping, destinations.data_ptr());
  return destinations;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"block_bucketize_sparse_features", block_bucketize>(m);
  bind<"block_bucketize_sparse_features_inference", block_bucketize_inference>(m);
  bind<"block_bucketize_sparse_features_2d_weights", block_bucketize_2d_weights>(m);
  bind<"bucketize_sparse_features", bucketize_in_turn>(m);
  bind<"populate_bucketized_permute", populate_bucketized_permute>(m);
}

}  // namespace fbgemm_gpu
