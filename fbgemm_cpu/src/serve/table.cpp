#include "serve/table.h"

#include <cstdlib>
#include <cstring>

#include "embedding/layout.h"
#include "fbgemm_cpu/affine.h"
#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/quantize.h"
#include "fbgemm_cpu/runtime.h"

namespace fbgemm_cpu::serve {
namespace {

bool is_plain_float(RowFormat format) {
  return format == RowFormat::fp32 || format == RowFormat::fp16 || format == RowFormat::bf16;
}

// Writes row `number` of `given` in the layout `served`. `values` has room for a padded row.
void convert_row(const Delta::Table& given, int64_t number, const Feature& served,
                 std::vector<float>& values, uint8_t* to) {
  const int64_t offsets[] = {0, 1}, dim = served.dim;
  lookup(given.rows, {{&given.layout, 1}, {&number, 1}, {offsets, 2}}, {values.data(), dim});
  if (is_plain_float(served.format)) {
    const ElementType type = served.format == RowFormat::fp32   ? ElementType::fp32
                             : served.format == RowFormat::fp16 ? ElementType::fp16
                                                                : ElementType::bf16;
    return convert({values.data(), 1, dim}, {to, type, 1, dim});
  }
  // Copies of a value fill the last byte, and leave the row's range as it is.
  const int bits = served.format == RowFormat::int8 ? 8 : served.format == RowFormat::int4 ? 4 : 2;
  std::fill(values.begin() + dim, values.end(), values[0]);
  quantize_rowwise(values.data(), FloatType::fp32, 1, divide_up(dim * bits, 8) * 8 / bits, nullptr,
                   {bits, served.scale_bias_bytes == 4, served.scale_bias_last != 0}, to);
}

const Delta::Table& changes_to(const Table& table, const Delta& delta) {
  require(table.number < std::ssize(delta.tables), "the delta has ", delta.tables.size(),
          " tables, but ", table.module.c_str(), " has more");
  return delta.tables[table.number];
}

}  // namespace

KeyedRows::KeyedRows(RowMap::Counts& counts, Bytes index_part, Bytes header_part, Bytes row_part,
                     int64_t row_bytes)
    : index(index_part, RowMap::kBucketBytes),
      headers(header_part, sizeof(RowMap::Header)),
      rows(row_part, row_bytes),
      map(counts, arrays) {}

void KeyedRows::own() {
  for (Array* array : {&index, &headers, &rows}) {
    if (!array->memory) array->grow(array->used.size() / array->item);
  }
}

void KeyedRows::Array::grow(int64_t items) {
  void* data = nullptr;
  size_t size = 0;
  require(!__builtin_mul_overflow(items, item, &size) && !posix_memalign(&data, 64, size),
          "out of memory: ", items, " items of ", item, " bytes could not be allocated");
  std::shared_ptr<void> larger(data, std::free);
  advise_huge_pages(data, size);
  const std::span to(static_cast<uint8_t*>(data), size);
  // A part's pages are not ours to hand back.
  if (memory) {
    move_bytes(used, to);
  } else {
    std::copy_n(used.data(), size, to.data());
  }
  used = to;
  memory = std::move(larger);
}

TableUpdate::TableUpdate(Table& table, const Delta& delta)
    : table_(table), delta_(delta), changes_(changes_to(table, delta)) {
  const Feature &served = table.feature, &given = changes_.layout;
  const bool can_convert = is_plain_float(served.format) || is_scaled(served.format);
  if (given.dim != served.dim || !can_convert) delta.require_layout(table.number, served);
  delta.require_follows(table.progress->position);
  const int64_t count = changes_.ids.size();
  if (!table.keyed) {
    require(changes_.removed.empty() && (!delta.is_whole() || count == served.rows),
            "the delta is of another table than ", table.name(), ", which has ", served.rows,
            " rows");
    for (const int64_t id : changes_.ids) {
      require(id >= 0 && id < served.rows, "the delta changes row ", id, ", but ",
              table.module.c_str(), " has ", served.rows, " rows in table ", table.number);
    }
  }
  const bool is_alike = given.format == served.format && given.stride == served.row_bytes() &&
                        !(is_scaled(served.format) && served.scale_bias_last);
  if (is_alike) return;
  converted_.resize(count * served.row_bytes());
  std::vector<float> values(served.dim + 3);
  for (int64_t i = 0; i < count; ++i) {
    convert_row(changes_, i, served, values, &converted_[i * served.row_bytes()]);
  }
}

void TableUpdate::write() const {
  const uint8_t* rows = converted_.empty() ? changes_.rows.data() : converted_.data();
  const int64_t bytes = table_.feature.row_bytes();
  if (table_.keyed) {
    table_.keyed->own();
    table_.keyed->map.write(
        {delta_.is_whole(), changes_.removed, changes_.ids, {&delta_.until, 1}, rows, bytes});
  } else {
    for (const int64_t id : changes_.ids) {
      std::memcpy(const_cast<uint8_t*>(table_.rows) + id * table_.feature.stride, rows, bytes);
      rows += bytes;
    }
  }
  table_.progress->position = {delta_.stream, delta_.until};
}

}  // namespace fbgemm_cpu::serve
