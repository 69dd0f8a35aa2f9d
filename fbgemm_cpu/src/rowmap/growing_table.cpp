// A row map with memory of its own.
#include <cstdlib>
#include <utility>

#include "embedding/layout.h"
#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/rowmap.h"
#include "fbgemm_cpu/runtime.h"

namespace fbgemm_cpu {

class HeapArray final : public RowMap::Array {
 public:
  explicit HeapArray(int64_t item_bytes) : item_bytes_(item_bytes) { grow(1); }
  HeapArray(const HeapArray&) = delete;
  ~HeapArray() override { std::free(bytes_.data()); }

  std::span<uint8_t> bytes() const override { return bytes_; }
  int64_t item_bytes() const override { return item_bytes_; }

  void grow(int64_t items) override {
    void* data = nullptr;
    size_t size = 0;
    require(!__builtin_mul_overflow(items, item_bytes_, &size) && !posix_memalign(&data, 64, size),
            "out of memory: ", items, " items of ", item_bytes_, " bytes could not be allocated");
    advise_huge_pages(data, size);
    const auto old = std::exchange(bytes_, {static_cast<uint8_t*>(data), size});
    move_bytes(old, bytes_);
    std::free(old.data());
  }

 private:
  const int64_t item_bytes_;
  std::span<uint8_t> bytes_;
};

namespace {

Feature unpadded(RowFormat format, int64_t dim) {
  Feature feature{0, 0, 0, dim, INT64_MAX, format};
  check_layout({&feature, 1}, 0);
  feature.stride = feature.row_bytes();
  return feature;
}

}  // namespace

struct GrowingTable::State {
  const Feature feature;
  RowMap::Counts counts{};
  HeapArray index{RowMap::kBucketBytes}, headers{sizeof(RowMap::Header)}, rows{feature.stride};
  RowMap::Array* const arrays[3] = {&index, &headers, &rows};
  RowMap map{counts, arrays};
  Delta::Position position{};
};

GrowingTable::GrowingTable(RowFormat format, int64_t dim)
    : state_(new State{unpadded(format, dim)}) {
  reinterpret_cast<RowMap::Header*>(state_->headers.bytes().data())->usage = RowMap::kFree;
}

GrowingTable::~GrowingTable() = default;

void GrowingTable::apply(const Delta& delta) {
  require(delta.tables.size() == 1, "the delta has ", delta.tables.size(), " tables, not 1");
  delta.require_layout(0, state_->feature);
  const TableLock lock(&state_->counts, TableLock::writer);
  delta.require_follows(state_->position);
  const Delta::Table& table = delta.tables[0];
  state_->map.write({delta.is_whole(),
                     table.removed,
                     table.ids,
                     {&delta.until, 1},
                     table.rows.data(),
                     table.layout.stride});
  state_->position = {delta.stream, delta.until};
}

void GrowingTable::lookup(const Batch& batch, FloatArray output) const {
  for (const Feature& feature : batch.features) {
    require(feature == state_->feature, "a feature of the batch is not the table's feature()");
  }
  state_->map.lookup(batch, output);
}

std::span<const uint8_t> GrowingTable::locate(Integers ids, int32_t* slots) const {
  state_->map.find(ids, slots);
  return state_->rows.bytes();
}

const Feature& GrowingTable::feature() const { return state_->feature; }

int64_t GrowingTable::rows() const {
  const TableLock lock(&state_->counts, TableLock::reader);
  return state_->counts.rows;
}

Delta::Position GrowingTable::position() const {
  const TableLock lock(&state_->counts, TableLock::reader);
  return state_->position;
}

}  // namespace fbgemm_cpu
