#include "fbgemm_cpu/interaction.h"

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include "operands.h"

namespace fbgemm_gpu {
namespace {

// Takes tensors of any mix of float types, or all of FP64.
class Mixture {
 public:
  explicit Mixture(const Tensor& model) : is_double_(model.scalar_type() == ScalarType::Double) {}

  Operand operator()(const Tensor& tensor, const char* name,
                     const std::vector<int64_t>& shape) const {
    require_shape(tensor, name, shape);
    require((tensor.scalar_type() == ScalarType::Double) == is_double_, name, " is ",
            dtype_text(tensor.scalar_type()), ", but torch.float64 mixes with no other type");
    return Operand::first(tensor, name);
  }

 private:
  bool is_double_;
};

struct DotOperands {
  DotOperands(const Tensor& given_dense, const Tensor& given_features)
      : sizes((require_dims(given_dense, "dense", 2), require_dims(given_features, "features", 3),
               sizes_of(given_features))),
        mixed(given_features),
        dense(mixed(given_dense, "dense", {sizes[0], given_dense.size(1) ? sizes[2] : 0})),
        features(mixed(given_features, "features", sizes)) {}

  fbgemm_cpu::Vectors vectors() const {
    return {dense, features, sizes[1] + (dense.columns > 0), sizes[2]};
  }

  std::vector<int64_t> sizes;
  Mixture mixed;
  Operand dense, features;
};

Tensor dot_interaction(const Tensor& dense, const Tensor& features, const Tensor& pairs,
                       ScalarType dtype) {
  const DotOperands given(dense, features);
  const std::vector shape = {dense.size(0), dense.size(1) + pairs.numel()};
  const Operand output = given.mixed(empty(shape, dtype), "dtype", shape);
  fbgemm_cpu::dot_interaction(given.vectors(), Argument(pairs, "pairs"), output);
  return output.tensor;
}

std::tuple<Tensor, Tensor> dot_interaction_backward(const Tensor& grad, const Tensor& dense,
                                                    const Tensor& features, const Tensor& pairs) {
  const DotOperands given(dense, features);
  const Operand to_dense = given.dense.output_like(), to_features = given.features.output_like();
  fbgemm_cpu::Vectors grads = given.vectors();
  grads.dense = to_dense, grads.features = to_features;
  fbgemm_cpu::dot_interaction_backward(
      given.mixed(grad, "grad", {dense.size(0), dense.size(1) + pairs.numel()}), given.vectors(),
      Argument(pairs, "pairs"), grads);
  return {to_dense.tensor, to_features.tensor};
}

// A transposed matrix needs no copy.
Operand factor_of(const Tensor& given, const char* name) {
  require_dims(given, name, 2);
  if (given.is_contiguous() || given.stride(0) != 1 || given.stride(1) < given.size(0)) {
    return Operand::first(given, name);
  }
  Operand turned = Operand::first(torch::stable::transpose(given, 0, 1), name);
  static_cast<View&>(turned) = turned.transposed();
  return turned;
}

Tensor skipping_product(const Tensor& a, const Tensor& b, const std::optional<Tensor>& bias,
                        bool relu) {
  const Operand left = factor_of(a, "a"), right = factor_of(b, "b");
  require(size_of(left.type) >= 4, "a must be torch.float32 or torch.float64, not ",
          dtype_text(a.scalar_type()));
  require_dtype(b, "b", a.scalar_type());
  require_shape(b, "b", {a.size(1), b.size(1)});
  if (bias) require_shape(*bias, "bias", {b.size(1)});
  const Operand output = left.output({a.size(0), b.size(1)});
  const Operand shifts = bias ? left.with(fbgemm_gpu::contiguous(*bias), "bias") : output;
  const auto* first_shift = static_cast<const float*>(bias ? shifts.data : nullptr);
  if (fbgemm_cpu::skipping_product(left, right, first_shift, relu, output)) return output.tensor;
  const AtenTensorHandle to = output.tensor.get();
  TORCH_ERROR_CODE_CHECK(bias ? aoti_torch_cpu_addmm_out(to, bias->get(), a.get(), b.get(), 1, 1)
                              : aoti_torch_cpu_mm_out(to, a.get(), b.get()));
  const auto rectify = [count = relu * output.tensor.numel()](auto* x) {
    for (int64_t i = 0; i < count; ++i) x[i] = x[i] < 0 ? 0 : x[i];
  };
  left.type == NumberType::fp32 ? rectify(static_cast<float*>(output.data))
                                : rectify(static_cast<double*>(output.data));
  return output.tensor;
}

Operand nothing_like(const Tensor& first) {
  return Operand::first(empty({0}, first.scalar_type()), "first");
}

// A bias as a matrix of one row, or of none.
Operand bias_of(const std::optional<Tensor>& bias, const Tensor& first) {
  require_dims(first, "first", 2);
  const int64_t columns = first.size(1);
  Operand row = bias ? Mixture(first)(*bias, "bias", {columns}) : nothing_like(first);
  row.rows = bias.has_value(), row.columns = row.row_stride = columns;
  return row;
}

Tensor cross(const Tensor& first, const Tensor& mixed, const std::optional<Tensor>& bias,
             const std::optional<Tensor>& previous) {
  const Operand shifts = bias_of(bias, first);
  const Mixture operand(first);
  const std::vector<int64_t> shape = sizes_of(first);
  const Operand added = previous ? operand(*previous, "previous", shape) : nothing_like(first);
  ScalarType dtype = first.scalar_type();
  for (const Tensor* other : {&mixed, &shifts.tensor, &added.tensor}) {
    if (other->scalar_type() != dtype) dtype = ScalarType::Float;
  }
  const Operand output = Operand::first(empty(shape, dtype), "first");
  fbgemm_cpu::cross(operand(first, "first", shape), operand(mixed, "mixed", shape), shifts, added,
                    output);
  return output.tensor;
}

std::tuple<Tensor, Tensor, Tensor> cross_backward(const Tensor& grad, const Tensor& first,
                                                  const Tensor& mixed,
                                                  const std::optional<Tensor>& bias) {
  const Operand shifts = bias_of(bias, first);
  const Mixture operand(first);
  const std::vector<int64_t> shape = sizes_of(first);
  const Operand x0 = operand(first, "first", shape), y = operand(mixed, "mixed", shape);
  const Operand to_first = x0.output_like(), to_mixed = y.output_like();
  const Tensor to_bias = empty(sizes_of(shifts.tensor), shifts.tensor.scalar_type());
  fbgemm_cpu::cross_backward(operand(grad, "grad", shape), x0, y, shifts, to_first, to_mixed,
                             {raw_data(to_bias), shifts.type, shifts.rows, shifts.columns});
  return {to_first.tensor, to_mixed.tensor, to_bias};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_dot_interaction", dot_interaction>(m);
  bind<"_dot_interaction_backward", dot_interaction_backward>(m);
  bind<"_skipping_product", skipping_product>(m);
  bind<"_cross", cross>(m);
  bind<"_cross_backward", cross_backward>(m);
}

}  // namespace fbgemm_gpu
