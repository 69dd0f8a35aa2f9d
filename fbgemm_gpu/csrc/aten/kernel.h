// What kernels on PyTorch's own ABI need: registration, calls to other operators, and checks.
//
// These kernels serve operators that are rarely hot, so that no call has to enter Python. They are
// boxed by hand, since PyTorch's templates take a third of a second to compile for each signature.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "fbgemm_cpu/error.h"

namespace fbgemm_gpu::aten {

using at::ScalarType;
using at::Tensor;
using c10::IValue;
using fbgemm_cpu::fail;
using Ints = std::vector<int64_t>;
using OptionalInt = std::optional<int64_t>;
using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
// An operator's arguments or results, in the order of its schema.
using Values = std::vector<IValue>;
using Kernel = std::function<Values(const Values&)>;

// Unlike fbgemm_cpu's, this one copies no string unless it fails.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// `function` takes the operator's first arguments; those that it leaves out are hints.
template <class... Parameters>
Kernel kernel_of(Values (*function)(Parameters...)) {
  return [function](const Values& values) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return function(values[I].template to<std::decay_t<Parameters>>()...);
    }(std::index_sequence_for<Parameters...>{});
  };
}

// Where Python is present, it supplies the composites, which compilers and autograd see through.
enum class Scope { everywhere, without_python };

void add_kernel(Scope scope, const char* name, Kernel kernel);
void register_kernels(Scope scope);
Kernel kernel_without_python(const char* name);

// A static one of these lists a file's kernels, which register_kernels() later hands to PyTorch.
struct Kernels {
  struct Entry {
    template <class... Parameters>
    Entry(const char* op, Values (*function)(Parameters...))
        : name(op), kernel(kernel_of(function)) {}
    Entry(const char* op, Values (*function)(const Values&)) : name(op), kernel(function) {}
    Entry(const char* op, Kernel function) : name(op), kernel(std::move(function)) {}
    const char* name;
    Kernel kernel;
  };
  Kernels(Scope scope, std::initializer_list<Entry> entries) {
    for (const Entry& entry : entries) add_kernel(scope, entry.name, entry.kernel);
  }
};

// Calls an operator of fbgemm. Arguments that are left out take their defaults.
Values call(const char* name, Values arguments);
inline Tensor call_for_tensor(const char* name, Values arguments) {
  return call(name, std::move(arguments))[0].toTensor();
}

// As Python prints them: "[2, 3]" and "torch.float32".
std::string text_of(at::IntArrayRef numbers);
std::string text_of(ScalarType dtype);

// Each of these throws an error that names the argument, as its twin in ops/ does.
void require_dims(const Tensor& tensor, const std::string& name, int64_t dims);
void require_rows(const Tensor& tensor, const std::string& name);
void require_dtype(const Tensor& tensor, const std::string& name,
                   std::initializer_list<ScalarType> allowed);
void require_size(int64_t actual, const std::string& what, int64_t expected, const char* of);
void require_not_negative(int64_t value, const char* name);
ScalarType output_dtype_of(int64_t code);

// The elements of an int32 or int64 tensor, read flat.
Ints integers(const Tensor& tensor, const std::string& name);
// The same, of any integer type.
Ints numbers(const Tensor& tensor, const std::string& name);
// The same, each within [0, size).
Ints indices_of(const Tensor& tensor, const std::string& name, int64_t size);
// The same, never falling, and within the `size` elements of `of`.
Ints offsets_in(const Tensor& tensor, const std::string& name, int64_t size = INT64_MAX,
                const std::string& of = "values");
void check_offsets(const Ints& offsets, const std::string& name, int64_t size = INT64_MAX,
                   const std::string& of = "values");

// Where each feature's bags start among `size` indices, then where the last one's end.
Ints feature_bounds(const Tensor& offsets, int64_t features, int64_t size);

Tensor tensor_of(const Ints& values, ScalarType dtype = ScalarType::Long);
Ints lengths_of(const Ints& offsets);
Ints offsets_of(const Ints& lengths);

// Sums that wrap, as PyTorch's do.
inline int64_t wrapping_sum(int64_t a, int64_t b) { return uint64_t(a) + uint64_t(b); }

// FBGEMM's description of tables that share flat buffers.
Ints dims_of(const Tensor& column_offsets, int64_t features);
int64_t padded_row_bytes(int64_t format, int64_t dim, int64_t alignment);

}  // namespace fbgemm_gpu::aten
