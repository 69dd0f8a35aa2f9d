// Runs saved programs with no Python, and saves what they return as attributes of a module.
//
//   serve RESULTS SCRIPT           calls each method of SCRIPT, which takes no arguments
//   serve RESULTS SCRIPT PACKAGE   calls an AOTInductor package on SCRIPT.inputs(), from two
//   threads
#include <ATen/Context.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <future>

// An undefined tensor cannot be saved. Python would see it as None.
c10::IValue savable(const c10::IValue& value) {
  if (!value.isTuple())
    return value.isTensor() && !value.toTensor().defined() ? c10::IValue() : value;
  std::vector<c10::IValue> items;
  for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(savable(item));
  return c10::ivalue::Tuple::create(items);
}

int main(int count, char** arguments) {
  torch::jit::Module script = torch::jit::load(arguments[2]), results("__torch__.Results");
  const auto keep = [&](const std::string& name, const c10::IValue& value) {
    results.register_attribute(name, value.type(), value);
  };
  if (count == 3) {
    for (const torch::jit::Method& method : script.get_methods()) {
      at::manual_seed(0);
      try {
        keep(method.name(), savable(method({})));
      } catch (const std::exception& error) {
        keep(method.name(), error.what());
      }
    }
  } else {
    torch::inductor::AOTIModelPackageLoader package(arguments[3]);
    const std::vector<at::Tensor> inputs = script.run_method("inputs").toTensorVector();
    const auto serve = [&] {
      for (int request = 0; request < 100; ++request) package.run(inputs);
      return package.run(inputs);
    };
    auto other = std::async(std::launch::async, serve);
    keep("first", serve());
    keep("second", other.get());
  }
  results.save(arguments[1]);
}
