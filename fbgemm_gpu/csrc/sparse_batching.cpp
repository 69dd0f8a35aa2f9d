#include <array>

#include "fbgemm_cpu/batching.h"
#include "jagged.h"
#include "sparse.h"

namespace fbgemm_gpu {
namespace {

using Tensors = std::vector<Tensor>;

// The candidates in a feature's row of the output.
int64_t columns_of(int64_t candidates, int64_t max_batch_size) {
  require(max_batch_size <= 0 || max_batch_size >= candidates, "max_batch_size is ", max_batch_size,
          ", but num_ads_in_batch is ", candidates);
  return max_batch_size > 0 ? max_batch_size : candidates;
}

Tensor reorder_lengths(const Tensor& lengths, const Tensor& batch_offsets, int64_t candidates,
                       bool broadcast, int64_t max_batch_size) {
  const IntegerArray requests(batch_offsets, "batch_offsets");
  if (requests.size > 0) {
    require_size_hint(candidates, "num_ads_in_batch", requests[requests.size - 1]);
  }
  const ItemArray input = ItemArray::flat(fbgemm_gpu::contiguous(lengths));
  OptionalTensor result;
  fbgemm_cpu::reorder_items(
      {requests, columns_of(candidates, max_batch_size), broadcast}, input,
      [&](int64_t size) { return result.emplace(input.empty_like(size)).data_ptr(); });
  return *result;
}

// `hint`, unless negative, is the output's size. Without broadcasting, that is the input's too.
template <class Arrays>
Tensor reorder(const Tensor& offsets, const Arrays& inputs, const Tensor& reordered,
               const Tensor& batch_offsets, int64_t columns, bool broadcast, int64_t hint,
               const char* hint_name, const fbgemm_cpu::StridedArray* strided = nullptr) {
  const std::vector<fbgemm_cpu::Items> items(inputs.begin(), inputs.end());
  OptionalTensor result;
  const auto allocate = [&](int64_t size) {
    if (hint >= 0) require_size_hint(hint, hint_name, size);
    int64_t given = 0;
    for (const auto& input : items) given += input.size;
    require(broadcast || given == size, "offsets covers ", size, " values, but there are ", given);
    return result.emplace(inputs[0].empty_like(size)).data_ptr();
  };
  const IntegerArray requests(batch_offsets, "batch_offsets");
  fbgemm_cpu::reorder_segments({requests, columns, broadcast}, IntegerArray(offsets, "offsets"),
                               IntegerArray(reordered, "reordered_offsets"), items,
                               std::ref(allocate), strided);
  return *result;
}

Tensor reorder_indices(const Tensor& offsets, const Tensor& indices, const Tensor& reordered,
                       const Tensor& batch_offsets, int64_t candidates, bool broadcast,
                       int64_t hint) {
  const std::array inputs{ItemArray::flat(indices)};
  return reorder(offsets, inputs, reordered, batch_offsets, candidates, broadcast, hint,
                 "num_indices_after_broadcast", inputs[0].strided);
}

Tensor reorder_embeddings(const Tensor& offsets, const Tensor& embeddings, const Tensor& reordered,
                          const Tensor& batch_offsets, int64_t candidates) {
  const SlicesOf slices(embeddings, "cat_sequence_embeddings");
  const Rows gathered(embeddings, 1, INT64_MAX);
  return reorder(offsets, std::array{slices}, reordered, batch_offsets, candidates, false, -1, "",
                 gathered.strided.get());
}

Tensor pinned(const Tensor& tensor) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(tensor), from(std::nullopt)};
  require(torch_call_dispatcher("aten::pin_memory", "", stack, TORCH_ABI_VERSION) == TORCH_SUCCESS,
          "pinned_memory is True, but memory cannot be pinned without an accelerator");
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor cat_reorder_indices(const Tensor& offsets, const Tensors& indices, const Tensor& reordered,
                           const Tensor& batch_offsets, int64_t candidates, bool broadcast,
                           int64_t hint, bool pinned_memory, int64_t max_batch_size) {
  std::vector<ItemArray> inputs;
  inputs.reserve(indices.size());
  for (const Tensor& request : indices) {
    require_dtype(request, "cat_ad_indices", indices[0].scalar_type());
    inputs.push_back(ItemArray::flat(fbgemm_gpu::contiguous(request)));
  }
  const Tensor result =
      reorder(offsets, inputs, reordered, batch_offsets, columns_of(candidates, max_batch_size),
              broadcast, hint, "total_num_indices");
  return pinned_memory ? pinned(result) : result;
}

// Eight bytes of minus infinity.
uint64_t minus_infinity(ScalarType dtype) {
  if (dtype == ScalarType::Double) return 0xfff0'0000'0000'0000;
  if (dtype == ScalarType::Float) return 0xff80'0000'ff80'0000;
  if (dtype == ScalarType::Half) return 0xfc00'fc00'fc00'fc00;
  if (dtype == ScalarType::BFloat16) return 0xff80'ff80'ff80'ff80;
  fail("pad_minf needs a t_in that can hold infinity, not ", dtype_text(dtype));
}

std::tuple<Tensor, OptionalTensor> pack_v2(const Tensor& t_in, const Tensor& strided_lengths,
                                           int64_t max_length, bool pad_minf, bool with_mask) {
  const IntegerArray lengths(strided_lengths, "lengths");
  const SlicesOf values(t_in, "t_in");
  require_not_negative(max_length, "max_length");
  const uint64_t padding = pad_minf ? minus_infinity(t_in.scalar_type()) : 0;
  std::vector<int64_t> sizes = sizes_of(t_in);
  sizes[0] = max_length;
  sizes.insert(sizes.begin(), lengths.size);
  const Tensor packed = empty(sizes, t_in.scalar_type());
  OptionalTensor mask;
  if (with_mask) mask = empty({lengths.size, max_length}, ScalarType::Bool);
  fbgemm_cpu::pack_segments(lengths, values, max_length, padding, packed.data_ptr(),
                            mask ? data<bool>(*mask) : nullptr);
  return {packed, mask};
}

Tensor pack(const Tensor& t_in, const Tensor& lengths, int64_t max_length) {
  return get<0>(pack_v2(t_in, lengths, max_length, false, false));
}

Tensor unpack(const Tensor& strided, const Tensor& strided_lengths, int64_t total_length,
              int64_t max_length) {
  const IntegerArray lengths(strided_lengths, "lengths");
  if (strided.dim() < 2 || strided.size(0) != lengths.size || strided.size(1) != max_length) {
    fail("data must have shape [", lengths.size, ", ", max_length, ", ...], not ",
         shape_text(strided));
  }
  require_not_negative(total_length, "total_length");
  std::vector<int64_t> sizes = sizes_of(strided);
  sizes.erase(sizes.begin());
  sizes[0] = total_length;
  const SlicesOf packed(strided, "data", 2);
  const Tensor values = empty(sizes, strided.scalar_type());
  std::optional<int64_t> stride;
  if (packed.is_spaced()) stride = packed.tensor.stride(0) * strided.element_size();
  fbgemm_cpu::unpack_segments(lengths, packed, max_length, total_length, values.data_ptr(), stride);
  return values;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"reorder_batched_ad_lengths", reorder_lengths>(m);
  bind<"reorder_batched_ad_indices", reorder_indices>(m);
  bind<"reorder_batched_sequence_embeddings", reorder_embeddings>(m);
  bind<"cat_reorder_batched_ad_indices", cat_reorder_indices>(m);
  bind<"pack_segments", pack>(m);
  bind<"pack_segments_v2", pack_v2>(m);
  bind<"pack_segments_backward", unpack>(m);
}

}  // namespace fbgemm_gpu
