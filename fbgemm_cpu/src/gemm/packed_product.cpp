#include "gemm/packed_product.h"

#include "fbgemm_cpu/error.h"
#include "gemm/amx.h"
#include "quantize/affine.h"

namespace fbgemm_cpu {
namespace {

// From this many rows on, decoding int8 or int4 weights once beats decoding them for each tile.
constexpr int64_t kExpandingRows = 24;
// With fewer rows, both integer kernels wait for the weights, and AMX also has to be set up.
constexpr int64_t kAmxRows = 8;

template <class T>
const T* array_at(const PackedWeights& weights, int64_t offset) {
  return reinterpret_cast<const T*>(weights.bytes().data() + offset);
}

int64_t largest_product(const PackedWeights& weights) {
  return 255 * (weights.has_zero_points() ? 255 : 128);
}

void check_no_overflow(const PackedWeights& weights, const GemmOptions& options) {
  const int64_t inputs = weights.shape().inputs;
  const int64_t room = integer_room(weights, inputs), bias = largest_bias(options);
  require(room >= 0, "the weights have ", inputs, " inputs, but more than ",
          INT32_MAX / largest_product(weights), " could overflow int32 sums");
  require(bias <= room, "bias reaches ", bias, " in size, but more than ", room,
          " could overflow int32 sums");
}

// A matrix that holds no codes has no use for a scale or a zero point.
void check_parameters(Quantization given, ElementType type, const char* prefix) {
  check_quantization(given, code_range(type), prefix);
  require(type == ElementType::uint8 || given.scale == 1, prefix, "scale is only for uint8, not ",
          name_of(type));
}

}  // namespace

int64_t integer_room(const PackedWeights& weights, int64_t inputs) {
  return INT32_MAX - inputs * largest_product(weights);
}

int64_t largest_bias(const GemmOptions& options) {
  int64_t largest = 0;
  for (const int64_t value : options.integer_bias) largest = std::max(largest, std::abs(value));
  return largest;
}

Epilogue checked_epilogue(ElementType input, const PackedWeights& weights, const Matrix& output,
                          const GemmOptions& options) {
  const bool codes = input == ElementType::uint8;
  const bool integer = codes || (options.dynamic && weights.shape().format != WeightFormat::bf16);
  require(is_float(input) || (codes && !options.dynamic), "input must be float32, float16",
          options.dynamic ? " or bfloat16" : ", bfloat16 or uint8", ", not ", name_of(input));
  require(!integer || weights.shape().format == WeightFormat::int8,
          codes ? "a uint8 input needs int8" : "dynamic quantization needs int8 or bf16",
          " weights");
  const bool unscaled = output.type == ElementType::int32;
  require(is_float(output.type) || output.type == ElementType::uint8 || (unscaled && codes),
          "output must be a float type, uint8 or, for a uint8 input, int32, not ",
          name_of(output.type));
  check_parameters(options.input, input, "input ");
  check_parameters(options.output, output.type, "output ");
  for (const int64_t size : {std::ssize(options.bias), std::ssize(options.integer_bias)}) {
    require(size == 0 || size == weights.shape().outputs, "bias must have ",
            weights.shape().outputs, " entries, not ", size);
  }
  require(options.bias.empty() || !unscaled, "an int32 output takes only an int32 bias");
  require(options.integer_bias.empty() || codes, "an int32 bias needs a uint8 input");
  if (integer) check_no_overflow(weights, options);

  const Layout layout(weights.shape());
  const auto or_null = [](auto span) { return span.empty() ? nullptr : span.data(); };
  return {output,
          array_at<float>(weights, layout.scales),
          integer ? array_at<int32_t>(weights, layout.sums) : nullptr,
          integer && weights.has_zero_points() ? array_at<int32_t>(weights, layout.zero_points)
                                               : nullptr,
          or_null(options.integer_bias),
          or_null(options.bias),
          options.relu,
          options.output};
}

PackedProduct::PackedProduct(ElementType input, const PackedWeights& given, const Matrix& output,
                             const GemmOptions& settings)
    : Product(checked_epilogue(input, given, output, settings)),
      packed(given),
      layout(given.shape()),
      options(settings) {
  const WeightShape& shape = packed.shape();
  rows = output.rows;
  columns = output.columns;
  weights = packed.bytes().data() + layout.panels;
  panel_bytes = layout.panel_bytes;
  lines = panel_bytes / kLineBytes;
  group_lines = shape.group_size / 8;
  const bool has_codes = shape.format == WeightFormat::int8 || shape.format == WeightFormat::int4;
  if (epilogue.code_sums) {
    const auto amx = rows >= kAmxRows ? find_amx_kernel(InputForm::bytes) : std::nullopt;
    kernel =
        amx ? *amx : FBGEMM_DISPATCH(integer_kernel)(packed.headroom(), rows >= kExpandingRows);
    if (kernel.form == InputForm::crosswise) expanded_lines = kExpandedLines, lines *= 2;
  } else if (has_codes && (rows >= kExpandingRows || packed.has_zero_points())) {
    kernel = FBGEMM_DISPATCH(expanded_kernel)();
    const int64_t unit = std::max<int64_t>(shape.group_size, 1);
    expanded_lines = divide_up(kExpandedLines, unit) * unit;
    lines = layout.padded_inputs;
  } else {
    // For any number of rows, since AMX sums floats in an order of its own.
    const ElementType operand = options.dynamic ? ElementType::bf16 : input;
    const bool is_bf16 = shape.format == WeightFormat::bf16 && operand == ElementType::bf16;
    const auto amx = is_bf16 ? find_amx_kernel(InputForm::bf16) : std::nullopt;
    kernel = amx ? *amx : FBGEMM_DISPATCH(float_kernel)(shape.format, operand);
  }
  row_bytes = padded_stride(lines * kernel.words * 4);
}

void PackedProduct::prepare_codes(const uint8_t* codes, Quantization quantization, char* to,
                                  RowTerms& terms) const {
  terms = {quantization.scale, quantization.zero_point};
  const int64_t inputs = packed.shape().inputs;
  if (epilogue.zero_points) {
    terms.sum = FBGEMM_DISPATCH(sum_of_codes)(codes, inputs) - inputs * terms.zero_point;
  }
  if (kernel.form != InputForm::bytes) {
    FBGEMM_DISPATCH(reform_codes)(codes, layout.padded_inputs, kernel.form, to);
  }
  if (kernel.form == InputForm::signed_bytes) terms.zero_point -= 128;
  if (kernel.form == InputForm::crosswise) {
    terms.excess = FBGEMM_DISPATCH(sum_of_pair_products)(codes, layout.padded_inputs);
  }
}

void PackedProduct::expand(int64_t first_panel, int panels, int64_t first_line, int64_t count,
                           float* to) const {
  const WeightShape& shape = packed.shape();
  const int32_t* zero_points =
      shape.format == WeightFormat::int8
          ? array_at<int32_t>(packed, layout.zero_points) + first_panel * kPanelColumns
          : nullptr;
  const auto decode =
      epilogue.code_sums ? FBGEMM_DISPATCH(widen_weights) : FBGEMM_DISPATCH(expand_weights);
  decode({weights + first_panel * panel_bytes, panel_bytes, shape.format, shape.group_size,
          zero_points, panels, first_line, count, to});
}

}  // namespace fbgemm_cpu
