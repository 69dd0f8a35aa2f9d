/// \file
/// Number types and array views that all kernels share.
#pragma once

#include <cstdint>

namespace fbgemm_cpu {

class StridedArray;

/// The bits of an IEEE binary16 number.
enum class Half : uint16_t {};

/// The bits of a bfloat16 number.
enum class BFloat16 : uint16_t {};

/// The element type of a floating-point array.
enum class FloatType { fp32, fp16, bf16 };

/// The size of one element, in bytes.
constexpr int64_t size_of(FloatType type) { return type == FloatType::fp32 ? 4 : 2; }

/// Calls `body` with `data` as a pointer to `float`, Half or BFloat16.
template <class Body>
[[gnu::always_inline]] inline void visit(FloatType type, void* data, Body&& body) {
  if (type == FloatType::fp32) {
    body(static_cast<float*>(data));
  } else if (type == FloatType::fp16) {
    body(static_cast<Half*>(data));
  } else {
    body(static_cast<BFloat16*>(data));
  }
}

/// The same for read-only data.
template <class Body>
[[gnu::always_inline]] inline void visit(FloatType type, const void* data, Body&& body) {
  visit(type, const_cast<void*>(data), [&]<class T>(const T* typed) { body(typed); });
}

/// A read-only, contiguous array of int32 or int64.
struct Integers {
  const void* data = nullptr;  ///< The first element.
  int64_t size = 0;            ///< The number of elements.
  bool is_64_bit = true;       ///< Whether the elements are int64.

  /// One element. Loops should use visit(), which tests the type once.
  int64_t operator[](int64_t i) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  /// Returns `body(pointer)`, the pointer having the elements' type.
  template <class Body>
  auto visit(Body&& body) const {
    return is_64_bit ? body(static_cast<const int64_t*>(data))
                     : body(static_cast<const int32_t*>(data));
  }
};

/// Integers that a kernel may write to.
struct MutableIntegers : Integers {
  /// Returns `body(pointer)`, the pointer having the elements' type.
  template <class Body>
  auto visit(Body&& body) const {
    return Integers::visit([&]<class T>(const T* typed) { return body(const_cast<T*>(typed)); });
  }
};

/// `a / b` rounded up, for `a >= 0` and `b > 0`.
constexpr int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

}  // namespace fbgemm_cpu
