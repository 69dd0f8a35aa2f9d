// The library that a C++ program loads in place of `import fbgemm_gpu`.
//
// It holds the schemas and little else, so that a new operator rebuilds it in a second.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/version.h>

#include <cstdio>

extern "C" const char* fbgemm_initialize();
extern "C" const char* fbgemm_register_without_python(const char* schemas);

namespace {

constexpr char kSchemas[] =
#include "schemas.inc"
    ;

const char* register_operators() {
  if (aoti_torch_abi_version() != TORCH_ABI_VERSION) {
    return "it was built for libtorch " TORCH_VERSION ", and this is another release";
  }
  const char* failure = fbgemm_initialize();
  return failure ? failure : fbgemm_register_without_python(kSchemas);
}

// An exception from here would end the process.
[[gnu::constructor]] void load() {
  if (const char* failure = register_operators()) {
    std::fprintf(stderr, "libfbgemm_libtorch.so registered no operators: %s\n", failure);
  }
}

}  // namespace
