#include "quantize/rowwise.h"

#include "fbgemm_cpu/error.h"
#include "quantize/widened.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

int64_t checked_scale_bias_bytes(const RowwiseFormat& format) {
  require(format.bits == 2 || format.bits == 4 || format.bits == 8,
          "bit_rate must be 2, 4 or 8, not ", format.bits);
  require(format.half_scale_bias || format.bits == 8, "an FP32 scale and bias need 8 bits, not ",
          format.bits);
  return format.half_scale_bias ? 4 : 8;
}

}  // namespace

int64_t RowwiseFormat::row_bytes(int64_t columns) const {
  const int64_t extra = checked_scale_bias_bytes(*this);
  require(columns >= 0 && columns % (8 / bits) == 0, "input has ", columns,
          " columns, but a bit_rate of ", bits, " needs a multiple of ", 8 / bits);
  return columns / (8 / bits) + extra;
}

int64_t RowwiseFormat::columns(int64_t bytes) const {
  const int64_t extra = checked_scale_bias_bytes(*this);
  require(bytes >= extra, "input has rows of ", bytes, " bytes, but scale and bias alone take ",
          extra);
  return (bytes - extra) * (8 / bits);
}

void quantize_rowwise(const void* input, FloatType input_type, int64_t rows, int64_t columns,
                      const float* min_max, RowwiseFormat format, uint8_t* output) {
  const int64_t packed = format.row_bytes(columns);
  const auto kernel = FBGEMM_DISPATCH(quantize_rows);
  const auto start_of = [=](int64_t row) { return row * columns; };
  parallel_widened(input, input_type, rows, columns, start_of,
                   [&](const float* values, int64_t begin, int64_t end) {
                     kernel(values, end - begin, columns, min_max ? min_max + 2 * begin : nullptr,
                            format, output + begin * packed);
                   });
}

void dequantize_rowwise(const uint8_t* input, int64_t rows, int64_t columns, RowwiseFormat format,
                        void* output, FloatType output_type) {
  const int64_t packed = format.row_bytes(columns), plain = columns * size_of(output_type);
  const auto kernel = FBGEMM_DISPATCH(dequantize_rows);
  parallel_ranges(rows, plain + packed, [&](int64_t begin, int64_t end) {
    kernel(input + begin * packed, end - begin, columns, format,
           static_cast<char*>(output) + begin * plain, output_type);
  });
}

}  // namespace fbgemm_cpu
