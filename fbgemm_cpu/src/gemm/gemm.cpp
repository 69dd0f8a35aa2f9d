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
    const DenseBlock given(input_, first, count, 0, input_.columns);
    if (options.dynamic && epilogue.code_sums) return prepare_dynamic(given, buffer, terms);
    const Scratch<float> floats(in_place ? 0 : layout.padded_inputs);
    const Scratch<uint8_t> codes(in_place ? 0 : layout.padded_inputs);
    for (int i = 0; i < count; ++i) {
      const void* row = given.at(i);
      char* to = buffer + i * row_bytes;
      if (!epilogue.code_sums) {
        terms[i] = {};
        if (!in_place) prepare_floats(row, floats.data(), to);
      } else if (in_place) {
        prepare_codes(static_cast<const uint8_t*>(row), options.input, to, terms[i]);
      } else {
        auto* own = kernel.form == InputForm::bytes ? reinterpret_cast<uint8_t*>(to) : codes.data();
        copy_padded(row, own);
        prepare_codes(own, options.input, to, terms[i]);
      }
    }
    if (!in_place) return {buffer, row_bytes};
    return {static_cast<const char*>(given.data), input_.stride * size_of(input_.type)};
  }

  bool is_in_kernel_form() const {
    // AMX needs rows that begin on cache lines, and that do not evict each other.
    return !input_.strided && input_.columns == layout.padded_inputs && kernel.row_step == 1 &&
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
  InputRows prepare_dynamic(const ConstMatrix& given, char* buffer, RowTerms* terms) const {
    // Short rows go a few at a time, so that one's divisions hide behind the next one's work.
    constexpr int kMostRows = 8;
    const int64_t columns = input_.columns;
    const int count = given.rows, together = columns <= 512 ? kMostRows : 1;
    const Scratch<float> spare(input_.type == ElementType::fp32 ? 0 : together * columns);
    const Scratch<uint8_t> codes(layout.padded_inputs);
    for (int done = 0; done < count; done += together) {
      const int rows_now = std::min(together, count - done);
      const float* values[kMostRows];
      Quantization chosen[kMostRows];
      for (int i = 0; i < rows_now; ++i) {
        float* room = input_.type == ElementType::fp32 ? nullptr : spare.data() + i * columns;
        values[i] = as_floats(given.at(done + i), input_.type, columns, room);
        const ValueRange range = FBGEMM_DISPATCH(range_with_zero)(values[i], columns);
        const bool is_finite = std::isfinite(range.low) && std::isfinite(range.high);
        chosen[i] = is_finite ? asymmetric_quantization(range, {0, 255}) : Quantization{NAN, 0};
      }
      for (int i = 0; i < rows_now; ++i) {
        char* to = buffer + (done + i) * row_bytes;
        auto* own = kernel.form == InputForm::bytes ? reinterpret_cast<uint8_t*>(to) : codes.data();
        FBGEMM_DISPATCH(encode_within_range)(values[i], columns, chosen[i], own);
        std::fill(own + columns, own + layout.padded_inputs, 0);
        prepare_codes(own, chosen[i], to, terms[done + i]);
      }
    }
    return {buffer, row_bytes};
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
