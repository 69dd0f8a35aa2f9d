#include "fbgemm_cpu/rowmap.h"

#include <torch/csrc/stable/ops.h>

#include <deque>

#include "search.h"
#include "tbe_arguments.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::RowMap;

// Tensor.set_: whoever holds `tensor` now sees the memory and the shape of `source`.
void set_memory(const Tensor& tensor, const Tensor& source) {
  StableIValue stack[] = {torch::stable::detail::from(tensor), torch::stable::detail::from(source)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::set_", "source_Tensor", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the result
}

// Another thread may be growing the tensor, so nothing of it is read before the map has its lock.
class TensorArray final : public RowMap::Array {
 public:
  TensorArray(const Tensor& tensor, ScalarType dtype) : tensor_(tensor), dtype_(dtype) {}

  std::span<uint8_t> bytes() const override {
    check();
    return bytes_;
  }

  int64_t item_bytes() const override {
    check();
    return item_bytes_;
  }

  void grow(int64_t items) override {
    const auto from = bytes();
    const Tensor larger = empty({items, tensor_.size(1)}, dtype_), old = empty({0}, dtype_);
    set_memory(old, tensor_);
    set_memory(tensor_, larger);
    bytes_ = {data<uint8_t>(larger), size_t(items * item_bytes_)};
    fbgemm_cpu::move_bytes(from, bytes_);
  }

 private:
  void check() const {
    if (item_bytes_) return;
    require_dims(tensor_, "an array of the map", 2);
    require_dtype(tensor_, "an array of the map", dtype_);
    if (!tensor_.is_contiguous()) set_memory(tensor_, fbgemm_gpu::contiguous(tensor_));
    item_bytes_ = tensor_.size(1) * tensor_.element_size();
    bytes_ = {data<uint8_t>(tensor_), size_t(tensor_.size(0) * item_bytes_)};
  }

  const Tensor& tensor_;
  const ScalarType dtype_;
  mutable std::span<uint8_t> bytes_;
  mutable int64_t item_bytes_ = 0;
};

// The counts, the index, the headers, the planes and, if it is shared, each slot's table.
class TensorMap {
 public:
  explicit TensorMap(const std::vector<Tensor>& tensors) {
    require(tensors.size() >= 3, "a map has 3 or more tensors, not ", tensors.size());
    const Tensor& counts = tensors[0];
    require_dtype(counts, "the map's counts", ScalarType::Long);
    require(counts.dim() == 1 && counts.numel() == 4, "a map has 4 counts, not ", counts.numel());
    if (!counts.is_contiguous()) set_memory(counts, fbgemm_gpu::contiguous(counts));
    const ScalarType last = tensors.back().scalar_type();
    if (tensors.size() > 3 && (last == ScalarType::Char || last == ScalarType::Short)) {
      tables_.emplace(tensors.back(), last);
    }
    for (size_t i = 1; i < tensors.size() - tables_.has_value(); ++i) {
      const auto dtype = i == 1 ? ScalarType::Int : i == 2 ? ScalarType::Long : ScalarType::Byte;
      pointers_.push_back(&arrays_.emplace_back(tensors[i], dtype));
    }
    map_.emplace(*data<RowMap::Counts>(counts), pointers_, tables_ ? &*tables_ : nullptr);
  }

  RowMap* operator->() { return &*map_; }

  // [N], or for a shared map [N, 2]. An empty [0] suits both.
  Tensor keys(const Tensor& ids, const char* name) const {
    const bool is_paired = tables_ && !(ids.dim() == 1 && ids.numel() == 0);
    require_dims(ids, name, 1 + is_paired);
    require(!is_paired || ids.size(1) == 2, name, " must be [N, 2], not ", shape_text(ids));
    return fbgemm_gpu::contiguous(ids);
  }

 private:
  std::deque<TensorArray> arrays_;
  std::vector<RowMap::Array*> pointers_;
  std::optional<TensorArray> tables_;
  std::optional<RowMap> map_;
};

std::span<const int64_t> int64s(const Tensor& dense, const char* name) {
  require_dtype(dense, name, ScalarType::Long);
  return {data<const int64_t>(dense), size_t(dense.numel())};
}

std::tuple<Tensor, Tensor> find_ids(const std::vector<Tensor>& map, const Tensor& ids, int64_t time,
                                    int64_t counts) {
  TensorMap own(map);
  const Tensor dense = own.keys(ids, "ids"), slots = empty({ids.size(0)}, ScalarType::Int);
  int32_t* found = data<int32_t>(slots);
  const int64_t count = own->find(integers(dense, "ids"), found, time,
                                  RowMap::Counting(std::clamp<int64_t>(counts, -1, 3)));
  const Tensor absent = empty({count}, ScalarType::Long);
  RowMap::list_absent(found, {data<int64_t>(absent), size_t(count)});
  return {slots, absent};
}

std::tuple<Tensor, Tensor> read_ids(const std::vector<Tensor>& map, const Tensor& ids,
                                    int64_t record_bytes) {
  TensorMap own(map);
  const Tensor dense = own.keys(ids, "ids"), usage = empty({ids.size(0)}, ScalarType::Long);
  const Tensor records = empty({ids.size(0), record_bytes}, ScalarType::Byte);
  own->read(integers(dense, "ids"), data<int64_t>(usage), data<uint8_t>(records), record_bytes);
  return {usage, records};
}

void write_ids(const std::vector<Tensor>& map, const Tensor& ids, const Tensor& usage,
               const Tensor& records, const Tensor& removed, bool clears, int64_t spare_slots) {
  require_dims(records, "records", 2);
  require_dtype(records, "records", ScalarType::Byte);
  require_dims(usage, "usage", 1);
  TensorMap own(map);
  const Tensor dense[] = {own.keys(removed, "removed"), own.keys(ids, "ids"),
                          fbgemm_gpu::contiguous(usage), fbgemm_gpu::contiguous(records)};
  require(records.size(0) == ids.size(0), "there are ", records.size(0), " records for ",
          ids.size(0), " ids");
  own->write({clears, int64s(dense[0], "removed"), int64s(dense[1], "ids"),
              int64s(dense[2], "usage"), data<uint8_t>(dense[3]), records.size(1), spare_slots});
}

Tensor look_up_ids(const std::vector<Tensor>& map, const Tensor& layout, const Tensor& ids,
                   const Tensor& offsets, const OptionalTensor& per_sample_weights,
                   int64_t pooling_mode, int64_t width, int64_t output_dtype) {
  const BatchArguments arguments(layout, ids, offsets, per_sample_weights, {}, pooling_mode, 0);
  const auto shape = arguments.output_shape();
  require(width == shape[1], "width is ", width, ", but the tables give ", shape[1]);
  const Tensor output = empty(shape, output_dtype_of(output_dtype));
  TensorMap(map)->lookup(arguments.batch,
                         {raw_data(output), output.numel(), float_type(output, "output")});
  return output;
}

std::tuple<Tensor, Tensor> search_ids(const Tensor& queries, const std::vector<Tensor>& map,
                                      const Tensor& layout, int64_t k,
                                      const OptionalTensor& exclude,
                                      const OptionalTensor& offsets) {
  require_dims(queries, "queries", 2);
  const Tensor dense = fbgemm_gpu::contiguous(layout);
  const auto features = features_of(dense);
  require(features.size() == 1, "layout must describe 1 table, not ", features.size());
  require_size(features[0].dim, "the width of the rows", queries.size(1), "that of the queries");
  fbgemm_cpu::require_not_negative(k, "k");
  return searched(queries, k, exclude, offsets, [&](const auto&... arguments) {
    TensorMap(map)->top_k(features[0], arguments...);
  });
}

Tensor count_sightings(const Tensor& sketch, const Tensor& ids) {
  require_dtype(sketch, "sketch", ScalarType::Byte);
  require(sketch.dim() == 2 && sketch.size(1) == 64, "sketch must have rows of 64");
  require_dims(ids, "ids", 1);
  const Tensor dense = fbgemm_gpu::contiguous(ids), counts = empty({ids.numel()}, ScalarType::Byte);
  InPlace target(sketch);
  fbgemm_cpu::count_sightings({data<uint8_t>(target.dense), size_t(sketch.numel())},
                              int64s(dense, "ids"), data<uint8_t>(counts));
  target.commit();
  return counts;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_rowmap_find", find_ids>(m);
  bind<"_rowmap_read", read_ids>(m);
  bind<"_rowmap_write", write_ids>(m);
  bind<"_rowmap_lookup", look_up_ids>(m);
  bind<"_rowmap_top_k", search_ids>(m);
  bind<"_count_sightings", count_sightings>(m);
}

}  // namespace fbgemm_gpu
