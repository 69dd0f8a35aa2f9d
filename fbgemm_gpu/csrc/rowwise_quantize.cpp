#include "blocks.h"
#include "fbgemm_cpu/quantize.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::RowwiseFormat;

constexpr int64_t kFp32 = 0, kFp16 = 1, kBf16 = 5;

std::vector<int64_t> matrix_sizes(const Tensor& input) {
  if (input.dim() < 2) fail("input must be at least 2-D, but has shape ", shape_text(input));
  return sizes_of(input);
}

// A new tensor, or the given one once it is known to have these sizes.
Tensor output_of(const std::vector<int64_t>& sizes, ScalarType dtype, const Tensor* given) {
  if (!given) return empty(sizes, dtype);
  require_dtype(*given, "output", dtype);
  if (sizes_of(*given) != sizes)
    fail("output has shape ", shape_text(*given), ", not the result's");
  return *given;
}

Tensor quantize(const Tensor& strided, RowwiseFormat format, const float* min_max = nullptr,
                const Tensor* into = nullptr) {
  const FloatType type = float_type(strided, "input");
  std::vector<int64_t> sizes = matrix_sizes(strided);
  const int64_t columns = sizes.back();
  sizes.back() = format.row_bytes(columns);
  const Tensor output = output_of(sizes, ScalarType::Byte, into);
  in_blocks(strided, [&, out = data<uint8_t>(output)](const void* in, int64_t first, int64_t rows) {
    fbgemm_cpu::quantize_rowwise(in, type, rows, columns, min_max ? min_max + 2 * first : nullptr,
                                 format, out + first * sizes.back());
  });
  return output;
}

Tensor dequantize(const Tensor& strided, RowwiseFormat format, ScalarType dtype,
                  const Tensor* into = nullptr) {
  require_dtype(strided, "input", ScalarType::Byte);
  std::vector<int64_t> sizes = matrix_sizes(strided);
  sizes.back() = format.columns(sizes.back());
  const Tensor output = output_of(sizes, dtype, into);
  const FloatType type = float_type(output, "output");
  in_blocks(strided, [&, out = data<char>(output)](const void* in, int64_t first, int64_t rows) {
    fbgemm_cpu::dequantize_rowwise(as_bytes(in), rows, sizes.back(), format,
                                   out + first * sizes.back() * size_of(type), type);
  });
  return output;
}

void quantize_8bit_into(const Tensor& output, const Tensor& input) {
  InPlace target(output);
  quantize(input, {8, false, true}, nullptr, &target.dense);
  target.commit();
}

void dequantize_8bit_into(const Tensor& output, const Tensor& input, bool scale_bias_last,
                          bool fp32_scale_bias) {
  InPlace target(output);
  dequantize(input, {8, !fp32_scale_bias, scale_bias_last}, output.scalar_type(), &target.dense);
  target.commit();
}

Tensor quantize_8bit(const Tensor& input) { return quantize(input, {8, false, true}); }

Tensor quantize_nbit(const Tensor& input, int64_t bits) {
  return quantize(input, {bits, true, true});
}

Tensor quantize_nbit_within(const Tensor& input, int64_t bits, const Tensor& strided_min_max) {
  require_dims(input, "input", 2);
  float_type(strided_min_max, "rowwise_min_max");
  if (sizes_of(strided_min_max) != std::vector<int64_t>{input.size(0), 2}) {
    fail("rowwise_min_max must have shape [", input.size(0), ", 2], not ",
         shape_text(strided_min_max));
  }
  const Tensor min_max = contiguous_as(strided_min_max, ScalarType::Float);
  return quantize(input, {bits, true, true}, data<float>(min_max));
}

Tensor dequantize_8bit(const Tensor& input, int64_t output_dtype, bool scale_bias_last,
                       bool fp32_scale_bias) {
  return dequantize(input, {8, !fp32_scale_bias, scale_bias_last}, output_dtype_of(output_dtype));
}

template <int64_t OutputDtype>
Tensor dequantize_8bit_to(const Tensor& input) {
  return dequantize_8bit(input, OutputDtype, true, true);
}

Tensor dequantize_nbit(const Tensor& input, int64_t bits, int64_t output_dtype,
                       bool scale_bias_last) {
  return dequantize(input, {bits, true, scale_bias_last}, output_dtype_of(output_dtype));
}

template <int64_t OutputDtype>
Tensor dequantize_nbit_to(const Tensor& input, int64_t bits) {
  return dequantize_nbit(input, bits, OutputDtype, true);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"FloatToFused8BitRowwiseQuantized", quantize_8bit>(m);
  bind<"HalfToFused8BitRowwiseQuantized", quantize_8bit>(m);
  bind<"FloatOrHalfToFused8BitRowwiseQuantized", quantize_8bit>(m);
  bind<"FloatToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit>(m);
  bind<"HalfToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit>(m);
  bind<"FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf", quantize_nbit>(m);
  bind<"FloatOrHalfToFusedNBitRowwiseQuantizedSBHalfWithRowwiseMinMax", quantize_nbit_within>(m);
  bind<"_quantize_8bit_into", quantize_8bit_into>(m);
  bind<"_dequantize_8bit_into", dequantize_8bit_into>(m);
  bind<"Fused8BitRowwiseQuantizedToFloat", dequantize_8bit_to<kFp32>>(m);
  bind<"Fused8BitRowwiseQuantizedToHalf", dequantize_8bit_to<kFp16>>(m);
  bind<"Fused8BitRowwiseQuantizedToBfloat16", dequantize_8bit_to<kBf16>>(m);
  bind<"Fused8BitRowwiseQuantizedToFloatOrHalf", dequantize_8bit>(m);
  bind<"FusedNBitRowwiseQuantizedSBHalfToFloat", dequantize_nbit_to<kFp32>>(m);
  bind<"FusedNBitRowwiseQuantizedSBHalfToHalf", dequantize_nbit_to<kFp16>>(m);
  bind<"FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", dequantize_nbit>(m);
}

}  // namespace fbgemm_gpu
