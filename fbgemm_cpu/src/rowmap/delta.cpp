#include "fbgemm_cpu/delta.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "embedding/layout.h"
#include "fbgemm_cpu/error.h"
#include "runtime/crc32.h"

namespace fbgemm_cpu {
namespace {

constexpr int64_t kDeltaVersion = 1;

class DeltaReader {
 public:
  explicit DeltaReader(std::span<const uint8_t> bytes) : rest(bytes) {}

  std::span<const uint8_t> take(int64_t count, int64_t size) {
    require(count >= 0 && count <= std::ssize(rest) / size, "the delta is damaged or cut short");
    return std::exchange(rest, rest.subspan(count * size)).first(count * size);
  }

  std::vector<int64_t> numbers(int64_t count) {
    const auto bytes = take(count, sizeof(int64_t));
    std::vector<int64_t> values(count);
    std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(values.data()));
    return values;
  }

  int64_t number() { return numbers(1)[0]; }

  std::span<const uint8_t> rest;
};

std::string layout_text(const Feature& layout) {
  constexpr const char* kFormats[] = {"FP32", "FP16", "INT8", "INT4",   "INT2",
                                      "BF16", "FP8",  "",     "e4m3fn", "e4m3fnuz"};
  const int64_t bytes = layout.row_bytes();  // which refuses other codes
  return std::to_string(layout.dim) + " " + kFormats[int(layout.format)] + " values in " +
         std::to_string(bytes) + " bytes" + (layout.scale_bias_last ? ", scale last" : "");
}

}  // namespace

Delta::Delta(std::span<const uint8_t> bytes) {
  require(bytes.size() >= 20 && !std::memcmp(bytes.data(), "FBGDELTA", 8),
          "these bytes are no delta");
  DeltaReader reader(bytes.subspan(8, bytes.size() - 12));
  const int64_t version = reader.number();
  require(version <= kDeltaVersion, "the delta has format ", version,
          ", but this release reads up to ", kDeltaVersion, ": install a newer one");
  uint32_t checksum;
  std::memcpy(&checksum, bytes.last(4).data(), 4);
  require(checksum == crc32_of(bytes.first(bytes.size() - 4)), "the delta is damaged or cut short");
  stream = reader.number(), since = reader.number(), until = reader.number();
  const int64_t count = reader.number();
  require(stream != 0 && 0 <= since && since < until && count > 0, "the delta is damaged");
  for (DeltaReader shapes(reader.take(count, 4 * sizeof(int64_t))); !shapes.rest.empty();) {
    const auto shape = shapes.numbers(4);
    Table& table = tables.emplace_back();
    table.layout = {std::ssize(tables) - 1, 0, 0, shape[1], INT64_MAX, RowFormat(shape[0])};
    check_layout({&table.layout, 1}, 0);
    table.layout.rows = shape[2], table.layout.stride = table.layout.row_bytes();
    table.ids = reader.numbers(shape[2]), table.removed = reader.numbers(shape[3]);
  }
  for (Table& table : tables) table.rows = reader.take(table.layout.rows, table.layout.stride);
  require(reader.rest.empty(), "the delta is damaged: it has bytes left over");
}

void Delta::require_follows(Position position) const {
  if (stream != position.stream) {
    return require(is_whole(),
                   "the delta is out of order: the table needs a whole one first, as it ",
                   position.stream ? "follows another trainer" : "has had none");
  }
  require(since <= position.mark && position.mark < until,
          "the delta is out of order: it leads from mark ", since, " to ", until,
          ", but the table is at ", position.mark);
}

void Delta::require_layout(int64_t number, const Feature& served) const {
  require(number >= 0 && number < std::ssize(tables), "the delta has no table ", number);
  const Feature& own = tables[number].layout;
  const bool is_coded_alike =
      own.format == RowFormat::fp8
          ? own.exponent_bits == served.exponent_bits && own.exponent_bias == served.exponent_bias
          : !is_scaled(own.format) || !served.scale_bias_last;
  if (own.format != served.format || own.dim != served.dim || own.stride != served.row_bytes() ||
      !is_coded_alike) {
    fail("the delta's rows have ", layout_text(own), ", but those of table ", number, " have ",
         layout_text(served));
  }
}

}  // namespace fbgemm_cpu
