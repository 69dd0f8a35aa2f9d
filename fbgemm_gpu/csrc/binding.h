// What every binding needs: registration, argument checks and allocation, on the stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/types.h"

namespace fbgemm_gpu {

using fbgemm_cpu::fail;
using fbgemm_cpu::FloatType;
using fbgemm_cpu::Integers;
using fbgemm_cpu::require;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Library = torch::stable::detail::StableLibrary;

template <size_t Size>
struct OperatorName {
  constexpr OperatorName(const char (&name)[Size]) { std::copy_n(name, Size, text); }
  char text[Size];
};

[[noreturn]] void rethrow_with_name(const char* name);

// `Function` as a kernel. Its errors reach Python as a RuntimeError naming the operator.
template <OperatorName Name, auto Function>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    using Signature = std::remove_pointer_t<decltype(Function)>;
    torch::stable::detail::boxer<Signature, Function>::boxed_fn(stack, arguments, results);
  } catch (...) {
    rethrow_with_name(Name.text);
  }
}

template <OperatorName Name, auto Function>
void bind(Library& library) {
  library.impl(Name.text, boxed<Name, Function>);
}

// Issues a Python warning, and throws if the filters make it an error. Hold no lock meanwhile.
void warn(const std::string& message);

// An uninitialized, contiguous CPU tensor. A large one asks for huge pages.
Tensor empty(std::span<const int64_t> sizes, ScalarType dtype);
inline Tensor empty(std::initializer_list<int64_t> sizes, ScalarType dtype) {
  return empty(std::span(sizes.begin(), sizes.size()), dtype);
}

// The tensor itself, or a contiguous copy. Keep the result alive while its data is in use.
Tensor contiguous(const Tensor& tensor);
Tensor contiguous_as(const Tensor& tensor, ScalarType dtype);

// Lets a kernel update a tensor of any strides: run it on `dense`, then call commit().
struct InPlace {
  explicit InPlace(const Tensor& tensor) : target(tensor), dense(fbgemm_gpu::contiguous(tensor)) {}
  void commit();

  Tensor target, dense;
};

// The first element. Throws for a tensor whose storage has been released.
void* raw_data(const Tensor& tensor);

template <class T>
T* data(const Tensor& tensor) {
  return static_cast<T*>(raw_data(tensor));
}

std::vector<int64_t> sizes_of(const Tensor& tensor);

// As Python prints them: "[2, 3]" and "torch.float32".
std::string shape_text(const Tensor& tensor);
std::string dtype_text(ScalarType dtype);

// Each of these throws an error that names the argument.
void require_dims(const Tensor& tensor, const char* name, int64_t dims);
void require_dtype(const Tensor& tensor, const char* name, ScalarType dtype);
FloatType float_type(const Tensor& tensor, const char* name);
Integers integers(const Tensor& contiguous_tensor, const char* name);

// The dtype that an `output_dtype` argument stands for: 0 FP32, 1 FP16, 5 BF16.
ScalarType output_dtype_of(int64_t code);

}  // namespace fbgemm_gpu
