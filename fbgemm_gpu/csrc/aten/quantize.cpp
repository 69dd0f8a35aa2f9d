// Number formats whose work is a cast, or is done by another operator's kernel.
#include <ATen/ops/empty_like.h>
#include <c10/util/accumulate.h>

#include <bit>
#include <cmath>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

Values copied_as_floats(const Tensor& input, ScalarType expected) {
  require_dtype(input, "input", {expected});
  return {at::empty(input.sizes(), at::kFloat).copy_(input)};
}

Values dequantize_bfloat16(const Tensor& input) { return copied_as_floats(input, at::kBFloat16); }
Values dequantize_msfp(const Tensor& input) { return copied_as_floats(input, at::kFloat); }

Values quantize_msfp(const Tensor& input, int64_t box, int64_t ebits, int64_t mbits, int64_t bias,
                     double least, double largest) {
  require_dims(input, "input", 2);
  require(box > 0, "bounding_box_size must be positive, not ", box);
  require(1 <= ebits && ebits <= 8, "ebits must be 1 to 8, not ", ebits);
  require(1 <= mbits && mbits <= 23, "mbits must be 1 to 23, not ", mbits);
  require(-255 <= bias && bias <= 255, "bias must be -255 to 255, not ", bias);
  require(0 < least && least < largest, "min_pos is ", least, ", outside (0, max_pos=", largest,
          ")");
  const Values result = copied_as_floats(input, at::kFloat);
  const auto exponent = [](float x) { return (std::bit_cast<int32_t>(x) >> 23 & 0xff) - 127; };
  float* x = result[0].toTensor().mutable_data_ptr<float>();
  for (int64_t left = input.numel(), columns = input.size(1); left > 0;) {
    const int64_t count = std::min(box, (left - 1) % columns + 1);
    int shared = -127;
    for (int64_t i = 0; i < count; ++i) shared = std::max(shared, exponent(x[i]));
    for (int64_t i = 0; i < count; ++i) {
      const int64_t subnormal = std::max<int64_t>(1 - bias - exponent(x[i]), 0);
      const double step = std::ldexp(1, shared - mbits + subnormal);
      x[i] = std::copysign(std::min(std::nearbyint(std::abs(x[i]) / step) * step, largest), x[i]);
    }
    x += count, left -= count;
  }
  return result;
}

Values dequantize_mixed(const Tensor& input, const Tensor& offset_tensor, int64_t code) {
  require_dtype(input, "input", {at::kByte});
  require_dims(input, "input", 2);
  const int64_t rows = input.size(0), columns = input.size(1), tables = offset_tensor.numel() - 1;
  require(0 <= tables && 8 * tables <= columns, "D_offsets has ", tables + 1,
          " entries, but rows of ", columns, " bytes allow 1 to ", columns / 8 + 1);
  const Tensor output = at::empty({rows, columns - 8 * tables}, output_dtype_of(code));
  const Ints offsets = offsets_in(offset_tensor, "D_offsets");
  require(offsets[0] == 0 && offsets.back() == columns, "D_offsets must run from 0 to ", columns,
          ", not from ", offsets[0], " to ", offsets.back());
  const Ints widths = lengths_of(offsets);
  for (const int64_t bytes : widths) {
    require(bytes >= 8, "D_offsets must be at least 8 apart, for the scale and bias");
  }
  for (int64_t t = 0; t < tables; ++t) {
    output.narrow(1, offsets[t] - 8 * t, widths[t] - 8)
        .copy_(call_for_tensor("Fused8BitRowwiseQuantizedToFloat",
                               {input.narrow(1, offsets[t], widths[t])}));
  }
  return {output};
}

Tensor only_number(const Tensor& tensor, const char* name,
                   std::initializer_list<ScalarType> dtypes) {
  require_dtype(tensor, name, dtypes);
  require(tensor.numel() == 1, name, " must have one element, not shape ", text_of(tensor.sizes()));
  return tensor;
}

Values quantize_fp8(const Tensor& input, OptionalInt rows, const OptionalTensor& bound,
                    ScalarType dtype, bool is_stochastic) {
  require(input.dim() >= 2, "input must be at least 2-D, but has shape ", text_of(input.sizes()));
  require_dtype(input, "input", {at::kFloat, at::kHalf, at::kBFloat16});
  const bool is_e4m3 = dtype == at::kFloat8_e4m3fn;
  require(is_e4m3 || dtype == at::kFloat8_e5m2,
          "output_dtype must be torch.float8_e4m3fn or torch.float8_e5m2, not ", text_of(dtype));
  const double limit = bound
                           ? only_number(*bound, "scale_ub", {at::kFloat, at::kHalf, at::kBFloat16})
                                 .item()
                                 .toDouble()
                           : INFINITY;
  require(limit > 0, "scale_ub must be positive, not ", limit);
  const Values results = call("_quantize_scaled_fp8", {input, rows, limit, dtype});
  const Tensor &codes = results[0].toTensor(), &scale = results[1].toTensor();
  if (is_stochastic) {
    Ints shape = input.sizes().vec();
    shape.back() = 1;
    const Tensor exact = input.to(at::kFloat).div(rows ? scale : scale.view(shape));
    const double largest = is_e4m3 ? 448 : 57344, tiny = is_e4m3 ? 0x1p-6 : 0x1p-14;
    const Tensor exponent = std::get<1>(exact.abs().clamp(tiny, largest).frexp());
    const Tensor step = exponent.sub(is_e4m3 ? 4 : 3).to(at::kFloat).exp2();
    const Tensor steps = exact.div(step), below = steps.floor();
    const Tensor noise = at::empty_like(exact).uniform_();
    const Tensor chosen = below.add(noise.lt(steps.sub(below))).mul(step);
    codes.copy_(chosen.masked_fill(codes.isnan(), NAN).clamp(-largest, largest));
  }
  return {Tensors{codes, scale}};
}

Values quantize_fp8_per_row(const Tensor& input, const OptionalTensor&, const OptionalTensor& bound,
                            std::optional<ScalarType> dtype, bool is_stochastic) {
  return quantize_fp8(input, {}, bound, dtype.value_or(at::kFloat8_e4m3fn), is_stochastic);
}

Values quantize_fp8_per_tensor(const Tensor& input, const OptionalTensor& used,
                               const OptionalTensor& bound, bool is_stochastic) {
  const int64_t all =
      input.dim() < 2 ? 1 : c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  const int64_t rows = used ? only_number(*used, "bs", {at::kInt, at::kLong}).item().toLong() : all;
  require(0 <= rows && rows <= all, "bs must be in [0, ", all, "], not ", rows);
  return quantize_fp8(input, rows, bound, at::kFloat8_e4m3fn, is_stochastic);
}

const Kernels quantize(Scope::everywhere,
                       {{"Bfloat16QuantizedToFloat", dequantize_bfloat16},
                        {"FloatToMSFPQuantized", quantize_msfp},
                        {"MSFPQuantizedToFloat", dequantize_msfp},
                        {"Fused8BitRowwiseQuantizedToFloatMixedDim", dequantize_mixed},
                        {"quantize_fp8_per_row", quantize_fp8_per_row},
                        {"quantize_fp8_per_tensor", quantize_fp8_per_tensor}});

}  // namespace
}  // namespace fbgemm_gpu::aten
