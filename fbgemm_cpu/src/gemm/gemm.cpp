// A product whose input is a matrix.
#include <cstring>

#include "fbgemm_cpu/error.h"
#include "gemm/packed_product.h"
#include "quantize/affine.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

class MatrixProduct final : public PackedProduct {
 public:
  MatrixProduct(const ConstMatrix& input, const PackedWeights& given, const Matrix& output,
                const GemmOptions& settings)
      : PackedProduct(input.type, given, output, settings), input_(input) {}

 private:
  InputRows prepare(int64_t, int64_t first, int count, char* buffer, RowTerms* terms) const final {
    const bool in_place = is_in_kernel_form();
    const Scratch<float> floats(in_place ? 0 : layout.padded_inputs);
    const Scratch<uint8_t> codes(in_place ? 0 : layout.padded_inputs);
    for (int i = 0; i < count; ++i) {
      const void* row = input_.at(first + i);
      char* to = buffer + i * row_bytes;
      if (!epilogue.code_sums) {
        terms[i] = {};
        if (!in_place) prepare_floats(row, floats.data(), to);
      } else if (in_place) {
        prepare_codes(static_cast<const uint8_t*>(row), options.input, to, terms[i]);
      } else {
        auto* own = kernel.form == InputForm::bytes ? reinterpret_cast<uint8_t*>(to) : codes.data();
        if (!options.dynamic) copy_padded(row, own);
        const Quantization quantization =
            options.dynamic ? quantize_row(row, floats.data(), own) : options.input;
        prepare_codes(own, quantization, to, terms[i]);
      }
    }
    if (!in_place) return {buffer, row_bytes};
    return {static_cast<const char*>(input_.at(first)), input_.stride * size_of(input_.type)};
  }

  bool is_in_kernel_form() const {
    // AMX needs rows that begin on cache lines, and that do not evict each other.
    return input_.columns == layout.padded_inputs && kernel.row_step == 1 &&
           ((kernel.form == InputForm::bytes && input_.type == ElementType::uint8) ||
            (kernel.form == InputForm::floats && input_.type == ElementType::fp32 &&
             !options.dynamic) ||
            (kernel.form == InputForm::bf16 && input_.type == ElementType::bf16));
  }

  void copy_padded(const void* row, void* to) const {
    const int64_t size = size_of(input_.type), bytes = input_.columns * size;
    if (bytes > 0) std::memcpy(to, row, bytes);
    std::memset(static_cast<char*>(to) + bytes, 0, layout.padded_inputs * size - bytes);
  }

  void prepare_floats(const void* row, float* spare, char* to) const {
    ElementType type = input_.type;
    const bool is_paired = kernel.form == InputForm::bf16;
    if (options.dynamic && type != ElementType::bf16) {
      // Of the buffer of floats and the row, the one that is not read takes the rounded values.
      float* const buffers[] = {spare, reinterpret_cast<float*>(to)};
      const float* values = as_floats(row, type, input_.columns, buffers[!is_paired]);
      auto* rounded = reinterpret_cast<BFloat16*>(buffers[is_paired]);
      FBGEMM_DISPATCH(encode_run)(values, input_.columns, {}, {}, rounded, ElementType::bf16);
      std::fill(rounded + input_.columns, rounded + layout.padded_inputs, BFloat16{});
      if (is_paired) return;
      row = rounded, type = ElementType::bf16;
    }
    if (is_paired) return copy_padded(row, to);
    const bool nibbles = kernel.form == InputForm::nibbles;
    float* values = nibbles ? spare : reinterpret_cast<float*>(to);
    FBGEMM_DISPATCH(decode_run)(row, type, input_.columns, {}, values);
    std::fill(values + input_.columns, values + layout.padded_inputs, 0.0f);
    if (nibbles) {
      FBGEMM_DISPATCH(reform_for_nibbles)(values, layout.padded_inputs, packed.shape().group_size,
                                          reinterpret_cast<float*>(to));
    }
  }

  // A row that is not finite gets a scale of NaN, which reaches all of its results.
  Quantization quantize_row(const void* row, float* spare, uint8_t* to) const {
    constexpr CodeRange kCodes = {0, 255};
    const float* values = as_floats(row, input_.type, input_.columns, spare);
    const ValueRange range = FBGEMM_DISPATCH(range_with_zero)(values, input_.columns);
    const Quantization chosen = std::isfinite(range.low) && std::isfinite(range.high)
                                    ? asymmetric_quantization(range, kCodes)
                                    : Quantization{NAN, 0};
    FBGEMM_DISPATCH(encode_run)(values, input_.columns, {chosen}, kCodes, to, ElementType::uint8);
    for (int64_t i = input_.columns; i < layout.padded_inputs; ++i) to[i] = 0;
    return chosen;
  }

  const ConstMatrix input_;
};

}  // namespace

void gemm(ConstMatrix input, const PackedWeights& weights, Matrix output,
          const GemmOptions& options) {
  check_matrix(input, "input");
  require(input.columns == weights.shape().inputs, "input has ", input.columns,
          " columns, but the weights take ", weights.shape().inputs);
  check_shape(output, "output", input.rows, weights.shape().outputs);
  MatrixProduct(input, weights, output, options).run();
}

}  // namespace fbgemm_cpu
