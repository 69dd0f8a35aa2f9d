// FP8 products decode a block of weights at a time, and run the float kernels on it.
#include "gemm/fp8.h"

#include <cstring>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/fp8.h"
#include "gemm/product.h"
#include "quantize/affine.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

void check_fp8(const ConstMatrix& codes, const char* name) {
  check_matrix(codes, name);
  require(is_fp8(codes.type), name, " must be float8_e4m3fn or float8_e5m2, not ",
          name_of(codes.type));
}

// A checked ScaledFp8. Scales that span whole rows wait for the epilogue, so that sums are of exact
// products. The others go into the decoded values.
struct Operand {
  Operand(const ScaledFp8& given, const char* name, const char* prefix)
      : codes(given.codes),
        scales(given.scales),
        block_rows(given.block_rows ? given.block_rows : INT64_MAX),
        block_columns(given.block_columns ? given.block_columns : INT64_MAX) {
    check_fp8(codes, name);
    require(block_rows > 0 && block_columns > 0, "the blocks of ", name, " cannot be [", block_rows,
            ", ", block_columns, "]");
    grid_columns = given.block_columns ? divide_up(codes.columns, block_columns) : 1;
    const int64_t wanted =
        (given.block_rows ? divide_up(codes.rows, block_rows) : 1) * grid_columns;
    require(std::ssize(scales) == wanted, prefix, "scale must have ", wanted, " entries, not ",
            scales.size());
    for (const float scale : scales) check_quantization({scale}, {}, prefix);
  }

  bool has_blocks() const { return grid_columns != 1; }
  float row_scale(int64_t row) const { return has_blocks() ? 1 : scales[row / block_rows]; }
  const float* scales_of(int64_t row) const {
    return scales.data() + row / block_rows * grid_columns;
  }

  ConstMatrix codes;
  std::span<const float> scales;
  int64_t block_rows, block_columns, grid_columns;
};

class Fp8Product final : public Product {
 public:
  Fp8Product(const Operand& x, const Operand& w, const Epilogue& results)
      : Product(results), x_(x), w_(w) {
    // BF16 holds any FP8 number exactly, and some processors multiply it twice as fast.
    kernel = FBGEMM_DISPATCH(float_kernel)(WeightFormat::bf16, ElementType::bf16);
    paired_ = kernel.form == InputForm::bf16 && !x.has_blocks() && !w.has_blocks();
    if (!paired_) kernel = FBGEMM_DISPATCH(expanded_kernel)();
    rows = x.codes.rows;
    columns = w.codes.rows;
    lines = 4 * divide_up(x.codes.columns, paired_ ? 8 : 4);
    expanded_lines = kExpandedLines;
    row_bytes = padded_stride(4 * lines);
  }

 private:
  InputRows prepare(int64_t, int64_t first, int count, char* buffer, RowTerms* terms) const final {
    const int64_t inputs = x_.codes.columns, bytes = inputs * (paired_ ? 2 : 4);
    const Scratch<float> spare(paired_ ? inputs : 0);
    const DenseBlock codes(x_.codes, first, count, 0, inputs);
    for (int64_t i = 0, row = first; i < count; ++i, ++row) {
      char* to = buffer + i * row_bytes;
      float* values = paired_ ? spare.data() : reinterpret_cast<float*>(to);
      for (int64_t at = 0, block = 0; at < inputs; ++block) {
        const int64_t size = std::min(x_.block_columns, inputs - at);
        const float scale = x_.has_blocks() ? x_.scales_of(row)[block] : 1;
        FBGEMM_DISPATCH(decode_run)(codes.at(i, at), codes.type, size, {{scale}}, values + at);
        at += size;
      }
      if (paired_) FBGEMM_DISPATCH(encode_run)(values, inputs, {}, {}, to, ElementType::bf16);
      std::memset(to + bytes, 0, 4 * lines - bytes);
      terms[i] = {x_.row_scale(row)};
    }
    return {buffer, row_bytes};
  }

  void expand(int64_t first_panel, int panels, int64_t first_line, int64_t count,
              float* to) const final {
    const ConstMatrix& codes = w_.codes;
    const int64_t first = first_line * (paired_ ? 2 : 1);
    for (int panel = 0; panel < panels; ++panel, to += count * kPanelColumns) {
      const int64_t row = (first_panel + panel) * kPanelColumns;
      const DenseBlock part(codes, row, std::min<int64_t>(kPanelColumns, codes.rows - row), first,
                            std::min(count * (paired_ ? 2 : 1), codes.columns - first));
      FBGEMM_DISPATCH(expand_fp8)(part, paired_, count, to);
      if (w_.has_blocks()) scale_panel(row, first, std::min(first + count, codes.columns), to);
    }
  }

  void scale_panel(int64_t row, int64_t begin, int64_t end, float* line) const {
    for (int64_t block = begin / w_.block_columns; begin < end; ++block) {
      float scales[kPanelColumns];
      for (int i = 0; i < kPanelColumns; ++i) {
        scales[i] = w_.scales_of(std::min(row + i, columns - 1))[block];
      }
      for (const int64_t stop = std::min(end, (block + 1) * w_.block_columns); begin < stop;
           ++begin) {
        for (const float scale : scales) *line++ *= scale;
      }
    }
  }

  const Operand &x_, &w_;
  bool paired_;
};

}  // namespace

void gemm_fp8(const ScaledFp8& given_x, const ScaledFp8& given_w, Matrix output,
              std::span<const float> bias) {
  const Operand x(given_x, "XQ", "x_"), w(given_w, "WQ", "w_");
  require(x.codes.columns == w.codes.columns, "XQ has ", x.codes.columns, " columns, but WQ has ",
          w.codes.columns);
  check_floats(output, "output");
  check_shape(output, "output", x.codes.rows, w.codes.rows);
  require(bias.empty() || std::ssize(bias) == output.columns, "bias must have ", output.columns,
          " entries, not ", bias.size());
  const Scratch<float> scales(output.columns);
  for (int64_t i = 0; i < output.columns; ++i) scales[i] = w.row_scale(i);
  const float* first_bias = bias.empty() ? nullptr : bias.data();
  Fp8Product(x, w, {.output = output, .scales = scales.data(), .bias = first_bias}).run();
}

}  // namespace fbgemm_cpu
