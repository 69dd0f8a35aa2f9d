// Calls an operator from Python in half the time that `torch.ops` takes to read its arguments.
//
// It serves plain CPU tensors, lists of them, integers and None, with no mode, tracer or hook at
// work, and hands any other call to `torch.ops`. The operator must have a native kernel.

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "../python.h"

namespace {

namespace python = fbgemm_gpu::python;
using python::Object;

struct DirectCall {
  c10::OperatorHandle handle;
  Object otherwise, tensor_type, parameter_type, none, yes, no, integer_type, cdata;
  Object (*wrap)(const at::TensorBase&);
};

bool is_plain(c10::DispatchKeySet keys, c10::DispatchKeySet usual) {
  return (keys.raw_repr() & ~usual.raw_repr()) == 0;
}

bool push_argument(const DirectCall& direct, const c10::Type* wanted, Object given,
                   torch::jit::Stack& stack) {
  if (const auto* optional = wanted->castRaw<c10::OptionalType>()) {
    if (given == direct.none) return stack.emplace_back(), true;
    wanted = optional->getElementType().get();
  }
  if (const auto* list = wanted->castRaw<c10::ListType>()) {
    const ptrdiff_t size = python::call<"PyList_Size", ptrdiff_t>(given);
    if (size < 0) return python::call<"PyErr_Clear", void>(), false;
    c10::impl::GenericList items(list->getElementType());
    items.reserve(size);
    for (ptrdiff_t i = 0; i < size; ++i) {
      const Object item = python::call<"PyList_GetItem">(given, i);
      if (!push_argument(direct, list->getElementType().get(), item, stack)) return false;
      items.push_back(torch::jit::pop(stack));
    }
    return stack.emplace_back(std::move(items)), true;
  }
  if (wanted->kind() == c10::TypeKind::BoolType) {
    stack.emplace_back(given == direct.yes);
    return given == direct.yes || given == direct.no;
  }
  const Object type = python::call<"PyObject_Type">(given);
  python::call<"Py_DecRef", void>(type);
  if (wanted->kind() == c10::TypeKind::IntType && type == direct.integer_type) {
    int overflow = 0;
    stack.emplace_back(
        int64_t(python::call<"PyLong_AsLongLongAndOverflow", long long>(given, &overflow)));
    return !overflow;
  }
  const bool is_tensor = type == direct.tensor_type || type == direct.parameter_type;
  if (wanted->kind() != c10::TypeKind::TensorType || !is_tensor) return false;
  const Object address = python::call<"PyObject_GetAttr">(given, direct.cdata);
  if (!address) return python::call<"PyErr_Clear", void>(), false;
  auto* tensor = static_cast<c10::TensorImpl*>(python::call<"PyLong_AsVoidPtr", void*>(address));
  python::call<"Py_DecRef", void>(address);
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  stack.emplace_back(at::Tensor(Pointer::reclaim_copy(tensor)));
  using enum c10::DispatchKey;
  return is_plain(tensor->key_set(),
                  c10::DispatchKeySet({CPU, SparseCPU, AutogradCPU, ADInplaceOrView, AutocastCPU}));
}

Object call_directly(Object self, Object arguments) {
  const auto& direct = *static_cast<DirectCall*>(python::call<"PyLong_AsVoidPtr", void*>(self));
  const auto& formals = direct.handle.schema().arguments();
  bool is_served =
      python::call<"PyTuple_Size", ptrdiff_t>(arguments) == std::ssize(formals) &&
      !at::impl::torch_function_mode_enabled() && !at::SavedTensorDefaultHooks::get_hooks() &&
      is_plain(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set);
  torch::jit::Stack stack;
  stack.reserve(formals.size());
  for (ptrdiff_t i = 0; is_served && i < std::ssize(formals); ++i)
    is_served = push_argument(direct, formals[i].real_type().get(),
                              python::call<"PyTuple_GetItem">(arguments, i), stack);
  if (!is_served) return python::call<"PyObject_CallObject">(direct.otherwise, arguments);

  std::optional<std::string> failure;
  void* thread = python::call<"PyEval_SaveThread", void*>();
  try {
    direct.handle.callBoxed(stack);
  } catch (const c10::Error& error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  python::call<"PyEval_RestoreThread", void>(thread);
  if (failure) {
    python::call<"PyErr_SetString", void>(python::global<"PyExc_RuntimeError">(), failure->c_str());
    return nullptr;
  }
  if (stack.size() > 1) {
    const Object results = python::call<"PyTuple_New">(std::ssize(stack));
    for (ptrdiff_t i = 0; results && i < std::ssize(stack); ++i)
      python::call<"PyTuple_SetItem", int>(results, i, direct.wrap(stack[i].toTensor()));
    return results;
  }
  if (!stack.empty()) return direct.wrap(stack[0].toTensor());
  python::call<"Py_IncRef", void>(direct.none);
  return direct.none;
}

}  // namespace

// `objects` is a tuple of those in DirectCall, and `wrap` is torch's THPVariable_Wrap.
extern "C" [[gnu::visibility("default")]] Object fbgemm_direct_call(
    const char* name, Object objects, Object (*wrap)(const at::TensorBase&)) {
  static struct {
    const char* name = "direct_call";
    Object (*function)(Object, Object) = call_directly;
    int takes_a_tuple = 1;
    const char* doc = nullptr;
  } method;
  python::call<"Py_IncRef", void>(objects);
  const auto item = [&](ptrdiff_t i) { return python::call<"PyTuple_GetItem">(objects, i); };
  void* direct = new DirectCall{c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
                                item(0),
                                item(1),
                                item(2),
                                item(3),
                                item(4),
                                item(5),
                                item(6),
                                item(7),
                                wrap};
  return python::call<"PyCFunction_NewEx">(&method, python::call<"PyLong_FromVoidPtr">(direct),
                                           Object{});
}
