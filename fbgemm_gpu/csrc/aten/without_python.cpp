// What ops/_registry.py does for each operator, in a process that has no Python.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <sstream>

#include "kernel.h"

extern "C" const char* fbgemm_register_classes();
extern "C" void fbgemm_add_list_copier(const char* name);

namespace fbgemm_gpu::aten {
namespace {

void refuse(const c10::OperatorHandle& op, Values*) {
  fail(op.schema().name(), " runs only in Python, after `import fbgemm_gpu`");
}

bool is_list_of_tensors(const c10::Argument& argument) {
  const std::string type = argument.type()->str();
  return type.starts_with("Tensor") && type.find("[]") != std::string::npos;
}

void declare(const char* schemas) {
  using enum c10::DispatchKey;
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "fbgemm", {}, __FILE__, __LINE__);
  register_kernels(Scope::without_python);
  std::istringstream lines(schemas);
  for (std::string line; std::getline(lines, line);) {
    const bool hides_writes = line.ends_with("-> ()") && line.find('!') == std::string::npos;
    using enum c10::AliasAnalysisKind;
    library.def(torch::schema(line.c_str(), hides_writes ? CONSERVATIVE : FROM_SCHEMA));
    const std::string name = line.substr(0, line.find('('));
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    if (!op.hasKernelForDispatchKey(CPU) &&
        !op.hasKernelForDispatchKey(CompositeExplicitAutograd)) {
      library.impl(name.c_str(), CompositeExplicitAutograd,
                   torch::CppFunction::makeFromBoxedFunction<refuse>());
    }
    if (std::ranges::any_of(op.schema().arguments(), is_list_of_tensors)) {
      fbgemm_add_list_copier(name.c_str());
    }
    // Gradients are declared in Python, so here a backward pass raises.
    library.impl(name.c_str(), Autograd, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace
}  // namespace fbgemm_gpu::aten

#pragma GCC visibility push(default)
extern "C" {

void fbgemm_register_kernels() {
  fbgemm_gpu::aten::register_kernels(fbgemm_gpu::aten::Scope::everywhere);
}

// Takes one schema to a line. Returns null, or why it failed.
const char* fbgemm_register_without_python(const char* schemas) {
  // Python has been here, and has declared them all.
  if (c10::Dispatcher::singleton().findSchema({"fbgemm::_tbe_lookup", ""})) return nullptr;
  if (const char* failure = fbgemm_register_classes()) return failure;
  try {
    fbgemm_register_kernels();
    fbgemm_gpu::aten::declare(schemas);
    return nullptr;
  } catch (const c10::Error& error) {
    static const std::string failure = error.what_without_backtrace();
    return failure.c_str();
  }
}
}
#pragma GCC visibility pop
