// Padding, selecting and slicing.
#include "fbgemm_cpu/jagged.h"

#include <bit>
#include <cstring>

#include "jagged.h"
#include "sparse.h"

namespace fbgemm_gpu {
namespace {

using OptionalSize = std::optional<int64_t>;

// Eight bytes of elements that hold `value`, converted as Tensor.to converts it.
template <class Number>
uint64_t padding_bytes(Number value, const Tensor& values) {
  uint64_t bytes = std::bit_cast<uint64_t>(value);
  const ScalarType given = std::is_integral_v<Number> ? ScalarType::Long : ScalarType::Double;
  if (bytes == 0 || values.scalar_type() == given) return bytes;
  const size_t size = values.element_size();
  require(size <= sizeof bytes, "padding_value must be 0 for elements of ", size, " bytes");
  const Tensor scalar = empty({1}, given);
  *data<Number>(scalar) = value;
  const Tensor converted = contiguous_as(scalar, values.scalar_type());
  bytes = 0;
  std::memcpy(&bytes, raw_data(converted), size);
  for (size_t filled = size; filled < sizeof bytes; filled *= 2) bytes |= bytes << 8 * filled;
  return bytes;
}

Tensor pad(const Tensor& strided, const std::vector<Tensor>& offsets,
           const std::vector<int64_t>& max_lengths, uint64_t padding) {
  const SlicesOf values(strided, "values");
  const Levels levels(offsets, "offsets");
  require_size(max_lengths.size(), "len(max_lengths)", offsets.size(), "len(offsets)");
  for (const int64_t limit : max_lengths) require_not_negative(limit, "a maximum length");
  std::vector<int64_t> sizes = sizes_of(strided);
  sizes[0] = segment_count(levels.offsets[0]);
  sizes.insert(sizes.begin() + 1, max_lengths.begin(), max_lengths.end());
  const Tensor padded = empty(sizes, strided.scalar_type());
  fbgemm_cpu::jagged_to_padded(values, {levels.offsets, max_lengths, "offsets"}, padding,
                               raw_data(padded));
  return padded;
}

Tensor to_padded(const Tensor& values, std::vector<Tensor> offsets,
                 std::vector<int64_t> max_lengths, double padding) {
  return pad(values, offsets, max_lengths, padding_bytes(padding, values));
}

Tensor to_padded_1d(const Tensor& values, const Tensor& offsets, int64_t limit, int64_t padding) {
  require_dims(values, "values", 1);
  return pad(values, {offsets}, {limit}, padding_bytes(padding, values));
}

Tensor to_padded_2d(const Tensor& values, const Tensor& offsets, int64_t limit) {
  return pad(values, {offsets}, {limit}, 0);
}

template <int Dims>
std::vector<Tensor> pad_keys(const Tensor& strided, const Tensor& strided_lengths,
                             std::vector<int64_t> bounds, std::vector<int64_t> limits,
                             int64_t padding_value) {
  require_dims(strided, "values", Dims);
  require_dims(strided_lengths, "lengths", 2);
  const int64_t keys = strided_lengths.size(0), batch = strided_lengths.size(1);
  require_size(bounds.size(), "len(offset_per_key)", keys + 1, "the number of keys + 1");
  require_size(limits.size(), "len(max_lengths_per_key)", keys, "the number of keys");
  const SlicesOf all(strided, "values");
  const Tensor& values = all.tensor;
  for (int64_t k = 0; k <= keys; ++k) {
    const int64_t least = k > 0 ? bounds[k - 1] : 0;
    require(bounds[k] >= least && bounds[k] <= all.size, "offset_per_key[", k, "] is ", bounds[k],
            ", outside [", least, ", ", all.size, "]");
  }
  const Argument lengths(strided_lengths, "lengths");
  const uint64_t padding = padding_bytes(padding_value, values);
  std::vector<int64_t> sizes = sizes_of(values);
  sizes.insert(sizes.begin(), batch);
  std::vector<Tensor> padded;
  for (int64_t k = 0; k < keys; ++k) {
    require_not_negative(sizes[1] = limits[k], "a maximum length");
    fbgemm_cpu::SpacedItems part = all;
    part.data = static_cast<const char*>(all.data) + bounds[k] * all.stride;
    part.size = bounds[k + 1] - bounds[k], part.extent -= bounds[k] * all.stride;
    const Integers own = {
        static_cast<const char*>(lengths.data) + k * batch * (lengths.is_64_bit ? 8 : 4), batch,
        lengths.is_64_bit};
    void* output = raw_data(padded.emplace_back(empty(sizes, values.scalar_type())));
    try {
      fbgemm_cpu::jagged_to_padded(part, own, limits[k], padding, output);
    } catch (const fbgemm_cpu::Error& error) {
      fail("in key ", k, ", ", error.what());
    }
  }
  return padded;
}

Tensor unpad(const Tensor& strided, const char* name, const std::vector<Tensor>& offsets,
             const char* offsets_name, OptionalSize rows) {
  const Padded padded(strided, name, offsets, offsets_name);
  OptionalTensor values;
  fbgemm_cpu::padded_to_jagged(padded, padded.shape, rows, [&](int64_t size) {
    return raw_data(values.emplace(empty(padded.jagged_sizes(size), strided.scalar_type())));
  });
  return *values;
}

Tensor to_padded_backward(const Tensor& grad, std::vector<Tensor> offsets, int64_t rows) {
  return unpad(grad, "grad_output", offsets, "offsets", rows);
}

Tensor to_jagged(const Tensor& dense, std::vector<Tensor> offsets, OptionalSize rows) {
  return unpad(dense, "dense", offsets, "x_offsets", rows);
}

// Rows to select from, and the output whose size the kernel finds.
struct Selection : SlicesOf {
  using SlicesOf::SlicesOf;

  fbgemm_cpu::Allocate<> allocator(OptionalSize hint = {}, const char* hint_name = "") {
    return [this, hint, hint_name](int64_t count) {
      require_size_hint(hint, hint_name, count);
      return raw_data(output.emplace(empty_like(count)));
    };
  }

  OptionalTensor output;
};

Tensor lengths_like(const Tensor& lengths, int64_t count) {
  return empty({count}, lengths.scalar_type());
}

Tensor gather_ranges(const Tensor& values, const Tensor& starts, const Tensor& lengths,
                     OptionalSize rows) {
  Selection selection(values, "values");
  fbgemm_cpu::gather_ranges(selection, Argument(starts, "starts"), Argument(lengths, "lengths"),
                            selection.allocator(rows, "rows"));
  return *selection.output;
}

std::vector<Tensor> select_segments(const Tensor& values, const Tensor& lengths,
                                    const Tensor& indices, OptionalSize rows) {
  Selection selection(values, "values");
  const Tensor selected_lengths = lengths_like(lengths, indices.numel());
  fbgemm_cpu::select_segments(selection, Argument(lengths, "lengths"), Argument(indices, "indices"),
                              raw_data(selected_lengths),
                              selection.allocator(rows, "num_dense_output_rows"));
  return {*selection.output, selected_lengths};
}

template <class Size>
Tensor select_by_ends(const Tensor& values, const Tensor& indices, const Tensor& input_ends,
                      const Tensor& output_ends, Size rows) {
  Selection selection(values, "values");
  fbgemm_cpu::select_segments_by_ends(
      selection, Argument(indices, "indices"), Argument(input_ends, "input_offsets"),
      Argument(output_ends, "output_offsets"), selection.allocator(rows, "num_dense_output_rows"));
  return *selection.output;
}

std::vector<Tensor> select_from_keys(const Tensor& strided, const Tensor& lengths,
                                     const Tensor& offsets, const Tensor& indices,
                                     int64_t batch_size, OptionalTensor strided_weights,
                                     OptionalSize rows) {
  const ItemArray values = ItemArray::rows(strided, "values");
  const ItemArray weights = weights_of(strided_weights, values.size, "values");
  const int64_t keys = fbgemm_cpu::key_count(lengths.numel(), batch_size);
  const Tensor selected_lengths = lengths_like(lengths, keys * indices.numel());
  std::vector<Tensor> outputs;
  fbgemm_cpu::select_from_keys(
      values, weights, Argument(lengths, "lengths"), Argument(offsets, "offsets"),
      Argument(indices, "indices"), batch_size, raw_data(selected_lengths), [&](int64_t size) {
        require_size_hint(rows, "selected_lengths_sum", size);
        outputs = {values.empty_like(size), selected_lengths};
        if (weights) outputs.push_back(weights.empty_like(size));
        return fbgemm_cpu::SelectedBags{raw_data(outputs[0]), raw_data(outputs.back())};
      });
  return outputs;
}

std::tuple<Tensor, Tensor> slice(const Tensor& values, const Tensor& lengths, const Tensor& starts,
                                 int64_t limit) {
  require_not_negative(limit, "slice_length");
  Selection selection(values, "x_values");
  const Tensor kept_lengths = lengths_like(lengths, lengths.numel());
  fbgemm_cpu::slice_segments(selection, {Argument(lengths, "x_lengths"), Argument(starts, "start")},
                             limit, raw_data(kept_lengths), selection.allocator());
  return {*selection.output, kept_lengths};
}

Tensor truncate(const Tensor& values, const Tensor& lengths, int64_t limit) {
  require_not_negative(limit, "max_truncated_length");
  Selection selection(values, "values");
  fbgemm_cpu::slice_segments(selection, {Argument(lengths, "lengths"), {}}, limit, nullptr,
                             selection.allocator());
  return *selection.output;
}

Tensor move_slices(const Tensor& strided, const Tensor& lengths, const Tensor& starts,
                   const Tensor& output_lengths, const Tensor& output_starts, int64_t rows,
                   int64_t limit, bool /* fill_zeros */) {
  require_not_negative(rows, "num_output_rows");
  require_not_negative(limit, "slice_length");
  const SlicesOf values(strided, "x_values");
  const Tensor output = values.empty_like(rows);
  fbgemm_cpu::move_slices(
      values, {Argument(lengths, "x_lengths"), Argument(starts, "src_start")},
      {Argument(output_lengths, "output_lengths"), Argument(output_starts, "tgt_start")}, limit,
      rows, raw_data(output));
  return output;
}

std::tuple<Tensor, Tensor> select_masked(const Tensor& values, const Tensor& lengths,
                                         const Tensor& strided_mask, std::optional<bool> check) {
  require_dims(values, "values", 1);
  require_dtype(strided_mask, "mask", ScalarType::Bool);
  Selection selection(contiguous(values), "values");
  const Tensor mask = contiguous(strided_mask), kept = lengths_like(lengths, lengths.numel());
  if (check.value_or(false)) {
    require_size(mask.numel(), "the size of mask", selection.size, "that of values");
  }
  fbgemm_cpu::select_masked(selection, Argument(lengths, "lengths"),
                            std::span(data<uint8_t>(mask), mask.numel()), raw_data(kept),
                            selection.allocator());
  return {*selection.output, kept};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"jagged_to_padded_dense", to_padded>(m);
  bind<"jagged_to_padded_dense_forward", to_padded>(m);
  bind<"jagged_to_padded_dense_backward", to_padded_backward>(m);
  bind<"jagged_1d_to_dense", to_padded_1d>(m);
  bind<"jagged_2d_to_dense", to_padded_2d>(m);
  bind<"dense_to_jagged_forward", to_jagged>(m);
  bind<"stacked_jagged_1d_to_dense", pad_keys<1>>(m);
  bind<"stacked_jagged_2d_to_dense", pad_keys<2>>(m);
  bind<"_gather_ranges", gather_ranges>(m);
  bind<"jagged_index_select", select_segments>(m);
  bind<"jagged_index_select_2d_forward", select_by_ends<int64_t>>(m);
  bind<"jagged_index_select_2d_forward_v2", select_by_ends<OptionalSize>>(m);
  bind<"keyed_jagged_index_select_dim1", select_from_keys>(m);
  bind<"jagged_slice", slice>(m);
  bind<"jagged_slice_forward", move_slices>(m);
  bind<"jagged_1d_to_truncated_values", truncate>(m);
  bind<"masked_select_jagged_1d", select_masked>(m);
}

}  // namespace fbgemm_gpu
