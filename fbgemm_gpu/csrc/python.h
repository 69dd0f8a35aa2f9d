// Python's stable C API, found at run time: the libraries are built for no one interpreter, and
// also run without any.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>

namespace fbgemm_gpu::python {

using Object = struct Opaque*;

template <size_t Size>
struct Name {
  constexpr Name(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size];
};

// Null without an interpreter.
template <Name Symbol>
void* find() {
  static void* const address = dlsym(RTLD_DEFAULT, Symbol.text);
  return address;
}

template <Name Function, class Result = Object, class... Arguments>
Result call(Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(find<Function>())(arguments...);
}

// Such as PyExc_Warning.
template <Name Variable>
Object global() {
  return *static_cast<Object*>(find<Variable>());
}

}  // namespace fbgemm_gpu::python
