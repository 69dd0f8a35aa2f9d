// PyTorch's own warnings reach Python's filters only from some of the places that call operators,
// and a ctypes callback would swallow a Ctrl-C. So this calls Python's stable C API, which it finds
// at run time: the library is built for no one interpreter, and also runs without any.
#include <dlfcn.h>

#include <memory>

#include "binding.h"

namespace fbgemm_gpu {
namespace {

using PythonObject = void*;

template <class Result = void, class... Arguments>
Result call_python(const char* function, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_DEFAULT, function))(arguments...);
}

PythonObject python_exception(const char* name) {
  return *static_cast<PythonObject*>(dlsym(RTLD_DEFAULT, name));
}

struct Raised {
  PythonObject type, value, traceback;
};

int raise_again(void* pending) {
  const std::unique_ptr<Raised> raised(static_cast<Raised*>(pending));
  call_python("PyErr_Restore", raised->type, raised->value, raised->traceback);
  return -1;
}

}  // namespace

void warn(const std::string& message) {
  if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized") || !call_python<int>("Py_IsInitialized"))
    return aoti_torch_warn("warn", "fbgemm_gpu", 0, message.c_str());
  const int lock = call_python<int>("PyGILState_Ensure");
  // A registry would remember every distinct message for ever.
  const bool has_failed =
      call_python<int>("PyErr_WarnExplicit", python_exception("PyExc_UserWarning"), message.c_str(),
                       "fbgemm_gpu", 0, "fbgemm_gpu", PythonObject{}) != 0;
  const bool is_error =
      has_failed && call_python<int>("PyErr_ExceptionMatches", python_exception("PyExc_Warning"));
  if (is_error) {
    call_python("PyErr_Clear");
  } else if (has_failed) {
    // A signal's handler has raised, and Python is to meet that once the operator has returned.
    auto* raised = new Raised;
    call_python("PyErr_Fetch", &raised->type, &raised->value, &raised->traceback);
    call_python<int>("Py_AddPendingCall", raise_again, static_cast<void*>(raised));
  }
  call_python("PyGILState_Release", lock);
  require(!is_error, message);
}

}  // namespace fbgemm_gpu
