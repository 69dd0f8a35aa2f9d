// Checks the description of the tables, which a caller could have got wrong in any way.
#pragma once

#include "fbgemm_cpu/embedding.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

constexpr bool is_scaled(RowFormat format) {
  return format == RowFormat::int8 || format == RowFormat::int4 || format == RowFormat::int2;
}

// Requires each feature to be well formed, and its table to lie within `weight_bytes`.
void check_layout(std::span<const Feature> features, int64_t weight_bytes);

// A table's place among all tables stacked, which is where its optimizer state is.
struct StackedTable {
  const Feature* feature;
  int64_t first_row;
  int64_t first_value;
  int64_t values_per_row;
};

// The distinct tables of checked features. Requires them to be in order and not to overlap, or in a
// pool to have the same slots.
class StackedTables {
 public:
  explicit StackedTables(std::span<const Feature> features, bool is_pool = false);
  const StackedTable& operator[](int64_t table) const { return tables_[table]; }

  int64_t count = 0, rows = 0, values = 0, widest = 0;

 private:
  Scratch<StackedTable> tables_;
};

}  // namespace fbgemm_cpu
