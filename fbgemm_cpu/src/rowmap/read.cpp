// The ways to read a row map.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "rowmap/index.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

// Equal parts of some ids, as many for each thread.
struct Blocks {
  explicit Blocks(int64_t ids)
      : threads(ids > kFindBlock / 2 ? thread_count() : 1),
        size(std::max(divide_up(ids, divide_up(ids + 1, kFindBlock * threads) * threads),
                      kFindBlock / 4)),
        count(divide_up(ids, size)) {}

  int threads;
  int64_t size, count;
};

struct Room {
  int64_t ids[kFindBlock];
  int16_t tables[kFindBlock];
};

// Calls body(block, first, count) as each block of ids gets its slots. Returns how many are 0.
// keys_of(first, count, room) writes a block's tables, and gives its ids.
template <class KeysOf, class Body>
int64_t find_in_blocks(const RowIndex& index, int64_t total, const KeysOf& keys_of, int32_t* slots,
                       const Body& body) {
  const auto find = FBGEMM_DISPATCH_FOR(total, find_slots);
  const Blocks blocks(total);
  std::atomic<int64_t> absent = 0;
  parallel_tasks(blocks.count, blocks.threads, [&](int64_t block) {
    const int64_t first = block * blocks.size, count = std::min(blocks.size, total - first);
    const Scratch<Room> scratch(1);
    Room& room = scratch[0];
    const int64_t more =
        find(index, keys_of(first, count, room), room.tables, count, slots + first);
    if (more) absent += more;
    body(block, first, count);
  });
  return absent;
}

const int64_t* widened(Integers ids, int64_t first, int64_t count, Room& room) {
  if (ids.is_64_bit) return static_cast<const int64_t*>(ids.data) + first;
  std::copy_n(static_cast<const int32_t*>(ids.data) + first, count, room.ids);
  return room.ids;
}

template <class Body>
int64_t find_in_blocks(const RowIndex& index, Integers ids, int32_t* slots, const Body& body) {
  const auto keys_of = [&](int64_t first, int64_t count, Room& room) -> const int64_t* {
    if (!index.table_bytes) return widened(ids, first, count, room);
    ids.visit([&, own = index](auto* pairs) {
      for (int64_t i = 0; i < count; ++i) {
        room.tables[i] = own.table_named(pairs[2 * (first + i)]);
        room.ids[i] = pairs[2 * (first + i) + 1];
      }
    });
    return room.ids;
  };
  return find_in_blocks(index, index.table_bytes ? ids.size / 2 : ids.size, keys_of, slots, body);
}

// Bad offsets only give other tables here, and the lookup then refuses them.
void find_batch(const RowIndex& index, const Batch& batch, int32_t* slots) {
  const int64_t features = std::ssize(batch.features), total = batch.indices.size;
  require(features > 0, "there are no features");
  require(batch.offsets.size > 0, "offsets is empty");
  const Scratch<int64_t> ends(features);
  for (int64_t f = 0, end = 0; f < features; ++f) {
    end = std::clamp(batch.offsets[(batch.offsets.size - 1) / features * (f + 1)], end, total);
    ends[f] = f + 1 < features ? end : total;
  }
  const auto keys_of = [&](int64_t first, int64_t count, Room& room) {
    int64_t f = std::upper_bound(&ends[0], &ends[features - 1], first) - &ends[0];
    for (int64_t at = first; index.table_bytes && at < first + count; at = ends[f++]) {
      std::fill(room.tables + (at - first), room.tables + std::min(ends[f] - first, count),
                index.table_named(batch.features[f].table));
    }
    return widened(batch.indices, first, count, room);
  };
  find_in_blocks(index, total, keys_of, slots, [](auto...) {});
}

std::atomic_ref<int64_t> usage_in(const RowIndex& index, int32_t slot) {
  return std::atomic_ref(index.headers[slot].usage);
}

// Lists the slots whose usage is due for a change, and changes it. Threads may race on a row, as
// each makes the same change. The others are only read, so that hot rows stay in every cache.
template <class IsDue, class Changed>
int64_t change_usage(const RowIndex& index, const int32_t* slots, int64_t count, int32_t* due,
                     IsDue is_due, Changed changed) {
  int64_t listed = 0;
  for (int64_t i = 0; i < count; ++i) {
    due[listed] = slots[i];
    listed += is_due(usage_in(index, slots[i]).load(std::memory_order_relaxed)) & (slots[i] != 0);
  }
  for (int64_t i = 0; i < listed; ++i) {
    const auto usage = usage_in(index, due[i]);
    usage.store(changed(usage.load(std::memory_order_relaxed)), std::memory_order_relaxed);
  }
  return listed;
}

}  // namespace

RowIndex index_of(std::span<RowMap::Array* const> arrays, const RowMap::Array* tables) {
  require(arrays.size() >= 2, "a map has an index and headers, but this has ", arrays.size(),
          " arrays");
  require(arrays[0]->item_bytes() == sizeof(Bucket) &&
              arrays[1]->item_bytes() == sizeof(RowMap::Header),
          "a map's buckets have 64 bytes and its headers 16, not ", arrays[0]->item_bytes(),
          " and ", arrays[1]->item_bytes());
  const auto items = [](const RowMap::Array* array) -> uint64_t {
    require(array->item_bytes() > 0 && std::ssize(array->bytes()) >= array->item_bytes(),
            "an array of the map is empty");
    return std::min<uint64_t>(array->bytes().size() / array->item_bytes(), INT32_MAX);
  };
  const int64_t table_bytes = tables ? tables->item_bytes() : 0;
  require(table_bytes <= 2, "a table's number has 1 or 2 bytes, not ", table_bytes);
  uint64_t capacity = tables ? items(tables) : INT32_MAX;
  for (const RowMap::Array* array : arrays.subspan(1)) capacity = std::min(capacity, items(array));
  return {reinterpret_cast<Bucket*>(arrays[0]->bytes().data()),
          items(arrays[0]),
          reinterpret_cast<RowMap::Header*>(arrays[1]->bytes().data()),
          capacity,
          tables ? tables->bytes().data() : nullptr,
          int(table_bytes)};
}

RowMap::RowMap(Counts& counts, std::span<Array* const> arrays, Array* tables)
    : counts_(counts), arrays_(arrays), tables_(tables) {}

int64_t RowMap::count_of(int64_t numbers) const {
  require(!tables_ || numbers % 2 == 0, "a shared map takes pairs, not ", numbers, " numbers");
  return tables_ ? numbers / 2 : numbers;
}

void RowMap::require_record_bytes(int64_t given) const {
  int64_t bytes = 0;
  for (size_t i = 2; i < arrays_.size(); ++i) bytes += arrays_[i]->item_bytes();
  require(given >= 0 && given <= bytes, "the records have ", given, " bytes, but the map's have ",
          bytes);
}

int64_t RowMap::find(Integers ids, int32_t* slots, int64_t time, Counting counts) const {
  require(time >= -1 && time <= UINT32_MAX, "time is ", time, ", outside [-1, 2^32)");
  require(counts >= Counting::never && counts <= Counting::each_time, "counts must be 0, 1 or 2");
  require(time >= 0 || counts == Counting::never, "rows are counted only with a time");
  const RowIndex index = index_of(arrays_, tables_);
  const int64_t total = count_of(ids.size);
  if (time < 0) return find_in_blocks(index, ids, slots, [](auto...) {});
  const TableLock lock(&counts_, TableLock::writer);  // a fork waits for it
  const Scratch<int32_t> due(total);
  const auto stamped = [=](int64_t usage, bool adds) {
    const float uses = std::bit_cast<float>(uint32_t(usage >> 32) & INT32_MAX) + adds;
    return int64_t(uint64_t{std::bit_cast<uint32_t>(uses)} << 32 | time);
  };
  const auto in_one_pass = [&](auto is_due, auto changed) {
    return find_in_blocks(index, ids, slots, [&](int64_t, int64_t first, int64_t count) {
      change_usage(index, slots + first, count, &due[first], is_due, changed);
    });
  };
  const auto is_old = [=](int64_t usage) { return uint32_t(usage) != time; };
  if (counts == Counting::never) {
    return in_one_pass(is_old,
                       [=](int64_t usage) { return (usage & ~int64_t{UINT32_MAX}) | time; });
  }
  if (counts == Counting::each_time) {
    const auto is_due = [=](int64_t usage) { return is_old(usage) | (usage == time); };
    return in_one_pass(is_due, [=](int64_t usage) { return stamped(usage, is_due(usage)); });
  }

  // The count's sign marks a row as counted, until all ids have been seen.
  const Blocks blocks(total);
  const Scratch<int64_t> listed(blocks.count);
  const auto counted = [=](int64_t usage) { return stamped(usage, usage >= 0) | INT64_MIN; };
  const int64_t absent =
      find_in_blocks(index, ids, slots, [&](int64_t block, int64_t first, int64_t count) {
        const auto is_due = [](int64_t usage) { return usage >= 0; };
        listed[block] = change_usage(index, slots + first, count, &due[first], is_due, counted);
      });
  parallel_tasks(blocks.count, blocks.count > 8 ? blocks.threads : 1, [&](int64_t block) {
    for (const int32_t slot : std::span(&due[block * blocks.size], listed[block])) {
      const auto usage = usage_in(index, slot);
      usage.store(usage.load(std::memory_order_relaxed) & INT64_MAX, std::memory_order_relaxed);
    }
  });
  return absent;
}

void RowMap::list_absent(const int32_t* slots, std::span<int64_t> positions) {
  for (size_t i = 0, listed = 0; listed < positions.size(); ++i) {
    positions[listed] = i;
    listed += slots[i] == 0;
  }
}

void RowMap::read(Integers ids, int64_t* usage, uint8_t* records, int64_t record_bytes) const {
  const TableLock lock(&counts_, TableLock::reader);
  const RowIndex index = index_of(arrays_, tables_);
  const Scratch<int32_t> slots(count_of(ids.size));
  require_record_bytes(record_bytes);
  find_in_blocks(index, ids, slots.data(), [&](int64_t, int64_t first, int64_t count) {
    const int64_t end = first + count;
    for (int64_t i = first; i < end; ++i) usage[i] = index.headers[slots[i]].usage;
    int64_t column = 0;
    for (const Array* plane : arrays_.subspan(2)) {
      const uint8_t* items = plane->bytes().data();
      const int64_t size = plane->item_bytes();
      const int64_t wanted = std::min(size, record_bytes - column);
      for (int64_t i = first; i < end && wanted > 0; ++i) {
        prefetch_item(items + slots[std::min(i + 16, end - 1)] * size, wanted);
        std::memcpy(records + i * record_bytes + column, items + slots[i] * size, wanted);
      }
      column += size;
    }
  });
}

void RowMap::lookup(const Batch& batch, FloatArray output) const {
  const TableLock lock(&counts_, TableLock::reader);
  const RowIndex index = index_of(arrays_, tables_);
  require(arrays_.size() > 2, "the map has no plane of rows");
  const Scratch<Feature> features(batch.features.size());
  for (size_t i = 0; i < batch.features.size(); ++i) {
    features[i] = batch.features[i];
    features[i].offset = 0;
    features[i].rows = index.capacity;
    features[i].stride = arrays_[2]->item_bytes();
  }
  const Scratch<int32_t> slots(batch.indices.size);
  find_batch(index, batch, slots.data());
  Batch located = batch;
  located.features = {features.data(), batch.features.size()};
  located.indices = {slots.data(), batch.indices.size, false};
  fbgemm_cpu::lookup(arrays_[2]->bytes(), located, output);
}

}  // namespace fbgemm_cpu
