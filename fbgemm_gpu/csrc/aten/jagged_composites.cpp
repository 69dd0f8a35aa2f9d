// The jagged composites of ops/, for programs that have no Python to expand them.
#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

// Calls `inner` on the arguments at `positions`.
Kernel renamed(const char* inner, Ints positions) {
  return [=](const Values& a) {
    Values arguments;
    for (const int64_t position : positions) arguments.push_back(a[position]);
    return call(inner, arguments);
  };
}

// Returns the result of `kernel`, and then the offsets, which are the second argument.
Kernel with_offsets(Kernel kernel) {
  return [=](const Values& a) { return Values{kernel(a)[0], a[1]}; };
}

void check_rows_broadcast(const Tensor& x, const Tensors& offsets, const Tensor& y) {
  require(x.dim() > 0 && y.dim() == x.dim() + std::ssize(offsets), "y has shape ",
          text_of(y.sizes()), ", but needs a batch dimension, ", offsets.size(),
          " padded ones, and then rows that broadcast with those of x_values, of shape ",
          text_of(x.sizes()));
}

Tensor combined(const Tensor& x, const Tensors& offsets, const Tensor& y, bool multiplies) {
  check_rows_broadcast(x, offsets, y);
  if (x.is_floating_point() && x.dtype() == y.dtype() &&
      x.sizes().slice(1) == y.sizes().slice(offsets.size() + 1)) {
    return call_for_tensor("_combine_with_padded", {x, y, offsets, multiplies});
  }
  const Tensor other = call_for_tensor("dense_to_jagged_forward", {y, offsets, x.size(0)});
  return multiplies ? x.mul(other) : x.add(other);
}

Tensor padded_like(const Tensor& x, const Tensors& offsets, const Tensor& y) {
  check_rows_broadcast(x, offsets, y);
  const Ints sizes = y.sizes().slice(1, offsets.size()).vec();
  const Tensor padded = call_for_tensor("jagged_to_padded_dense", {x, offsets, sizes});
  require_size(y.size(0), "y.size(0)", padded.size(0), "the number of segments");
  return padded;
}

Values add_to_dense(const Tensor& x, const Tensors& offsets, const Tensor& y) {
  return {padded_like(x, offsets, y).add(y)};
}

Values add_one(const Tensor& x, const Tensors& offsets, const Tensor& y) {
  return {combined(x, offsets, y, false)};
}

Values add_by_one_level(const Tensor& x, const Tensor& offsets, const Tensor& y) {
  return add_one(x, {offsets}, y);
}

Values add_two(const Tensor& x, const Tensors& offsets, const Tensor& y, const Tensor& z) {
  return add_one(combined(x, offsets, y, false), offsets, z);
}

Values multiply(const Tensor& x, const Tensors& offsets, const Tensor& y) {
  return {combined(x, offsets, y, true)};
}

Values multiply_backward(const Tensor& gradient, const Tensors& offsets, const Tensor& y,
                         const Tensor& x) {
  require(gradient.sizes() == x.sizes(), "grad_output must have shape ", text_of(x.sizes()),
          ", not ", text_of(gradient.sizes()));
  return {combined(gradient, offsets, y, true), padded_like(gradient.mul(x), offsets, y)};
}

Values keyed_select_forward(const Values& a) {
  Tensors selected = call("keyed_jagged_index_select_dim1", a)[0].toTensorVector();
  const Tensor& lengths = a[1].toTensor();
  const int64_t batch = a[4].toInt(), keys = batch ? lengths.numel() / batch : 0;
  selected.push_back(selected[1].cumsum(0, lengths.scalar_type()));
  selected.push_back(tensor_of({selected[0].size(0), a[0].toTensor().size(0), batch, keys}));
  return {selected};
}

Values stacked_forward(const Values& a) {
  const IValue padded = call("stacked_jagged_2d_to_dense", a)[0];
  const Tensor& lengths = a[1].toTensor();
  const Tensor zeros = lengths.new_zeros({lengths.size(0), 1});
  return {padded, at::cat({zeros, lengths.cumsum(1, lengths.scalar_type())}, 1).unbind()};
}

Values stacked_backward(int64_t batch, int64_t dim, int64_t rows, const Tensors& gradients,
                        const Tensors& offsets, const Ints& bounds) {
  require(!gradients.empty(), "grad_padded_values_per_key must hold at least 1 tensor");
  require_size(offsets.size(), "len(offsets_tensor_per_key)", gradients.size(), "the keys");
  require_size(bounds.size(), "len(offset_per_key)", gradients.size() + 1, "the keys + 1");
  check_offsets(bounds, "offset_per_key", rows);
  const Tensor result = gradients[0].new_zeros({rows, dim});
  for (size_t k = 0; k < gradients.size(); ++k) {
    const std::string name = "grad_padded_values_per_key[" + std::to_string(k) + "]";
    require_dims(gradients[k], name, 3);
    require_size(gradients[k].size(0), name + ".size(0)", batch, "B");
    require_size(gradients[k].size(2), name + ".size(2)", dim, "D");
    const int64_t size = bounds[k + 1] - bounds[k];
    result.narrow(0, bounds[k], size)
        .copy_(call_for_tensor("jagged_to_padded_dense_backward",
                               {gradients[k], Tensors{offsets[k]}, size}));
  }
  return {result};
}

Values dense_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bias,
                       const Tensor& offsets, int64_t longest) {
  require_dims(bias, "attn_bias", 3);
  const IValue none;
  return call("_attend", {k.mT(), q.unsqueeze(1), v.unsqueeze(1), bias, none, offsets, none, none,
                          none, longest, 0, false, 1.0, 1.0, true});
}

// The operands are [N, H, D].
Tensor sll_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& offsets,
                     int64_t longest, bool masks) {
  const IValue none;
  return call_for_tensor(
      "_attend", {q, k, v, none, none, offsets, none, none, none, longest, masks ? 2 : 0, false,
                  1.0, 1.0 / std::max<int64_t>(longest, 1), true});
}

Values basic_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& offsets,
                       int64_t longest, bool masks) {
  return {sll_attention(q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1), offsets, longest, masks)
              .squeeze(1)};
}

Values multi_head_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                            const Tensor& offsets, int64_t longest) {
  return {sll_attention(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), offsets, longest,
                        false)
              .transpose(0, 1)
              .contiguous()};
}

const Kernels jagged_composites(
    Scope::without_python,
    {{"dense_to_jagged", with_offsets(renamed("dense_to_jagged_forward", {0, 1, 2}))},
     {"jagged_dense_bmm", with_offsets(renamed("jagged_dense_bmm_forward", {0, 1, 2, 3}))},
     {"jagged_softmax", with_offsets(renamed("jagged_softmax_forward", {0, 1, 2}))},
     {"jagged_dense_elementwise_add", add_to_dense},
     {"jagged_dense_elementwise_add_jagged_output", with_offsets(kernel_of(add_one))},
     {"jagged_dense_dense_elementwise_add_jagged_output_forward", add_two},
     {"jagged_dense_dense_elementwise_add_jagged_output", with_offsets(kernel_of(add_two))},
     {"jagged_dense_elementwise_mul_forward", multiply},
     {"jagged_dense_elementwise_mul", with_offsets(kernel_of(multiply))},
     {"jagged_dense_elementwise_mul_backward", multiply_backward},
     {"jagged_index_add_2d_forward", renamed("jagged_index_add_2d_forward_v2", {0, 1, 2, 3, 5, 4})},
     {"keyed_jagged_index_select_dim1_forward", keyed_select_forward},
     {"stacked_jagged_2d_to_dense_forward", stacked_forward},
     {"stacked_jagged_2d_to_dense_backward", stacked_backward},
     {"sll_jagged_flash_attention_basic", basic_attention},
     {"sll_multi_head_jagged_flash_attention", multi_head_attention},
     {"sll_jagged_dense_flash_attention", dense_attention},
     {"sll_jagged_dense_bmm", renamed("jagged_dense_bmm_forward", {0, 2, 1, 3})},
     {"sll_jagged_jagged_bmm", renamed("jagged_jagged_bmm", {0, 1, 2, 3})},
     {"sll_jagged_softmax", renamed("jagged_softmax_forward", {0, 1, 2})},
     {"sll_jagged_dense_elementwise_add", add_by_one_level}});

}  // namespace
}  // namespace fbgemm_gpu::aten
