// Rounds weights and lays them out as gemm/layout.h describes.
#include <cstring>
#include <vector>

#include "fbgemm_cpu/error.h"
#include "gemm/layout.h"
#include "quantize/affine.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

constexpr int64_t kDefaultGroupSize = 32;

// Calls body(output, its row) for every output. A panel's outputs share lines, and so a thread.
template <class Body>
void for_each_output(const ConstMatrix& rows, const WeightWriter& writer, const Body& body) {
  const auto run = [&](int64_t begin, int64_t end) {
    MatrixReader reader(rows, rows.columns);
    for (int64_t i = begin * kPanelColumns; i < std::min(end * kPanelColumns, rows.rows); ++i) {
      body(i, reader.at(i, 0, rows.columns));
    }
  };
  parallel_ranges(writer.layout.panel_count, 4 * writer.layout.panel_bytes, run);
}

template <class T>
T* panel_of(const WeightWriter& writer, int64_t output) {
  return writer.at<T>(writer.layout.panels + output / kPanelColumns * writer.layout.panel_bytes);
}

// Copies `bytes` bytes to one output's place in consecutive lines, a `Unit` to each 16.
template <class Unit>
void spread(const void* from, int64_t bytes, const WeightWriter& writer, int64_t output) {
  Unit* to = panel_of<Unit>(writer, output) + output % kPanelColumns;
  const auto* source = static_cast<const char*>(from);
  constexpr int64_t kSize = sizeof(Unit);
  for (; bytes >= kSize; bytes -= kSize, source += kSize, to += kPanelColumns) {
    std::memcpy(to, source, kSize);
  }
  if (bytes > 0) std::memcpy(to, source, bytes);
}

void write_int8(const int8_t* codes, Quantization quantization, const WeightWriter& writer,
                int64_t output) {
  const Layout& layout = writer.layout;
  uint32_t sum = 0;
  for (int64_t i = 0; i < writer.shape.inputs; ++i) sum += codes[i];
  writer.at<float>(layout.scales)[output] = quantization.scale;
  writer.at<int32_t>(layout.zero_points)[output] = quantization.zero_point;
  writer.at<uint32_t>(layout.sums)[output] = sum;
  spread<uint32_t>(codes, writer.shape.inputs, writer, output);
}

// Stores `value` as FP16, and returns what was stored.
float write_half(float value, Half* to) {
  FBGEMM_DISPATCH(encode_run)(&value, 1, {}, {}, to, ElementType::fp16);
  return *as_floats(to, ElementType::fp16, 1, &value);
}

// The row is divided by its largest size, so that FP16 holds the steps whatever that size is.
void write_int4(const float* row, float size, const WeightWriter& writer, int64_t output) {
  const float scale = scale_for(size, 1);
  writer.at<float>(writer.layout.scales)[output] = scale;
  const int64_t lane = output % kPanelColumns, group_size = writer.shape.group_size;
  uint32_t* line = panel_of<uint32_t>(writer, output);
  for (int64_t first = 0; first < writer.shape.inputs; first += group_size) {
    const int64_t count = std::min(group_size, writer.shape.inputs - first);
    const auto [low, high] = std::minmax_element(row + first, row + first + count);
    Half* parameters = reinterpret_cast<Half*>(line);
    const float offset = write_half(*low / scale + 0.0f, parameters + kPanelColumns + lane);
    const float step = write_half(std::max(0.0f, *high / scale - offset) / 15, parameters + lane);
    line += kPanelColumns;
    for (int64_t i = 0; step > 0 && i < count; ++i) {
      const float code = std::clamp((row[first + i] / scale - offset) / step, 0.0f, 15.0f);
      line[i / 8 * kPanelColumns + lane] |= static_cast<uint32_t>(std::lrint(code)) << i % 8 * 4;
    }
    line += group_size / 8 * kPanelColumns;
  }
}

}  // namespace

PackedWeights PackedWeights::from_floats(ConstMatrix weights, const PackOptions& options) {
  check_floats(weights, "weight");
  const WeightFormat format = options.format;
  require(options.per_channel || format == WeightFormat::int8,
          "per_channel=false is only for int8");
  const bool default_groups = format == WeightFormat::int4 && options.group_size == 0;
  const int64_t inputs = weights.columns;
  const WeightWriter writer(
      {format, weights.rows, inputs, default_groups ? kDefaultGroupSize : options.group_size});

  std::vector<float> sizes(weights.rows);
  for_each_output(weights, writer, [&](int64_t output, const void* given) {
    const Scratch<float> buffer(inputs);
    const float* row = as_floats(given, weights.type, inputs, buffer.data());
    const ValueRange range = FBGEMM_DISPATCH(range_with_zero)(row, inputs);
    sizes[output] = std::max(-range.low, range.high);
  });
  // These are the least sizes that round to infinity.
  const float limit = format == WeightFormat::fp16   ? 65520
                      : format == WeightFormat::bf16 ? 0x1.ffp127f
                                                     : INFINITY;
  float largest = 0;
  for (int64_t output = 0; output < weights.rows; ++output) {
    const float size = std::abs(sizes[output]);
    require(std::isfinite(size), "weight must be finite, but row ", output, " reaches ", size);
    require(size < limit, "weight must be below ", limit, " in size, but row ", output, " reaches ",
            size);
    largest = std::max(largest, size);
  }

  const auto encode = FBGEMM_DISPATCH(encode_run);
  for_each_output(weights, writer, [&](int64_t output, const void* given) {
    const Scratch<float> buffer(inputs);
    const Scratch<int8_t> encoded(2 * inputs);
    const float* row = as_floats(given, weights.type, inputs, buffer.data());
    if (format == WeightFormat::int4) return write_int4(row, sizes[output], writer, output);
    if (format == WeightFormat::int8) {
      const Quantization chosen = {scale_for(options.per_channel ? sizes[output] : largest, 127)};
      encode(row, inputs, {chosen}, {-128, 127}, encoded.data(), ElementType::int8);
      return write_int8(encoded.data(), chosen, writer, output);
    }
    const bool half = format == WeightFormat::fp16;
    writer.at<float>(writer.layout.scales)[output] = 1;
    encode(row, inputs, {}, {}, encoded.data(), half ? ElementType::fp16 : ElementType::bf16);
    (half ? spread<uint16_t> : spread<uint32_t>)(encoded.data(), 2 * inputs, writer, output);
  });
  return writer.finish(false);
}

PackedWeights PackedWeights::from_codes(ConstMatrix codes, const QuantizationGrid& grid) {
  check_matrix(codes, "codes");
  require(codes.type == ElementType::int8, "codes must be int8, not ", name_of(codes.type));
  require(grid.group_size == 0, "int8 weights have no groups, but group_size is ", grid.group_size);
  const int64_t scales = std::ssize(grid.scales), zero_points = std::ssize(grid.zero_points);
  require(scales == 1 || scales == codes.rows, "scale must have 1 or ", codes.rows,
          " entries, not ", scales);
  require(zero_points <= 1 || zero_points == codes.rows, "zero_point must have 1 or ", codes.rows,
          " entries, not ", zero_points);
  const auto quantization_of = [&](int64_t output) {
    return Quantization{grid.scales[output % scales],
                        zero_points ? grid.zero_points[output % zero_points] : 0};
  };
  const WeightWriter writer({WeightFormat::int8, codes.rows, codes.columns, 0});
  bool has_zero_points = false;
  for (int64_t output = 0; output < codes.rows; ++output) {
    check_quantization(quantization_of(output), code_range(ElementType::int8), "");
    has_zero_points |= quantization_of(output).zero_point != 0;
  }
  for_each_output(codes, writer, [&](int64_t output, const void* given) {
    write_int8(static_cast<const int8_t*>(given), quantization_of(output), writer, output);
  });
  return writer.finish(has_zero_points);
}

}  // namespace fbgemm_cpu
