// Jagged operators that work out ranges, and leave the rows to the kernels on ranges.
#include <cmath>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

// Ranges of rows, for `_gather_ranges` and `_add_ranges`.
struct Ranges {
  Ints starts, lengths;

  void add(int64_t start, int64_t length) { starts.push_back(start), lengths.push_back(length); }
  Tensor gather(const Tensor& values) const {
    return call_for_tensor("_gather_ranges",
                           {values, tensor_of(starts), tensor_of(lengths), IValue()});
  }
  Values scatter(const Tensor& values, int64_t rows) const {
    return call("_add_ranges", {values, tensor_of(starts), tensor_of(lengths), rows});
  }
};

Values jagged_index_add(const Tensor& values, const Tensor& indices, const Tensor& input_offsets,
                        const Tensor& output_offsets, int64_t output_rows, int64_t input_rows) {
  require_rows(values, "values");
  require_not_negative(output_rows, "num_output_rows");
  require_dtype(output_offsets, "output_offsets", {at::kInt, at::kLong});
  const Ints packed = offsets_in(input_offsets, "input_offsets");
  const Ints chosen = indices_of(indices, "indices", output_offsets.numel());
  require_size(packed.size(), "the size of input_offsets", chosen.size(), "that of indices");
  // Only the ends of chosen segments are read, so a lookup in a large pool costs nothing more.
  const Tensor places = tensor_of(chosen);
  const Ints ends = integers(output_offsets.take(places), "output_offsets");
  const Ints starts = integers(output_offsets.take(places.sub(1)), "output_offsets");
  Ranges ranges;
  for (size_t i = 0; i < chosen.size(); ++i) {
    const int64_t start = chosen[i] ? starts[i] : 0, length = packed[i] - (i ? packed[i - 1] : 0);
    const int64_t available = uint64_t(ends[i]) - uint64_t(start);
    require(0 <= start && start <= ends[i] && ends[i] <= output_rows, "output_offsets give ",
            available, " rows from row ", start, ", but the output holds ", output_rows);
    require(length <= available, "input_offsets give segment ", i, " ", length,
            " rows, but output_offsets give it only ", available);
    ranges.add(start, length);
  }
  const int64_t rows = packed.empty() ? 0 : packed.back();
  require(input_rows == rows, "num_dense_input_rows is ", input_rows, ", but the true size is ",
          rows);
  require(rows <= values.size(0), "input_offsets ends at ", rows, ", but values holds ",
          values.size(0));
  return ranges.scatter(values.narrow(0, 0, rows), output_rows);
}

Values keyed_select_backward(const Tensor& gradient, const Tensor& indices,
                             const Tensor& gradient_offsets, const Tensor& output_offsets,
                             const Tensor& saved_tensor) {
  require_rows(gradient, "grad");
  const Ints saved = integers(saved_tensor, "saved_tensor");
  require(saved.size() == 4 && std::ranges::min(saved) >= 0, "saved_tensor must hold 4 sizes, not ",
          text_of(saved));
  const int64_t rows = saved[1], batch = saved[2], keys = saved[3];
  require_size(gradient.size(0), "grad.size(0)", saved[0], "saved_tensor[0]");
  const Ints bounds = offsets_in(output_offsets, "output_offsets", rows, "the output");
  const int64_t bags = std::min(double(keys) * batch, 0x1p62);
  require_size(bounds.size(), "the size of output_offsets", bags + 1, "the bags + 1");
  const Ints chosen = indices_of(indices, "indices", batch);
  Ranges ranges;
  for (int64_t first = 0; first < bags; first += batch) {
    for (const int64_t i : chosen)
      ranges.add(bounds[first + i], bounds[first + i + 1] - bounds[first + i]);
  }
  Ints ends = integers(gradient_offsets, "grad_offsets");
  ends.insert(ends.begin(), 0);
  require(ends == offsets_of(ranges.lengths),
          "grad_offsets must be the ends of the bags that indices select from output_offsets");
  return ranges.scatter(gradient, rows);
}

Values dense_jagged_cat(const Tensor& a, const Tensor& b, const Tensor& offset_tensor) {
  require_rows(b, "b");
  const int64_t count = std::max<int64_t>(offset_tensor.numel() - 1, 0);
  Ints shape = b.sizes().vec();
  shape[0] = count;
  require(a.sizes() == at::IntArrayRef(shape), "a must have shape ", text_of(shape), ", not ",
          text_of(a.sizes()));
  require_dtype(a, "a", {b.scalar_type()});
  Ints offsets = offsets_in(offset_tensor, "a_offsets", b.size(0), "b");
  Ranges ranges;
  int64_t done = 0;  // rows outside all segments stay
  for (int64_t i = 0; i < count; done = offsets[i++]) {
    ranges.add(count + done, offsets[i] - done);
    ranges.add(i, 1);
  }
  ranges.add(count + done, b.size(0) - done);
  for (size_t i = 0; i < offsets.size(); ++i) offsets[i] += i;
  return {ranges.gather(at::cat({a, b})), tensor_of(offsets)};
}

// Requires an argument to repeat what the arguments `source` imply.
void require_entries(const Tensor& tensor, const std::string& name, const Ints& expected,
                     const std::string& source) {
  const Ints given = integers(tensor, name);
  require(given.size() == expected.size(), "the size of ", name, " is ", given.size(),
          ", but must equal the size that ", source, " give, ", expected.size());
  for (size_t i = 0; i < given.size(); ++i) {
    require(given[i] == expected[i], name, "[", i, "] is ", given[i], ", but ", source, " make it ",
            expected[i]);
  }
}

// Where matrices of these sizes start, followed by their total size.
Ints packed_starts(const Ints& rows, const Ints& columns) {
  require_size(columns.size(), "one number of segments", rows.size(), "the other");
  Ints starts = {0};
  for (size_t i = 0; i < rows.size(); ++i) {
    require(starts.back() + double(rows[i]) * columns[i] < 0x1p62,
            "the matrices would hold more than 2^62 elements");
    starts.push_back(starts.back() + rows[i] * columns[i]);
  }
  return starts;
}

void require_packed(const Tensor& x, const Ints& starts) {
  require_dims(x, "x", 1);
  require_size(x.size(0), "the size of x", starts.back(), "the sum of the matrices' sizes");
}

// The products' arguments are x and y, and then the lengths and offsets of x, y and z.
Ints checked_lengths(const Values& a, int operand) {
  const std::string name(1, "xy"[operand]);
  const Tensor& values = a[operand].toTensor();
  require_dims(values, name, 2);
  const Ints lengths = lengths_of(
      offsets_in(a[3 + 2 * operand].toTensor(), name + "_offsets", values.size(0), name));
  require_entries(a[2 + 2 * operand].toTensor(), name + "_lengths", lengths, name + "_offsets");
  return lengths;
}

void check_packed(const Values& a, int operand, const Ints& starts) {
  const std::string name(1, "xyz"[operand]), source = "the matrices' shapes";
  require_entries(a[2 + 2 * operand].toTensor(), name + "_lengths", lengths_of(starts), source);
  require_entries(a[3 + 2 * operand].toTensor(), name + "_offsets", starts, source);
}

Values jagged_jagged_bmm(const Values& a) {
  const Ints rows = checked_lengths(a, 0), columns = checked_lengths(a, 1);
  require_size(a[1].toTensor().size(1), "y.size(1)", a[0].toTensor().size(1), "x.size(1)");
  check_packed(a, 2, packed_starts(rows, columns));
  return call("_jagged_outer_product", {a[0], a[1], a[3], a[5], INT64_MAX, IValue()});
}

Values array_jagged_bmm(const Values& a) {
  const Ints sides = checked_lengths(a, 1), starts = packed_starts(sides, sides);
  require_entries(a[6].toTensor(), "z_lengths", sides, "y_offsets");
  require_entries(a[7].toTensor(), "z_offsets", integers(a[5].toTensor(), "y_offsets"),
                  "y_offsets");
  check_packed(a, 0, starts);
  require_packed(a[0].toTensor(), starts);
  require_not_negative(a[8].toInt(), "max_seq_len");
  return call("_apply_packed_matrices",
              {a[0], a[1], a[5], a[5], a[8], a[1].toTensor().size(0), false});
}

Values squares_to_padded(const Tensor& values, const Tensor& offset_tensor, int64_t longest,
                         double padding) {
  require_dims(values, "values", 1);
  require_not_negative(longest, "max_length");
  const Ints offsets = offsets_in(offset_tensor, "offsets", values.size(0));
  Ints sides, row_offsets = {offsets.empty() ? 0 : offsets[0]};
  for (const int64_t size : lengths_of(offsets)) {
    const int64_t side = std::llround(std::sqrt(size));
    require(side * side == size, "offsets give segment ", sides.size(), " ", size,
            " elements, which is no square");
    sides.push_back(side);
    for (int64_t i = 0; i < side; ++i) row_offsets.push_back(row_offsets.back() + side);
  }
  const Tensors levels = {tensor_of(offsets_of(sides)), tensor_of(row_offsets)};
  return call("jagged_to_padded_dense", {values, levels, Ints{longest, longest}, padding});
}

Values multiply_squares(const Tensor& x, const Tensor& y, const Tensor& lengths,
                        const Tensor& offsets) {
  require_dims(y, "y", 2);
  if (!c10::canCast(y.scalar_type(), x.scalar_type())) require_dtype(y, "y", {x.scalar_type()});
  const Ints sides = integers(lengths, "x_seq_lengths");
  for (size_t i = 0; i < sides.size(); ++i) {
    require(sides[i] >= 0, "x_seq_lengths[", i, "] is ", sides[i], ", but must not be negative");
  }
  const Ints starts = packed_starts(sides, sides);
  require_entries(offsets, "x_offsets", starts, "x_seq_lengths");
  require_packed(x, starts);
  const int64_t longest = sides.empty() ? 0 : std::ranges::max(sides);
  require(longest <= std::min(y.size(0), y.size(1)), "a length is ", longest, ", but y has shape ",
          text_of(y.sizes()));
  Ranges corners;
  for (const int64_t side : sides) {
    for (int64_t i = 0; i < side; ++i) corners.add(i * y.size(1), side);
  }
  return {x.mul(corners.gather(y.flatten()).to(x.scalar_type()))};
}

Values differences(const Tensor& a, const Tensor& offset_tensor, const Tensor& square_offsets) {
  require_dims(a, "a", 1);
  const Ints offsets = offsets_in(offset_tensor, "offsets_a", a.size(0), "a");
  Ints sides = lengths_of(offsets), minuends;
  for (int64_t& side : sides) side = std::max<int64_t>(side - 1, 0);
  const Ints starts = packed_starts(sides, sides);
  require_entries(square_offsets, "offsets_b", starts, "offsets_a");
  Ranges subtrahends;
  for (size_t segment = 0; segment < sides.size(); ++segment) {
    for (int64_t i = 0; i < sides[segment]; ++i) {
      minuends.push_back(offsets[segment] + i);
      subtrahends.add(offsets[segment] + 1, sides[segment]);
    }
  }
  const Tensor repeats = tensor_of(subtrahends.lengths);
  return {a.index_select(0, tensor_of(minuends))
              .repeat_interleave(repeats)
              .sub_(subtrahends.gather(a))};
}

const Kernels jagged(Scope::everywhere,
                     {{"jagged_index_add_2d_forward_v2", jagged_index_add},
                      {"keyed_jagged_index_select_dim1_backward", keyed_select_backward},
                      {"sll_dense_jagged_cat_jagged_out", dense_jagged_cat},
                      {"sll_jagged_jagged_bmm_jagged_out", jagged_jagged_bmm},
                      {"sll_array_jagged_bmm_jagged_out", array_jagged_bmm},
                      {"sll_jagged2_to_padded_dense", squares_to_padded},
                      {"sll_jagged_dense_elementwise_mul_jagged_out", multiply_squares},
                      {"sll_jagged_self_substraction_jagged_out", differences}});

}  // namespace
}  // namespace fbgemm_gpu::aten
