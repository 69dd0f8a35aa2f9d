#include "gradients.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fbgemm_gpu::aten {

// What a formula sees. Of a tensor that it did not keep, `a` has the sizes.
struct Backward {
  Ints sizes(int argument) const { return a[argument].toIntVector(); }
  Tensor operator[](int argument) const { return a[argument].toTensor(); }

  Values a;  // the arguments, and then the first result
  Tensor grad;
  std::vector<bool> needs;  // for each argument
};

struct Formula {
  std::vector<std::string_view> operators;
  Ints kept;  // the arguments whose values it needs; -1 is the first result, which alone has a
              // gradient
  Tensors (*gradients)(const Backward&);  // of the first arguments
};

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor call_if(bool is_needed, const char* name, Values arguments) {
  return is_needed ? call_for_tensor(name, std::move(arguments)) : Tensor();
}

Tensors unpadded(const Backward& b) {
  const IValue offsets = b.a[1].isTensor() ? IValue(Tensors{b[1]}) : b.a[1];
  return {call_for_tensor("jagged_to_padded_dense_backward", {b.grad, offsets, b.sizes(0)[0]})};
}

Tensors padded(const Backward& b) {
  const Ints sizes = b.sizes(0);
  const Ints lengths(sizes.begin() + 1, sizes.begin() + 1 + b.a[1].toListRef().size());
  return {call_for_tensor("jagged_to_padded_dense", {b.grad, b.a[1], lengths})};
}

Tensors of_softmax(const Backward& b) {
  return {call_for_tensor("jagged_softmax_backward", {b.grad, b.a.back(), b.a[1], b.a[2]})};
}

Tensors of_dense_product(const Backward& b) {
  return {call_if(b.needs[0], "jagged_dense_bmm_forward", {b.grad, b.a[1], b[2].mT(), b.a[3]}),
          {},
          call_if(b.needs[2], "jagged_jagged_bmm", {b.a[0], b.grad, b.a[1], b.a[3]})};
}

Tensors of_jagged_product(const Backward& b) {
  return {call_if(b.needs[0], "jagged_dense_bmm_forward", {b.a[1], b.a[2], b.grad.mT(), b.a[3]}),
          call_if(b.needs[1], "jagged_dense_bmm_forward", {b.a[0], b.a[2], b.grad, b.a[3]})};
}

Tensors of_weighted_sums(const Backward& b) {
  const Values grads =
      call("batched_dense_vec_jagged_2d_mul_backward", {b.grad, b.a[0], b.a[1], b.a[2]});
  return {grads[0].toTensor(), grads[1].toTensor()};
}

Tensors of_segment_selection(const Backward& b) {
  const Tensor lengths = b[1].flatten().to(at::kLong), chosen = b[2].flatten();
  const Tensor starts = call_for_tensor("asynchronous_exclusive_cumsum", {lengths});
  return {call_for_tensor("_add_ranges", {b.grad, starts.index_select(0, chosen),
                                          lengths.index_select(0, chosen), b.sizes(0)[0]})};
}

Tensors of_row_selection(const Backward& b) {
  const Values arguments = {Tensors{b.grad}, Tensors{b[1]}, Ints{b.sizes(0)[0]}};
  return call("_group_index_add_dim0", arguments)[0].toTensorVector();
}

Tensors of_permutation(const Backward& b) {
  const Ints sizes = b.sizes(0);
  if (sizes[std::min<size_t>(1, sizes.size() - 1)] == 0) return {b.grad};
  return {call_for_tensor("_permute_pooled_embs_backward", {b.grad, b.a[1], b.a[2], sizes[1]})};
}

Tensors unpacked(const Backward& b) {
  return {
      call_for_tensor("pack_segments_backward", {b.grad, b.a[1], b.sizes(0)[0], b.grad.size(1)})};
}

const Formula kFormulas[] = {
    {{"jagged_to_padded_dense", "jagged_to_padded_dense_forward", "jagged_1d_to_dense",
      "jagged_2d_to_dense"},
     {1},
     unpadded},
    {{"dense_to_jagged_forward"}, {1}, padded},
    {{"jagged_softmax_forward"}, {1, -1}, of_softmax},
    {{"jagged_dense_bmm_forward"}, {0, 1, 2}, of_dense_product},
    {{"jagged_jagged_bmm"}, {0, 1, 2}, of_jagged_product},
    {{"batched_dense_vec_jagged_2d_mul"}, {0, 1, 2}, of_weighted_sums},
    {{"jagged_index_select"}, {1, 2}, of_segment_selection},
    {{"index_select_dim0"}, {1}, of_row_selection},
    {{"permute_pooled_embs_auto_grad", "permute_pooled_embs_auto_grad_split"},
     {1, 2},
     of_permutation},
    {{"pack_segments"}, {1}, unpacked}};

struct Call {
  const Formula& formula;
  const c10::OperatorHandle& op;
  Values& values;  // the arguments, and afterwards the results
};

// Its inputs are the arguments that are single tensors. In its notes a string stands for what
// autograd keeps: "tensor", or the length of a list.
struct Recorded : torch::autograd::Function<Recorded> {
  static Tensor forward(AutogradContext* ctx, at::TensorList, const Call* call) {
    Values notes = call->values;
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      call->op.callBoxed(call->values);
    }
    const IValue& first = call->values[0];
    const Tensor result = first.isTensor() ? first.toTensor() : first.toTensorList()[0];
    notes.push_back(result);
    Tensors kept;
    Ints inputs;
    for (int64_t i = 0; i < std::ssize(notes); ++i) {
      const bool is_result = i + 1 == std::ssize(notes);
      if (notes[i].isTensor() && !is_result) inputs.push_back(i);
      if (std::ranges::count(call->formula.kept, is_result ? -1 : i) == 0) {
        if (notes[i].isTensor()) notes[i] = notes[i].toTensor().sizes().vec();
      } else if (notes[i].isTensor()) {
        kept.push_back(notes[i].toTensor());
        notes[i] = "tensor";
      } else {
        for (const IValue& item : notes[i].toListRef()) kept.push_back(item.toTensor());
        notes[i] = std::to_string(notes[i].toListRef().size());
      }
    }
    ctx->save_for_backward(std::move(kept));
    c10::impl::GenericList list(c10::AnyType::get());
    for (IValue& note : notes) list.push_back(std::move(note));
    ctx->saved_data = {
        {"notes", list}, {"inputs", inputs}, {"formula", int64_t(&call->formula - kFormulas)}};
    return result;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    Backward b{ctx->saved_data["notes"].toListRef().vec(), grads[0], {}};
    const Tensors kept = ctx->get_saved_variables();
    auto next = kept.begin();
    for (IValue& note : b.a) {
      if (!note.isString()) continue;
      const bool is_list = note.toStringRef() != "tensor";
      const auto first = std::exchange(next, next + (is_list ? std::stoi(note.toStringRef()) : 1));
      note = is_list ? IValue(Tensors(first, next)) : IValue(*first);
    }
    const Ints inputs = ctx->saved_data["inputs"].toIntVector();
    b.needs.resize(b.a.size());
    for (size_t i = 0; i < inputs.size(); ++i) b.needs[inputs[i]] = ctx->needs_input_grad(i);
    Tensors by_argument = kFormulas[ctx->saved_data["formula"].toInt()].gradients(b);
    by_argument.resize(b.a.size());
    variable_list results(inputs.size() + 1);
    for (size_t i = 0; i < inputs.size(); ++i) results[i] = by_argument[inputs[i]];
    return results;
  }
};

}  // namespace

const Formula* formula_of(std::string_view name) {
  for (const Formula& formula : kFormulas) {
    if (std::ranges::count(formula.operators, name)) return &formula;
  }
  return nullptr;
}

void record(const Formula& formula, const c10::OperatorHandle& op, Values& stack) {
  Values values = torch::jit::pop(stack, op.schema().arguments().size());
  Tensors inputs;
  for (const IValue& value : values) {
    if (value.isTensor()) inputs.push_back(value.toTensor());
  }
  const Call call{formula, op, values};
  const Tensor result = Recorded::apply(at::TensorList(inputs), &call);
  if (values[0].isTensor()) {
    values[0] = result;
  } else {
    values[0].toTensorList()[0] = result;
  }
  stack.insert(stack.end(), values.begin(), values.end());
}

}  // namespace fbgemm_gpu::aten
