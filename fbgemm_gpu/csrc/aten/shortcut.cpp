// Gradients and composites are declared in Python, and going through Python costs more than a small
// operator does. These kernels go around it where they can, which the stable ABI cannot.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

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

// A kernel in Python serves every autograd key but the CPU's and the GPU's, so any other leads to it.
c10::DispatchKeySet toward_python(c10::DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther);
}

void skip_or_record(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const bool records =
      (c10::GradMode::is_enabled() && std::ranges::any_of(arguments, requires_grad)) ||
      std::ranges::any_of(arguments, has_tangent);
  op.redispatchBoxed(records ? toward_python(keys) : keys & c10::after_autograd_keyset, stack);
}

// Returns the result of another operator on the same arguments, and the second of them.
class WithOffsets : public c10::OperatorKernel {
 public:
  explicit WithOffsets(const std::string& inner)
      : inner_(c10::Dispatcher::singleton().findSchemaOrThrow(inner.c_str(), "")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    // Tracing is left to the kernel in Python, and so are errors, which it names properly.
    if (!keys.has(c10::DispatchKey::Python)) {
      try {
        torch::jit::Stack call = torch::jit::last(*stack, count).vec();
        c10::IValue offsets = call[1];
        inner_.callBoxed(call);
        torch::jit::drop(*stack, count);
        return torch::jit::push(*stack, std::move(call[0]), std::move(offsets));
      } catch (const std::exception&) {
      }
    }
    op.redispatchBoxed(toward_python(keys), stack);
  }

 private:
  c10::OperatorHandle inner_;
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
    own->impl(name, torch::CppFunction::makeFromBoxedFunction<skip_or_record>());
  }
}

void fbgemm_add_list_copier(const char* name) {
  library<c10::DispatchKey::BackendSelect>().impl(
      name, torch::CppFunction::makeFromBoxedFunction<copy_lists>());
}

// For a composite that returns the result of NAME_forward, and its own second argument.
void fbgemm_add_offsets_shortcut(const char* name) {
  auto kernel = std::make_unique<WithOffsets>("fbgemm::" + std::string(name) + "_forward");
  library().impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}
}
#pragma GCC visibility pop
