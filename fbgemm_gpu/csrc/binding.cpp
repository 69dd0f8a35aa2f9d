#include "binding.h"

#include <torch/csrc/stable/ops.h>

#include "blocks.h"
#include "fbgemm_cpu/runtime.h"

namespace fbgemm_gpu {
namespace {

// Below this an output is usually recycled heap memory, which the advice would only fragment.
constexpr int64_t kHugeOutputBytes = 4 << 20;

}  // namespace

void rethrow_with_name(const char* name) {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    fail("fbgemm::", name, ": out of memory");
  } catch (const std::exception& error) {
    fail("fbgemm::", name, ": ", error.what());
  }
}

Tensor empty(std::span<const int64_t> sizes, ScalarType dtype) {
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  // A heap allocation would show in the time of a small call.
  int64_t few[8];
  std::vector<int64_t> many(sizes.size() > std::size(few) ? sizes.size() : 0);
  int64_t* strides = many.empty() ? few : many.data();
  int64_t stride = 1, bytes = aoti_torch_dtype_element_size(code);
  for (size_t i = sizes.size(); i-- > 0;) {
    require(sizes[i] >= 0, "the output would have a size of ", sizes[i]);
    strides[i] = stride;
    require(!__builtin_mul_overflow(stride, std::max<int64_t>(sizes[i], 1), &stride) &&
                !__builtin_mul_overflow(bytes, sizes[i], &bytes),
            "the output would exceed 2^63 bytes");
  }
  AtenTensorHandle handle = nullptr;
  const auto error = aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, code,
                                              aoti_torch_device_type_cpu(), -1, &handle);
  require(error == TORCH_SUCCESS, "out of memory: an output of ", bytes,
          " bytes could not be allocated");
  Tensor tensor(handle);
  if (bytes >= kHugeOutputBytes) fbgemm_cpu::advise_huge_pages(tensor.data_ptr(), bytes);
  return tensor;
}

fbgemm_cpu::StridedArray strided_array(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  return {raw_data(tensor),
          static_cast<int64_t>(tensor.element_size()),
          {sizes.data(), sizes.size()},
          {strides.data(), strides.size()}};
}

Rows::Rows(const Tensor& given, int64_t width, int64_t least_stride)
    : tensor(given), stride(width) {
  if (given.is_contiguous()) return;
  strided = std::make_shared<fbgemm_cpu::StridedArray>(strided_array(given));
  const int64_t apart = strided->row_stride(width).value_or(-1);
  if (apart >= least_stride) stride = apart, strided.reset();
}

Tensor contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  const Tensor packed = empty(sizes_of(tensor), tensor.scalar_type());
  strided_array(tensor).pack(packed.data_ptr());
  return packed;
}

Tensor contiguous_as(const Tensor& tensor, ScalarType dtype) {
  if (tensor.scalar_type() == dtype) return fbgemm_gpu::contiguous(tensor);
  Tensor converted = empty(sizes_of(tensor), dtype);
  return torch::stable::copy_(converted, tensor);
}

void InPlace::commit() {
  if (!target.is_contiguous()) torch::stable::copy_(target, dense);
}

void* raw_data(const Tensor& tensor) {
  const int64_t count = tensor.numel();
  if (count == 0) return nullptr;
  // Sharded training shrinks the storage under live tensors, so sizes alone prove nothing.
  int64_t stored = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &stored));
  int64_t reached = tensor.storage_offset() + (tensor.is_contiguous() ? count : 1);
  for (int64_t i = 0; !tensor.is_contiguous() && i < tensor.dim(); ++i) {
    reached += (tensor.size(i) - 1) * tensor.stride(i);
  }
  require(stored >= reached * static_cast<int64_t>(tensor.element_size()), "a tensor of ", count,
          " elements has only ", stored, " bytes of storage");
  return tensor.data_ptr();
}

std::vector<int64_t> sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.begin(), sizes.end()};
}

std::string shape_text(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes()) {
    text.append(text.empty() ? "" : ", ").append(std::to_string(size));
  }
  return "[" + text + "]";
}

std::string dtype_text(ScalarType dtype) {
  constexpr std::pair<ScalarType, const char*> kNames[] = {
      {ScalarType::Byte, "uint8"},    {ScalarType::Char, "int8"},
      {ScalarType::Short, "int16"},   {ScalarType::Int, "int32"},
      {ScalarType::Long, "int64"},    {ScalarType::Half, "float16"},
      {ScalarType::Float, "float32"}, {ScalarType::Double, "float64"},
      {ScalarType::Bool, "bool"},     {ScalarType::BFloat16, "bfloat16"}};
  for (const auto& [known, name] : kNames) {
    if (known == dtype) return std::string("torch.") + name;
  }
  return torch::headeronly::toString(dtype);
}

void require_dims(const Tensor& tensor, const char* name, int64_t dims) {
  if (tensor.dim() != dims) fail(name, " must be ", dims, "-D, but has shape ", shape_text(tensor));
}

void require_dtype(const Tensor& tensor, const char* name, ScalarType dtype) {
  if (tensor.scalar_type() != dtype) {
    fail(name, " must be ", dtype_text(dtype), ", not ", dtype_text(tensor.scalar_type()));
  }
}

FloatType float_type(const Tensor& tensor, const char* name) {
  const ScalarType dtype = tensor.scalar_type();
  if (dtype == ScalarType::Float) return FloatType::fp32;
  if (dtype == ScalarType::Half) return FloatType::fp16;
  if (dtype == ScalarType::BFloat16) return FloatType::bf16;
  fail(name, " must be torch.float32, torch.float16 or torch.bfloat16, not ", dtype_text(dtype));
}

Integers integers(const Tensor& contiguous_tensor, const char* name) {
  const ScalarType dtype = contiguous_tensor.scalar_type();
  if (dtype != ScalarType::Int && dtype != ScalarType::Long) {
    fail(name, " must be torch.int32 or torch.int64, not ", dtype_text(dtype));
  }
  return {raw_data(contiguous_tensor), contiguous_tensor.numel(), dtype == ScalarType::Long};
}

ScalarType output_dtype_of(int64_t code) {
  require(code == 0 || code == 1 || code == 5,
          "output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), not ", code);
  return code == 0 ? ScalarType::Float : code == 1 ? ScalarType::Half : ScalarType::BFloat16;
}

}  // namespace fbgemm_gpu
