// Sums, softmax and matrix products.
#include "fbgemm_cpu/jagged_math.h"

#include <torch/csrc/stable/ops.h>

#include "operands.h"
#include "sparse.h"

namespace fbgemm_gpu {
namespace {

NumberType number_type(const Tensor& tensor, const char* name) {
  if (tensor.scalar_type() == ScalarType::Int) return NumberType::int32;
  return tensor.scalar_type() == ScalarType::Long ? NumberType::int64 : real_type(tensor, name);
}

Tensor add_ranges(const Tensor& strided, const Tensor& starts, const Tensor& lengths,
                  int64_t rows) {
  require_rows(strided, "values");
  require_not_negative(rows, "rows");
  const Operand values(strided, number_type(strided, "values"));
  std::vector<int64_t> sizes = sizes_of(strided);
  sizes[0] = rows;
  const Operand output = values.output(sizes);
  fbgemm_cpu::add_ranges(values, Argument(starts, "starts"), Argument(lengths, "lengths"), output);
  return output.tensor;
}

Tensor combine(const Tensor& x_values, const Tensor& y, std::vector<Tensor> offsets,
               bool multiplies) {
  require_rows(x_values, "x_values");
  require_dtype(y, "y", x_values.scalar_type());
  const Padded padded(y, "y", offsets, "x_offsets");
  require_shape(x_values, "x_values", padded.jagged_sizes(x_values.size(0)));
  const Operand x(x_values, number_type(x_values, "x_values"));
  const Operand output = x.output_like();
  fbgemm_cpu::combine_with_padded(x, padded, padded.shape, multiplies, output);
  return output.tensor;
}

Tensor softmax(const Tensor& strided, const Tensor& offsets, int64_t limit) {
  require_not_negative(limit, "max_L");
  const Operand values = Operand::first(strided, "values"), output = values.output_like();
  fbgemm_cpu::jagged_softmax(values, Argument(offsets, "x_offsets"), limit, output);
  return output.tensor;
}

Tensor softmax_backward(const Tensor& grad_output, const Tensor& strided, const Tensor& offsets,
                        int64_t limit) {
  require_not_negative(limit, "max_L");
  require_shape(grad_output, "grad_output", sizes_of(strided));
  const Operand output = Operand::first(fbgemm_gpu::contiguous(strided), "output"),
                grad = output.output_like();
  fbgemm_cpu::jagged_softmax_backward(output.with(grad_output, "grad_output"), output,
                                      Argument(offsets, "x_offsets"), limit, grad);
  return grad.tensor;
}

Tensor square_softmax(const Tensor& strided, const Tensor& offsets, const Tensor& starts,
                      int64_t /* max_seq_len */, bool transpose) {
  require_dims(strided, "x", 1);
  const Operand x = Operand::first(strided, "x"), output = x.output_like();
  fbgemm_cpu::square_softmax(x, {Argument(offsets, "offsets"), Argument(starts, "offsets_total")},
                             transpose, output);
  return output.tensor;
}

Tensor square_softmax_backward(const Tensor& grad_output, const Tensor& strided,
                               const Tensor& offsets, const Tensor& starts, bool transpose) {
  require_dims(strided, "output", 1);
  require_shape(grad_output, "grad_output", sizes_of(strided));
  const Operand output = Operand::first(fbgemm_gpu::contiguous(strided), "output"),
                grad = output.output_like();
  fbgemm_cpu::square_softmax_backward(
      output.with(grad_output, "grad_output"), output,
      {Argument(offsets, "offsets"), Argument(starts, "offsets_total")}, transpose, grad);
  return grad.tensor;
}

Tensor grouped_product(const Tensor& bias, const Tensor& a, const Tensor& b) {
  require_dims(a, "A", 3);
  require_dims(b, "B", 3);
  require_shape(b, "B", {a.size(1), a.size(2), b.size(2)});
  require_shape(bias, "bias", {b.size(0), b.size(2)});
  const Operand terms = Operand::first(bias, "bias");
  const Operand output = terms.output({a.size(0), b.size(0), b.size(2)});
  require_dtype(a, "A", bias.scalar_type());
  require_dtype(b, "B", bias.scalar_type());
  const Matrices x(a, "A", 1, true), y(b, "B", 0, true);
  fbgemm_cpu::grouped_linear(x, x.step, y, y.step, terms, output);
  return output.tensor;
}

Tensor dense_product(const Tensor& x_values, const Tensor& x_offsets, const Tensor& y,
                     int64_t limit) {
  require_dims(x_values, "x_values", 2);
  require_dims(y, "y", 3);
  require_not_negative(limit, "max_L");
  const Argument offsets(x_offsets, "x_offsets");
  require_size(y.size(0), "y.size(0)", segment_count(offsets), "the number of segments");
  require_size(y.size(1), "y.size(1)", x_values.size(1), "x_values.size(1)");
  const Operand x = Operand::first(x_values, "x_values"), output = x.output({x.rows, y.size(2)});
  require_dtype(y, "y", x_values.scalar_type());
  const Matrices stored(y, "y", 0, true);
  fbgemm_cpu::jagged_dense_product(x, offsets, limit, stored, output, stored.step);
  return output.tensor;
}

Tensor jagged_product(const Tensor& x_values, const Tensor& y_values, const Tensor& x_offsets,
                      int64_t limit) {
  require_dims(x_values, "x_values", 2);
  require_dims(y_values, "y_values", 2);
  require_not_negative(limit, "max_L");
  const Operand x = Operand::first(x_values, "x_values"), y = x.with(y_values, "y_values");
  require_size(y.rows, "y_values.size(0)", x.rows, "x_values.size(0)");
  const Argument offsets(x_offsets, "x_offsets");
  const Operand output = x.output({segment_count(offsets), x.columns, y.columns}, 1);
  fbgemm_cpu::jagged_jagged_product(x, y, offsets, limit, output);
  return output.tensor;
}

Tensor outer_product(const Tensor& x_values, const Tensor& y_values, const Tensor& x_offsets,
                     const Tensor& y_offsets, int64_t limit, std::optional<int64_t> size) {
  require_dims(x_values, "x", 2);
  require_dims(y_values, "y", 2);
  require_not_negative(limit, "limit");
  const Operand x = Operand::first(x_values, "x"), y = x.with(y_values, "y");
  require_size(y.columns, "y.size(1)", x.columns, "x.size(1)");
  OptionalTensor output;
  fbgemm_cpu::jagged_outer_product(
      x, Argument(x_offsets, "x_offsets"), y, Argument(y_offsets, "y_offsets"), limit,
      [&](int64_t actual) {
        require_size_hint(size, "size", actual);
        return raw_data(output.emplace(empty({actual}, x_values.scalar_type())));
      });
  return *output;
}

Tensor apply_matrices(const Tensor& matrices, const Tensor& y_values, const Tensor& output_offsets,
                      const Tensor& y_offsets, int64_t limit, int64_t rows, bool transposed) {
  require_dims(matrices, "x", 1);
  require_dims(y_values, "y", 2);
  require_not_negative(limit, "limit");
  const Operand x = Operand::first(matrices, "x"), y = x.with(y_values, "y");
  const Operand output = x.output({rows, y.columns});
  fbgemm_cpu::apply_packed_matrices(x, transposed, y, Argument(y_offsets, "y_offsets"), limit,
                                    output, Argument(output_offsets, "output_offsets"));
  return output.tensor;
}

int64_t head_width(const Tensor& v, const Tensor& a_values, Integers offsets) {
  require_dims(v, "v", 2);
  require_dims(a_values, "a_values", 2);
  const int64_t segments = segment_count(offsets), vectors = v.size(0), columns = a_values.size(1);
  const int64_t heads = std::max<int64_t>(vectors / std::max<int64_t>(segments, 1), 1);
  require(vectors == segments * heads && columns % heads == 0, "v has ", vectors,
          " rows and a_values ", columns, " columns, but with ", segments, " segments they need ",
          segments, "·H and H·D, for one number of heads H");
  return columns / heads;
}

Tensor weighted_sums(const Tensor& v, const Tensor& a_values, const Tensor& a_offsets) {
  const Argument offsets(a_offsets, "a_offsets");
  const int64_t width = head_width(v, a_values, offsets);
  const Operand weights = Operand::first(v, "v"), output = weights.output({weights.rows, width});
  fbgemm_cpu::weighted_sums(weights, weights.with(a_values, "a_values"), offsets, output);
  return output.tensor;
}

std::tuple<Tensor, Tensor> weighted_sums_backward(const Tensor& grad_output, const Tensor& v,
                                                  const Tensor& a_values, const Tensor& a_offsets) {
  const Argument offsets(a_offsets, "a_offsets");
  const int64_t width = head_width(v, a_values, offsets);
  require_shape(grad_output, "grad_output", {v.size(0), width});
  const Operand weights = Operand::first(v, "v");
  const Operand values = weights.with(a_values, "a_values");
  const Operand grad_weights = weights.output_like(), grad_values = values.output_like();
  fbgemm_cpu::weighted_sums_backward(weights.with(grad_output, "grad_output"), weights, values,
                                     offsets, grad_weights, grad_values);
  return {grad_weights.tensor, grad_values.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_add_ranges", add_ranges>(m);
  bind<"_combine_with_padded", combine>(m);
  bind<"jagged_softmax_forward", softmax>(m);
  bind<"jagged_softmax_backward", softmax_backward>(m);
  bind<"sll_jagged2_softmax", square_softmax>(m);
  bind<"_square_softmax_backward", square_softmax_backward>(m);
  bind<"jagged_dense_bmm_forward", dense_product>(m);
  bind<"_grouped_linear", grouped_product>(m);
  bind<"jagged_jagged_bmm", jagged_product>(m);
  bind<"jagged_jagged_bmm_forward", jagged_product>(m);
  bind<"_jagged_outer_product", outer_product>(m);
  bind<"_apply_packed_matrices", apply_matrices>(m);
  bind<"batched_dense_vec_jagged_2d_mul", weighted_sums>(m);
  bind<"batched_dense_vec_jagged_2d_mul_forward", weighted_sums>(m);
  bind<"batched_dense_vec_jagged_2d_mul_backward", weighted_sums_backward>(m);
}

}  // namespace fbgemm_gpu
