// A model's table, and the deltas that change it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fbgemm_cpu/rowmap.h"
#include "serve/file.h"

namespace fbgemm_cpu::serve {

// The part of a table that is its position among deltas, and that a row map's counts follow.
struct Progress {
  Delta::Position position;
  RowMap::Counts counts;
};

// The arrays of a table that is keyed by raw ids. They stay in their parts until the first delta.
class KeyedRows {
 public:
  KeyedRows(RowMap::Counts& counts, Bytes index, Bytes headers, Bytes rows, int64_t row_bytes);

  // From now on the arrays are this process's own, and can grow.
  void own();

  struct Array final : RowMap::Array {
    Array(Bytes part, int64_t size)
        : used(const_cast<uint8_t*>(part.data()), part.size()), item(size) {}
    std::span<uint8_t> bytes() const override { return used; }
    int64_t item_bytes() const override { return item; }
    void grow(int64_t items) override;

    std::span<uint8_t> used;
    int64_t item;
    std::shared_ptr<void> memory;
  };

  Array index, headers, rows;
  RowMap::Array* const arrays[3] = {&index, &headers, &rows};
  RowMap map;
};

struct Table {
  std::string module;  // whose deltas it takes, as the table of this number
  int64_t number;
  // Its rows, its Progress, and if it is keyed, its index and headers, are parts from this one on.
  int64_t part;
  Feature feature = {};
  const uint8_t* rows = nullptr;
  Progress* progress = nullptr;
  std::unique_ptr<KeyedRows> keyed = nullptr;

  std::string name() const { return number ? module + "." + std::to_string(number) : module; }
};

// A table's share of a delta, checked and in the table's own layout.
class TableUpdate {
 public:
  TableUpdate(Table& table, const Delta& delta);

  // Only a keyed table can fail now, for want of memory, and it then stays as it was.
  void write() const;

 private:
  Table& table_;
  const Delta& delta_;
  const Delta::Table& changes_;
  std::vector<uint8_t> converted_;
};

}  // namespace fbgemm_cpu::serve
