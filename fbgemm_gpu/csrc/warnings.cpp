// PyTorch's own warnings reach Python's filters only from some of the places that call operators,
// and a ctypes callback would swallow a Ctrl-C.
#include <memory>

#include "binding.h"
#include "python.h"

namespace fbgemm_gpu {
namespace {

struct Raised {
  python::Object type, value, traceback;
};

int raise_again(void* pending) {
  const std::unique_ptr<Raised> raised(static_cast<Raised*>(pending));
  python::call<"PyErr_Restore", void>(raised->type, raised->value, raised->traceback);
  return -1;
}

}  // namespace

void warn(const std::string& message) {
  using python::call, python::global;
  if (!python::find<"Py_IsInitialized">() || !call<"Py_IsInitialized", int>())
    return aoti_torch_warn("warn", "fbgemm_gpu", 0, message.c_str());
  const int lock = call<"PyGILState_Ensure", int>();
  // A registry would remember every distinct message for ever.
  const bool has_failed =
      call<"PyErr_WarnExplicit", int>(global<"PyExc_UserWarning">(), message.c_str(), "fbgemm_gpu",
                                      0, "fbgemm_gpu", python::Object{});
  const bool is_error =
      has_failed && call<"PyErr_ExceptionMatches", int>(global<"PyExc_Warning">());
  if (is_error) {
    call<"PyErr_Clear", void>();
  } else if (has_failed) {
    // A signal's handler has raised, and Python is to meet that once the operator has returned.
    auto* raised = new Raised;
    call<"PyErr_Fetch", void>(&raised->type, &raised->value, &raised->traceback);
    call<"Py_AddPendingCall", int>(raise_again, static_cast<void*>(raised));
  }
  call<"PyGILState_Release", void>(lock);
  require(!is_error, message);
}

}  // namespace fbgemm_gpu
