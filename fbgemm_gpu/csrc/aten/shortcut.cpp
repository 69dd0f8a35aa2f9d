// Gradients and composites are declared in Python, and going through Python costs more than a small
// operator does. These kernels go around it where they can, which the stable ABI cannot.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

#include "gradients.h"

namespace {

bool requires_grad(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() && value.toTensor().requires_grad();
  return value.isList() && std::ranges::any_of(value.toListRef(), requires_grad);
}

bool has_tangent(const c10::IValue& value) {
  if (!value.isTensor())
    return value.isList() && std::ranges::any_of(value.toListRef(), has_tangent);
  return value.toTensor().defined() && value.toTensor()._fw_grad(0).defined();
}

// A kernel in Python serves every autograd key but the CPU's and the GPU's, so any other leads to
// it.
c10::DispatchKeySet toward_python(c10::DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther);
}

// Whether the tensors are plain ones on the CPU, and no mode or transform is at work.
bool is_eager(c10::DispatchKeySet keys) {
  using enum c10::DispatchKey;
  return c10::DispatchKeySet({CPU, AutogradCPU, ADInplaceOrView, BackendSelect})
             .isSupersetOf(keys) &&
         c10::impl::tls_local_dispatch_key_set().included_ == c10::default_included_set;
}

class SkipOrRecord : public c10::OperatorKernel {
 public:
  explicit SkipOrRecord(const char* name) : formula_(fbgemm_gpu::aten::formula_of(name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (!std::ranges::any_of(arguments, has_tangent)) {
      if (!c10::GradMode::is_enabled() || !std::ranges::any_of(arguments, requires_grad)) {
        return op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
      }
      if (formula_ && is_eager(keys)) return record(*formula_, op, *stack);
    }
    op.redispatchBoxed(toward_python(keys), stack);
  }

 private:
  const fbgemm_gpu::aten::Formula* formula_;
};

// Runs a composite as programs without Python do. Autograd follows the operators that it calls.
class Expand : public c10::OperatorKernel {
 public:
  explicit Expand(const char* name) : kernel_(fbgemm_gpu::aten::kernel_without_python(name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    // Errors are left to the kernel in Python, which names them properly.
    if (is_eager(keys) && c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU)) {
      try {
        const torch::jit::Stack results = kernel_(torch::jit::last(*stack, count).vec());
        torch::jit::drop(*stack, count);
        stack->insert(stack->end(), results.begin(), results.end());
        return;
      } catch (const std::exception&) {
      }
    }
    op.redispatchBoxed(toward_python(keys), stack);
  }

 private:
  fbgemm_gpu::aten::Kernel kernel_;
};

// As `_copying_lists` in ops/_registry.py.
void copy_lists(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    if (value.isList()) value = value.toList().copy();
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
}

template <c10::DispatchKey Key = c10::DispatchKey::AutogradCPU>
torch::Library& library() {
  // Never destroyed: at exit, Python has already withdrawn the operators.
  static auto* library =
      new torch::Library(torch::Library::IMPL, "fbgemm", Key, __FILE__, __LINE__);
  return *library;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// For an operator of fbgemm that has a kernel for the key Autograd.
void fbgemm_add_autograd_shortcut(const char* name) {
  using enum c10::DispatchKey;
  for (torch::Library* own : {&library<AutogradCPU>(), &library<AutogradCUDA>()}) {
    own->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<SkipOrRecord>(name)));
  }
}

void fbgemm_add_list_copier(const char* name) {
  library<c10::DispatchKey::BackendSelect>().impl(
      name, torch::CppFunction::makeFromBoxedFunction<copy_lists>());
}

// For a composite that writes to no argument.
void fbgemm_add_composite_shortcut(const char* name) {
  library().impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Expand>(name)));
}
}
#pragma GCC visibility pop
