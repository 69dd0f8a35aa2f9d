// Adds, replaces and removes the rows of a map. All that can fail comes before the first change.
#include <algorithm>
#include <cstring>

#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "rowmap/index.h"
#include "runtime/scratch.h"
#include "runtime/system.h"

namespace fbgemm_cpu {
namespace {

constexpr size_t kWriteAhead = 16;

// A list of ids, or for a shared map of pairs.
struct Keys {
  size_t size() const { return index.table_bytes ? numbers.size() / 2 : numbers.size(); }
  Key operator[](size_t i) const {
    if (!index.table_bytes) return {numbers[i], 0};
    return {numbers[2 * i + 1], index.table_named(numbers[2 * i])};
  }

  const RowIndex& index;
  std::span<const int64_t> numbers;
};

void enter(const RowIndex& index, uint64_t hash, uint32_t slot) {
  uint64_t at = index.home_of(hash);
  for (uint64_t left = index.bucket_count; left > 0; --left, at = index.after(at)) {
    Bucket& bucket = index.buckets[at];
    if (const uint32_t empty = bucket.ways_with(0)) {
      bucket.tags[std::countr_zero(empty)] = hash;
      bucket.slots[std::countr_zero(empty)] = slot;
      return;
    }
    ++bucket.passed;
  }
  fail("the map is damaged: its index is full");
}

void prefetch_home(const RowIndex& index, Key key) {
  asm volatile("");  // GCC drops calls to a function that only prefetches
  __builtin_prefetch(&index.buckets[index.home_of(key.hash())], 1);
}

void rebuild(const RowIndex& index, int64_t last_slot) {
  std::fill_n(index.buckets, index.bucket_count, Bucket{});
  const auto key_at = [&](int64_t slot) {
    return Key{index.headers[slot].id, index.table_at(slot)};
  };
  for (int64_t slot = 1; slot <= last_slot; ++slot) {
    prefetch_home(index, key_at(std::min<int64_t>(slot + 2 * kWriteAhead, last_slot)));
    if (index.headers[slot].usage != RowMap::kFree) enter(index, key_at(slot).hash(), slot);
  }
}

// Each array grows by half. Only the index is written all over, so only its spare room is resident.
RowIndex reserve(std::span<RowMap::Array* const> arrays, RowMap::Array* tables,
                 const RowMap::Counts& counts, int64_t rows, int64_t spare_slots) {
  require(rows < INT32_MAX && spare_slots < INT32_MAX - std::max(rows, counts.last_slot),
          "a map holds fewer than 2^31 - 1 rows, not ", rows, " and ", spare_slots, " spare ones");
  const auto ensure = [](RowMap::Array& array, int64_t needed) {
    const int64_t items = array.bytes().size() / array.item_bytes();
    if (items < needed) array.grow(std::max(needed, items + items / 2));
    return items < needed;
  };
  const int64_t slots = std::max(rows, counts.last_slot) + 1 + spare_slots;
  for (RowMap::Array* array : arrays.subspan(1)) ensure(*array, slots);
  if (tables) ensure(*tables, slots);
  const bool has_grown = ensure(*arrays[0], divide_up(rows, Bucket::kMostRows));
  const RowIndex index = index_of(arrays, tables);
  if (has_grown) rebuild(index, counts.last_slot);
  return index;
}

void remove_rows(const RowIndex& index, RowMap::Counts& counts, Keys ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    prefetch_home(index, ids[std::min(i + kWriteAhead, ids.size() - 1)]);
    const uint64_t hash = ids[i].hash();
    const auto [bucket, way, slot] = index.place_of(ids[i], hash);
    if (slot == 0) continue;
    index.buckets[bucket].tags[way] = 0;
    index.buckets[bucket].slots[way] = 0;
    for (uint64_t at = index.home_of(hash); at != bucket; at = index.after(at)) {
      --index.buckets[at].passed;
    }
    index.headers[slot] = {std::exchange(counts.free_slot, slot), RowMap::kFree};
    --counts.rows;
    ++counts.removals;
  }
}

uint32_t slot_for(const RowIndex& index, RowMap::Counts& counts, Key key) {
  const uint64_t hash = key.hash();
  if (const uint32_t known = index.place_of(key, hash).slot) return known;
  const uint64_t slot = counts.free_slot ? counts.free_slot : counts.last_slot + 1;
  require(slot < index.capacity, "the map is damaged: its next slot is ", slot);
  enter(index, hash, slot);
  counts.free_slot ? counts.free_slot = index.headers[slot].id : ++counts.last_slot;
  index.headers[slot].id = key.id;
  if (index.table_bytes == 1) index.tables[slot] = key.table;
  if (index.table_bytes == 2) reinterpret_cast<int16_t*>(index.tables)[slot] = key.table;
  ++counts.rows;
  return slot;
}

}  // namespace

void move_bytes(std::span<uint8_t> from, std::span<uint8_t> to) {
  require(from.size() <= to.size(), "cannot move ", from.size(), " bytes into ", to.size());
  const auto zeros = release_pages(to.subspan(from.size()));
  std::fill(to.data() + from.size(), zeros.data(), 0);
  std::fill(zeros.data() + zeros.size(), to.data() + to.size(), 0);
  constexpr size_t kPart = 2 << 20;  // a huge page, so that none is split
  for (size_t done = 0; done < from.size();) {
    const size_t to_boundary = kPart - reinterpret_cast<uintptr_t>(&from[done]) % kPart;
    const auto part = from.subspan(done, std::min(to_boundary, from.size() - done));
    std::memcpy(&to[done], part.data(), part.size());
    release_pages(part);
    done += part.size();
  }
}

void RowMap::write(const Change& change) {
  const TableLock lock(&counts_, TableLock::writer);
  RowIndex index = index_of(arrays_, tables_);
  const Keys ids{index, change.ids};
  const int64_t capacity = index.capacity, count = count_of(change.ids.size());
  count_of(change.removed.size());
  for (int64_t i = 0; tables_ && i < count; ++i) {
    require(ids[i].table >= 0, "the map can have no table ", change.ids[2 * i]);
  }
  require(0 <= counts_.rows && counts_.rows <= counts_.last_slot && counts_.last_slot < capacity &&
              counts_.removals >= 0 && counts_.removals < INT64_MAX / 2,
          "the map is damaged: it counts ", counts_.rows, " rows in ", counts_.last_slot,
          " slots of ", capacity, ", and ", counts_.removals, " removals");
  require(change.usage.size() == ids.size() || change.usage.size() == 1, "usage has ",
          change.usage.size(), " entries, but there are ", ids.size(), " ids");
  require(std::ranges::find(change.usage, kFree) == change.usage.end(), "a usage cannot be -2^63");
  require_record_bytes(change.record_bytes);
  require(change.spare_slots >= 0, "spare_slots is ", change.spare_slots, ", below 0");

  const Scratch<int32_t> slots(ids.size() + kWriteAhead);
  const Integers named = {change.ids.data(), std::ssize(change.ids)};
  const int64_t rows = change.clears ? count : counts_.rows + find(named, slots.data());
  index = reserve(arrays_, tables_, counts_, rows, change.spare_slots);
  if (change.clears) {
    counts_ = {0, 0, 0, counts_.removals + 1};
    rebuild(index, 0);
  }
  remove_rows(index, counts_, {index, change.removed});
  for (size_t i = 0; i < ids.size(); ++i) {
    prefetch_home(index, ids[std::min(i + kWriteAhead, ids.size() - 1)]);
    slots[i] = slot_for(index, counts_, ids[i]);
    index.headers[slots[i]].usage = change.usage[change.usage.size() == 1 ? 0 : i];
  }
  std::fill_n(&slots[ids.size()], kWriteAhead, 0);

  int64_t column = 0;
  for (const Array* plane : arrays_.subspan(2)) {
    uint8_t* items = plane->bytes().data();
    const int64_t size = plane->item_bytes();
    const int64_t given = std::clamp<int64_t>(change.record_bytes - column, 0, size);
    for (size_t i = 0; i < ids.size(); ++i) {
      prefetch_item(items + slots[i + kWriteAhead] * size, size);
      uint8_t* item = items + slots[i] * size;
      if (given) std::memcpy(item, change.records + i * change.record_bytes + column, given);
      std::fill(item + given, item + size, 0);
    }
    column += size;
  }
}

}  // namespace fbgemm_cpu
