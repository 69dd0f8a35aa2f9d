#include "kernel.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cstring>
#include <map>

namespace fbgemm_gpu::aten {
namespace {

// Runs a kernel below autograd, and makes its errors name the operator.
class Boxed : public c10::OperatorKernel {
 public:
  explicit Boxed(Kernel kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Values* stack) const {
    const auto first = stack->end() - op.schema().arguments().size();
    const Values arguments(std::make_move_iterator(first), std::make_move_iterator(stack->end()));
    stack->erase(first, stack->end());
    try {
      const at::AutoDispatchBelowAutograd guard;
      for (IValue& result : kernel_(arguments)) stack->push_back(std::move(result));
    } catch (const c10::Error& error) {
      fail_in(op, error.what_without_backtrace());
    } catch (const std::bad_alloc&) {
      fail_in(op, "out of memory");
    } catch (const std::exception& error) {
      fail_in(op, error.what());
    }
  }

 private:
  [[noreturn]] static void fail_in(const c10::OperatorHandle& op, std::string_view message) {
    if (message.starts_with("fbgemm::")) message.remove_prefix(message.find(": ") + 2);
    fail(op.schema().name(), ": ", message);
  }

  Kernel kernel_;
};

std::map<std::string, Kernel>& kernels_of(Scope scope) {
  static std::map<std::string, Kernel> kernels[2];
  return kernels[static_cast<int>(scope)];
}

}  // namespace

void add_kernel(Scope scope, const char* name, Kernel kernel) {
  kernels_of(scope).emplace(name, std::move(kernel));
}

Kernel kernel_without_python(const char* name) {
  return kernels_of(Scope::without_python).at(name);
}

void register_kernels(Scope scope) {
  // Some composites take no tensor, and so have no device.
  const auto key = scope == Scope::everywhere ? c10::DispatchKey::CPU
                                              : c10::DispatchKey::CompositeExplicitAutograd;
  // Never destroyed: at exit, Python has already withdrawn the operators.
  auto* library = new torch::Library(torch::Library::IMPL, "fbgemm", key, __FILE__, __LINE__);
  for (const auto& [name, kernel] : kernels_of(scope)) {
    library->impl(name.c_str(),
                  torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(kernel)));
  }
}

Values call(const char* name, Values arguments) {
  const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(("fbgemm::" + std::string(name)).c_str(), "");
  const auto& expected = op.schema().arguments();
  while (arguments.size() < expected.size()) {
    arguments.push_back(expected[arguments.size()].default_value().value());
  }
  op.callBoxed(arguments);
  return arguments;
}

std::string text_of(at::IntArrayRef values) { return c10::str(values); }

std::string text_of(ScalarType dtype) {
  return "torch." + std::string(c10::getDtypeNames(dtype).first);
}

void require_dims(const Tensor& tensor, const std::string& name, int64_t dims) {
  if (tensor.dim() == dims) return;
  fail(name, " must be ", dims, "-D, but has shape ", text_of(tensor.sizes()));
}

void require_rows(const Tensor& tensor, const std::string& name) {
  require(tensor.dim() > 0, name, " must be at least 1-D, but has shape []");
}

void require_dtype(const Tensor& tensor, const std::string& name,
                   std::initializer_list<ScalarType> allowed) {
  if (std::ranges::count(allowed, tensor.scalar_type())) return;
  std::string list;
  for (const ScalarType& dtype : allowed) {
    list += (list.empty() ? "" : &dtype + 1 == allowed.end() ? " or " : ", ") + text_of(dtype);
  }
  fail(name, " must be ", list, ", not ", text_of(tensor.scalar_type()));
}

void require_size(int64_t actual, const std::string& what, int64_t expected, const char* of) {
  require(actual == expected, what, " is ", actual, ", but must equal ", of, ", ", expected);
}

void require_not_negative(int64_t value, const char* name) {
  require(value >= 0, name, " is ", value, ", but must not be negative");
}

ScalarType output_dtype_of(int64_t code) {
  require(code == 0 || code == 1 || code == 5,
          "output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), not ", code);
  return code == 0 ? at::kFloat : code == 1 ? at::kHalf : at::kBFloat16;
}

Ints numbers(const Tensor& tensor, const std::string& name) {
  if (!at::isIntegralType(tensor.scalar_type(), false)) {
    fail(name, " must hold integers, not ", text_of(tensor.scalar_type()));
  }
  // PyTorch's copy trusts the sizes, and sharded training shrinks the storage under live tensors.
  require(tensor.numel() == 0 || tensor.storage().nbytes() > 0, name, " has no storage");
  const Tensor wide = tensor.to(at::kLong).contiguous();
  const int64_t* first = wide.const_data_ptr<int64_t>();
  return {first, first + wide.numel()};
}

Ints integers(const Tensor& tensor, const std::string& name) {
  require_dtype(tensor, name, {at::kInt, at::kLong});
  return numbers(tensor, name);
}

Ints indices_of(const Tensor& tensor, const std::string& name, int64_t size) {
  Ints indices = integers(tensor, name);
  for (size_t i = 0; i < indices.size(); ++i) {
    require(indices[i] >= 0 && indices[i] < size, name, "[", i, "] is ", indices[i],
            ", outside [0, ", size, ")");
  }
  return indices;
}

void check_offsets(const Ints& offsets, const std::string& name, int64_t size,
                   const std::string& of) {
  if (offsets.empty()) return;
  require(offsets[0] >= 0, name, "[0] is ", offsets[0], ", but must not be negative");
  for (size_t i = 1; i < offsets.size(); ++i) {
    require(offsets[i] >= offsets[i - 1], name, " must not decrease, but ", name, "[", i, "] is ",
            offsets[i], " after ", offsets[i - 1]);
  }
  require(offsets.back() <= size, name, " ends at ", offsets.back(), ", but ", of, " holds only ",
          size);
}

Ints offsets_in(const Tensor& tensor, const std::string& name, int64_t size,
                const std::string& of) {
  Ints offsets = integers(tensor, name);
  check_offsets(offsets, name, size, of);
  return offsets;
}

Ints feature_bounds(const Tensor& tensor, int64_t features, int64_t size) {
  const Ints offsets = integers(tensor, "offsets");
  const int64_t bags = std::ssize(offsets) - 1;
  require(bags >= 0 && (features ? bags % features : bags) == 0, "offsets has ", offsets.size(),
          " elements, but must have a multiple of ", features, ", plus 1");
  Ints bounds = {offsets[0]};
  for (int64_t f = 1; f <= features; ++f) bounds.push_back(offsets[f * (bags / features)]);
  check_offsets(bounds, "offsets[::B]", size, "indices");
  return bounds;
}

Tensor tensor_of(const Ints& values, ScalarType dtype) {
  const Tensor tensor = at::empty({std::ssize(values)}, at::kLong);
  std::ranges::copy(values, tensor.mutable_data_ptr<int64_t>());
  return tensor.to(dtype);
}

Ints lengths_of(const Ints& offsets) {
  Ints lengths;
  for (size_t i = 1; i < offsets.size(); ++i) lengths.push_back(offsets[i] - offsets[i - 1]);
  return lengths;
}

Ints offsets_of(const Ints& lengths) {
  Ints offsets = {0};
  for (const int64_t length : lengths) offsets.push_back(wrapping_sum(offsets.back(), length));
  return offsets;
}

Ints dims_of(const Tensor& column_offsets, int64_t features) {
  const Ints dims = lengths_of(offsets_in(column_offsets, "D_offsets"));
  require(std::ssize(dims) == features, "D_offsets has ", dims.size() + 1,
          " entries, but there are ", features, " features");
  if (features == 0 || std::ranges::min(dims) == 0) {
    fail("D_offsets must rise at each feature, but its steps are ", text_of(dims));
  }
  return dims;
}

int64_t padded_row_bytes(int64_t format, int64_t dim, int64_t alignment) {
  constexpr int kBits[] = {32, 16, 8, 4, 2, 16, 8, 0, 8, 8};
  require(format >= 0 && format < std::ssize(kBits) && kBits[format],
          "a row format's code is 0 to 6, 8 or 9, not ", format);
  require(alignment >= 1, "row_alignment must be 1 or more, not ", alignment);
  require(dim < int64_t{1} << 56 && alignment < int64_t{1} << 62, "rows of ", dim,
          " columns, aligned to ", alignment, " bytes, are too long");
  const int64_t bytes = (dim * kBits[format] + 7) / 8 + (format >= 2 && format <= 4 ? 4 : 0);
  return (bytes + alignment - 1) / alignment * alignment;
}

}  // namespace fbgemm_gpu::aten
