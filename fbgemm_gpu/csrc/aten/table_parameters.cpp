// The usual calls of `nn` and `optim` on the CPU. A model makes them once for each table and step,
// and in Python they take longer than a small batch's kernels. nn/_parameters.py has the general
// way.

#include <ATen/EmptyTensor.h>
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/repeat_interleave.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace parameters {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kMean = 1, kUnpooled = 2, kFatal = 0;

template <class... Arguments>
Values call_with(const c10::OperatorHandle& op, Arguments&&... arguments) {
  Values stack;
  stack.reserve(sizeof...(arguments));
  (stack.emplace_back(std::forward<Arguments>(arguments)), ...);
  op.callBoxed(stack);
  return stack;
}

c10::OperatorHandle find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

Tensor longs(int64_t count) { return at::detail::empty_cpu({count}, at::kLong); }

Tensor even_offsets(int64_t bags, int64_t length) {
  const Tensor offsets = longs(bags + 1);
  int64_t* starts = offsets.data_ptr<int64_t>();
  for (int64_t bag = 0; bag <= bags; ++bag) starts[bag] = bag * length;
  return offsets;
}

Tensor with_last_offset(const Tensor& given, int64_t last) {
  require_dtype(given, "offsets", {at::kInt, at::kLong});
  const Tensor starts = given.to(at::kLong).contiguous(), offsets = longs(given.numel() + 1);
  const int64_t* first = starts.data_ptr<int64_t>();
  TORCH_CHECK(*first == 0, "offsets[0] has to be 0, not ", *first);
  *std::copy_n(first, starts.numel(), offsets.data_ptr<int64_t>()) = last;
  return offsets;
}

// For a second derivative, from operators that autograd can follow.
Tensor followed_gradient(Tensor gradient, const Tensor& indices, const Tensor& offsets,
                         int64_t pooling, int64_t rows) {
  if (pooling != kUnpooled) {
    const Tensor lengths = offsets.diff();
    if (pooling == kMean) gradient = gradient.div(lengths.clamp_min(1).unsqueeze(1));
    gradient = gradient.index_select(0, at::repeat_interleave(lengths));
  }
  return gradient.new_zeros({rows, gradient.size(1)}).index_add(0, indices, gradient);
}

struct TableLookup : torch::autograd::Function<TableLookup> {
  static Tensor forward(AutogradContext* context, const Tensor& weight, const Tensor& layout,
                        const Tensor& indices, const Tensor& offsets, int64_t pooling) {
    static const auto lookup = find("fbgemm::_tbe_lookup");
    context->save_for_backward({layout, indices, offsets});
    context->saved_data["pooling"] = pooling;
    context->set_materialize_grads(false);
    const int64_t format = layout.const_data_ptr<int64_t>()[5];
    return call_with(lookup, weight, layout, indices, offsets, IValue(), pooling, kFatal, offsets,
                     false, weight.size(1), format)[0]
        .toTensor();
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto row_gradients = find("fbgemm::_tbe_row_gradients");
    const variable_list saved = context->get_saved_variables();
    const Tensor &layout = saved[0], &indices = saved[1], &offsets = saved[2],
                 &gradient = gradients[0];
    const int64_t pooling = context->saved_data["pooling"].toInt();
    variable_list results(5);
    if (!gradient.defined()) return results;  // as when an optimizer has taken it
    const int64_t rows = layout.const_data_ptr<int64_t>()[2], dim = gradient.size(1);
    if (c10::GradMode::is_enabled()) {
      results[0] = followed_gradient(gradient, indices, offsets, pooling, rows);
      return results;
    }
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Values found = call_with(row_gradients, layout, indices, offsets, IValue(), pooling,
                                   kFatal, IValue(), gradient, dim);
    const Tensor &numbers = found[0].toTensor(),
                 sums = found[1].toTensor().to(gradient.scalar_type());
    numbers.unsafeGetTensorImpl()->set_sizes_contiguous({1, numbers.numel()});
    results[0] = at::_sparse_coo_tensor_with_dims_and_tensors(
        1, 1, {rows, dim}, numbers, sums, sums.options().layout(at::kSparse), true);
    return results;
  }
};

// Without `starts`, each row of `indices` is a bag, or each index without pooling.
Tensor all_offsets(const Tensor& indices, const OptionalTensor& starts, int64_t pooling) {
  if (starts) return with_last_offset(*starts, indices.numel());
  return pooling == kUnpooled ? even_offsets(1, indices.numel())
                              : even_offsets(indices.size(0), indices.size(1));
}

Tensor look_up_flat(const Tensor& weight, const Tensor& layout, const Tensor& indices,
                    const Tensor& offsets, int64_t pooling) {
  return TableLookup::apply(weight, layout, indices, offsets, pooling);
}

Tensor look_up(const Tensor& weight, const Tensor& layout, const Tensor& indices,
               const OptionalTensor& starts, int64_t pooling) {
  const bool is_flat = indices.dim() == 1;
  const Tensor found = look_up_flat(weight, layout, is_flat ? indices : indices.flatten(),
                                    all_offsets(indices, starts, pooling), pooling);
  if (is_flat || pooling != kUnpooled) return found;
  Ints shape = indices.sizes().vec();
  shape.push_back(weight.size(1));
  return found.view(shape);
}

// As `_keep_summed`.
void keep_summed(const Tensor& weight) {
  Tensor& gradient = weight.mutable_grad();
  if (!gradient.defined() || !(gradient.is_cpu() || gradient.is_cuda())) return;
  if (!gradient.is_sparse()) return void(gradient = gradient.to_sparse(1));
  if (gradient.is_cpu() && gradient.sparse_dim() == 1) {
    const Tensor& rows = at::sparse::get_sparse_impl(gradient)->indices();
    const int64_t *first = rows.const_data_ptr<int64_t>(), *end = first + rows.numel();
    if (rows.is_contiguous() && std::adjacent_find(first, end, std::greater_equal()) == end)
      return at::sparse::get_sparse_impl(gradient)->set_coalesced(true);
  }
  gradient = gradient.coalesce();
}

// `gradient` is the lookup's, or without `indices` the table's sparse one. `count` is the step in
// the optimizer's state, which is advanced with the rows.
void update(const Tensor& weight, const Tensor& layout, const Tensor& gradient,
            const OptionalTensor& indices, const OptionalTensor& offsets, int64_t pooling,
            const Tensor& settings, const Tensor& rate, const Tensor& rounding, const Tensor& steps,
            const Tensor& skipped, const OptionalTensor& count, const OptionalTensor& momentum1,
            const OptionalTensor& momentum2) {
  static const auto update = find("fbgemm::_tbe_update");
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto* sparse = indices ? nullptr : at::sparse::get_sparse_impl(gradient);
  const IValue none;
  call_with(update, weight, layout, sparse ? sparse->indices().select(0, 0) : *indices,
            sparse ? even_offsets(1, sparse->nnz()) : *offsets, none, pooling, kFatal, none,
            sparse ? sparse->values() : gradient, settings, rate, rounding, none, none, momentum1,
            momentum2, none, none, steps, skipped, none, none);
  if (count) count->fill_(*steps.const_data_ptr<int64_t>());
  weight.unsafeGetTensorImpl()->bump_version();
}

}  // namespace parameters

extern "C" [[gnu::visibility("default")]] void fbgemm_register_eager_calls() {
  using namespace parameters;
  // Never destroyed, like the other libraries.
  auto* library =
      new torch::Library(torch::Library::DEF, "fbgemm_eager", std::nullopt, __FILE__, __LINE__);
  library->def("look_up", look_up)
      .def("look_up_flat", look_up_flat)
      .def("all_offsets", all_offsets);
  library->def("keep_summed", keep_summed).def("update", update);
}

}  // namespace fbgemm_gpu::aten
