#include "fbgemm_cpu/float_formats.h"

#include "blocks.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::Fp8Format;
using fbgemm_cpu::Mx4Format;
using fbgemm_cpu::Mx4Rounding;

int64_t columns_in(const Tensor& input) {
  require(input.dim() > 0, "input must be at least 1-D, but has shape []");
  return input.sizes().back();
}

Tensor with_columns(const Tensor& input, int64_t columns, ScalarType dtype) {
  std::vector<int64_t> sizes = sizes_of(input);
  sizes.back() = columns;
  return empty(sizes, dtype);
}

// Calls body(input, count, output) on runs of elements.
template <class Body>
Tensor elementwise(const Tensor& input, ScalarType dtype, Body body) {
  const Tensor output = empty(sizes_of(input), dtype);
  const int64_t size = output.element_size();
  in_blocks<false>(input,
                   [&, out = data<uint8_t>(output)](const void* in, int64_t first, int64_t count) {
                     body(in, count, out + first * size);
                   });
  return output;
}

Tensor quantize_hfp8(const Tensor& input, int64_t ebits, int64_t bias, double max_pos) {
  const FloatType type = float_type(input, "input");
  return elementwise(input, ScalarType::Byte, [&](const void* in, int64_t count, uint8_t* out) {
    fbgemm_cpu::quantize_hfp8(in, type, count, {ebits, bias}, max_pos, out);
  });
}

Tensor dequantize_hfp8(const Tensor& input, int64_t ebits, int64_t bias) {
  require_dtype(input, "input", ScalarType::Byte);
  return elementwise(input, ScalarType::Float, [&](const void* in, int64_t count, void* out) {
    fbgemm_cpu::dequantize_hfp8(as_bytes(in), count, {ebits, bias}, static_cast<float*>(out));
  });
}

Tensor widened(const Tensor& input) {
  const bool is_wide = float_type(input, "input") == FloatType::fp32;
  return is_wide ? input : contiguous_as(input, ScalarType::Float);
}

FloatType type_of_output(ScalarType dtype) {
  if (dtype == ScalarType::Float) return FloatType::fp32;
  return dtype == ScalarType::Half ? FloatType::fp16 : FloatType::bf16;
}

Tensor quantize_bfloat16(const Tensor& input) {
  return elementwise(widened(input), ScalarType::BFloat16,
                     [](const void* in, int64_t count, void* out) {
                       fbgemm_cpu::quantize_bfloat16(static_cast<const float*>(in), count,
                                                     static_cast<fbgemm_cpu::BFloat16*>(out));
                     });
}

Tensor saturating_cast(const Tensor& input, int64_t output_dtype) {
  const ScalarType dtype = output_dtype_of(output_dtype);
  return elementwise(widened(input), dtype, [&](const void* in, int64_t count, void* out) {
    fbgemm_cpu::saturating_cast(static_cast<const float*>(in), count, out, type_of_output(dtype));
  });
}

Tensor quantize_fp8(const Tensor& input, Fp8Format format) {
  const FloatType type = float_type(input, "input");
  const int64_t columns = columns_in(input), bytes = format.row_bytes(columns);
  const Tensor output = with_columns(input, bytes, ScalarType::Byte);
  in_blocks(input, [&, out = data<uint8_t>(output)](const void* in, int64_t first, int64_t rows) {
    fbgemm_cpu::quantize_fp8(in, type, rows, columns, format, out + first * bytes);
  });
  return output;
}

// The first block finds the width of the output.
Tensor dequantize_fp8(const Tensor& input, Fp8Format format, int64_t hint, int64_t output_dtype) {
  require_dtype(input, "input", ScalarType::Byte);
  const ScalarType dtype = output_dtype_of(output_dtype);
  const FloatType type = type_of_output(dtype);
  const int64_t bytes = columns_in(input);
  std::optional<Tensor> output;
  char* out = nullptr;
  int64_t width = 0;
  in_blocks(input, [&](const void* in, int64_t first, int64_t rows) {
    const auto place = [&](int64_t columns) {
      if (first == 0) {
        require(hint < 0 || hint == columns || rows == 0, "output_last_dim is ", hint,
                ", but the true size is ", columns);
        out = data<char>(output.emplace(with_columns(input, hint < 0 ? columns : hint, dtype)));
        width = columns;
      }
      require(columns == width, "input has rows of both ", std::min(columns, width), " and ",
              std::max(columns, width), " values");
      return out + first * width * size_of(type);
    };
    fbgemm_cpu::dequantize_fp8(as_bytes(in), rows, bytes, format, std::cref(place), type);
  });
  return *output;
}

Tensor quantize_fp8_rows(const Tensor& input, bool forward) {
  return quantize_fp8(input, {forward, false, 0});
}

Tensor dequantize_fp8_rows(const Tensor& input, bool forward, int64_t output_dtype) {
  return dequantize_fp8(input, {forward, false, 0}, -1, output_dtype);
}

Tensor quantize_fp8_padded(const Tensor& input, bool forward, int64_t row_dim) {
  return quantize_fp8(input, {forward, true, row_dim});
}

Tensor dequantize_fp8_padded(const Tensor& input, bool forward, int64_t row_dim,
                             int64_t output_last_dim, int64_t output_dtype) {
  return dequantize_fp8(input, {forward, true, row_dim}, output_last_dim, output_dtype);
}

Tensor quantize_mx4(const Tensor& input, int64_t group_size, int64_t ebits, int64_t mode,
                    std::optional<Tensor> noise) {
  const FloatType type = float_type(input, "input");
  const Mx4Format format = {group_size, ebits};
  const int64_t columns = columns_in(input), bytes = format.row_bytes(columns);
  const Tensor output = with_columns(input, bytes, ScalarType::Byte);
  const int32_t* draws = nullptr;
  if (Mx4Rounding(mode) == Mx4Rounding::stochastic) {
    const int64_t groups = rows_in(input) * format.groups(columns);
    require(noise && noise->scalar_type() == ScalarType::Int && noise->numel() == groups,
            "noise must hold an int32 for each of ", groups, " groups");
    draws = data<int32_t>(*(noise = contiguous(*noise)));
  }
  in_blocks(input, [&, out = data<uint8_t>(output)](const void* in, int64_t first, int64_t rows) {
    fbgemm_cpu::quantize_mx4(in, type, rows, columns, format, Mx4Rounding(mode),
                             draws ? draws + first * format.groups(columns) : nullptr,
                             out + first * bytes);
  });
  return output;
}

Tensor dequantize_mx4(const Tensor& input, int64_t group_size, int64_t ebits,
                      int64_t output_dtype) {
  require_dtype(input, "input", ScalarType::Byte);
  const Mx4Format format = {group_size, ebits};
  const int64_t bytes = columns_in(input), columns = format.columns(bytes);
  const Tensor output = with_columns(input, columns, output_dtype_of(output_dtype));
  const FloatType type = float_type(output, "output");
  in_blocks(input, [&, out = data<char>(output)](const void* in, int64_t first, int64_t rows) {
    fbgemm_cpu::dequantize_mx4(as_bytes(in), rows * bytes, format,
                               out + first * columns * size_of(type), type);
  });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"FloatToHFP8Quantized", quantize_hfp8>(m);
  bind<"HFP8QuantizedToFloat", dequantize_hfp8>(m);
  bind<"FloatToBfloat16Quantized", quantize_bfloat16>(m);
  bind<"_saturating_cast", saturating_cast>(m);
  bind<"FloatToFP8RowwiseQuantized", quantize_fp8_rows>(m);
  bind<"FP8RowwiseQuantizedToFloat", dequantize_fp8_rows>(m);
  bind<"FloatToPaddedFP8RowwiseQuantized", quantize_fp8_padded>(m);
  bind<"PaddedFP8RowwiseQuantizedToFloat", dequantize_fp8_padded>(m);
  bind<"_quantize_mx4", quantize_mx4>(m);
  bind<"_dequantize_mx4", dequantize_mx4>(m);
}

}  // namespace fbgemm_gpu
