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

// Calls body(block, first, count) as each block of ids gets its slots. Returns how many are 0.
// ids_of(first, count, room) gives a block's ids, which it may write to that room.
template <class IdsOf, class Body>
int64_t find_in_blocks(const RowIndex& index, int64_t total, const IdsOf& ids_of, int32_t* slots,
                       const Body& body) {
  const auto find = FBGEMM_DISPATCH_FOR(total, find_slots);
  const Blocks blocks(total);
  std::atomic<int64_t> absent = 0;
  parallel_tasks(blocks.count, blocks.threads, [&](int64_t block) {
    const int64_t first = block * blocks.size, count = std::min(blocks.size, total - first);
    const Scratch<int64_t> room(count);
    const int64_t more = find(index, ids_of(first, count, room.data()), count, slots + first);
    if (more) absent += more;
    body(block, first, count);
  });
  return absent;
}

template <class Body>
int64_t find_in_blocks(const RowIndex& index, Integers ids, int32_t* slots, const Body& body) {
  const auto widened = [&](int64_t first, int64_t count, int64_t* room) -> const int64_t* {
    if (ids.is_64_bit) return static_cast<const int64_t*>(ids.data) + first;
    std::copy_n(static_cast<const int32_t*>(ids.data) + first, count, room);
    return room;
  };
  return find_in_blocks(index, ids.size, widened, slots, body);
}

// Returns false if an index is outside [-1, rows). With no comparison, it vectorizes on any CPU.
template <class Index>
bool stack(RowMap::Span span, const Index* indices, int64_t count, int64_t* ids) {
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t index = int64_t{indices[i]};
    ids[i] = (span.first_id + index) | -(index >> 63);
    signs |= (span.rows - 1 - index) | (index + 1);
  }
  return !(signs >> 63);
}

// Bad offsets only give other ids here, and the lookup then refuses them.
void find_stacked(const RowIndex& index, const Batch& batch, std::span<const RowMap::Span> spans,
                  int32_t* slots) {
  const int64_t features = std::ssize(spans), total = batch.indices.size;
  require(spans.size() == batch.features.size(), "there are ", features, " spans for ",
          batch.features.size(), " features");
  require(batch.offsets.size > 0, "offsets is empty");
  const Scratch<int64_t> ends(features);
  for (int64_t f = 0, end = 0; f < features; ++f) {
    require(spans[f].rows >= 0, "a span has ", spans[f].rows, " rows");
    end = std::clamp(batch.offsets[(batch.offsets.size - 1) / features * (f + 1)], end, total);
    ends[f] = f + 1 < features ? end : total;
  }
  std::atomic<bool> has_strays = false;
  const auto stacked = [&](int64_t first, int64_t count, int64_t* room) {
    int64_t f = std::upper_bound(&ends[0], &ends[features - 1], first) - &ends[0];
    for (int64_t at = first; at < first + count; at = ends[f++]) {
      const int64_t size = std::min(ends[f], first + count) - at;
      const auto run = [&](auto* typed) {
        return stack(spans[f], typed + at, size, room + (at - first));
      };
      if (!batch.indices.visit(run)) has_strays = true;
    }
    return room;
  };
  find_in_blocks(index, total, stacked, slots, [](auto...) {});
  for (int64_t i = 0, f = 0; has_strays && i < total; ++i) {
    while (i >= ends[f]) ++f;
    require(batch.indices[i] >= -1 && batch.indices[i] < spans[f].rows, "indices[", i, "] is ",
            batch.indices[i], ", but table ", batch.features[f].table, " has ", spans[f].rows,
            " rows");
  }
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

RowIndex index_of(std::span<RowMap::Array* const> arrays) {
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
  uint64_t capacity = INT32_MAX;
  for (const RowMap::Array* array : arrays.subspan(1)) capacity = std::min(capacity, items(array));
  return {reinterpret_cast<Bucket*>(arrays[0]->bytes().data()), items(arrays[0]),
          reinterpret_cast<RowMap::Header*>(arrays[1]->bytes().data()), capacity};
}

RowMap::RowMap(Counts& counts, std::span<Array* const> arrays) : counts_(counts), arrays_(arrays) {}

void RowMap::require_record_bytes(int64_t given) const {
  int64_t bytes = 0;
  for (size_t i = 2; i < arrays_.size(); ++i) bytes += arrays_[i]->item_bytes();
  require(given >= 0 && given <= bytes, "the records have ", given, " bytes, but the map's have ",
          bytes);
}

int64_t RowMap::find(Integers ids, int32_t* slots, int64_t time, bool counts) const {
  require(time >= -1 && time <= UINT32_MAX, "time is ", time, ", outside [-1, 2^32)");
  require(time >= 0 || !counts, "rows are counted only with a time");
  const RowIndex index = index_of(arrays_);
  if (time < 0) return find_in_blocks(index, ids, slots, [](auto...) {});
  const TableLock lock(&counts_, TableLock::writer);  // a fork waits for it
  const Scratch<int32_t> due(ids.size);
  if (!counts) {
    return find_in_blocks(index, ids, slots, [&](int64_t, int64_t first, int64_t count) {
      change_usage(
          index, slots + first, count, &due[first],
          [=](int64_t usage) { return uint32_t(usage) != time; },
          [=](int64_t usage) { return (usage & ~int64_t{UINT32_MAX}) | time; });
    });
  }

  // The count's sign marks a row as counted, until all ids have been seen.
  const Blocks blocks(ids.size);
  const Scratch<int64_t> listed(blocks.count);
  const auto counted = [=](int64_t usage) {
    const float uses = std::bit_cast<float>(uint32_t(usage >> 32) & INT32_MAX) + (usage >= 0);
    return int64_t(uint64_t{std::bit_cast<uint32_t>(uses)} << 32 | time) | INT64_MIN;
  };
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
  const RowIndex index = index_of(arrays_);
  const Scratch<int32_t> slots(ids.size);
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

void RowMap::lookup(const Batch& batch, FloatArray output, std::span<const Span> spans) const {
  const TableLock lock(&counts_, TableLock::reader);
  const RowIndex index = index_of(arrays_);
  require(arrays_.size() > 2, "the map has no plane of rows");
  const Scratch<Feature> features(batch.features.size());
  for (size_t i = 0; i < batch.features.size(); ++i) {
    features[i] = batch.features[i];
    features[i].offset = 0;
    features[i].rows = index.capacity;
    features[i].stride = arrays_[2]->item_bytes();
  }
  const Scratch<int32_t> slots(batch.indices.size);
  if (spans.empty()) {
    find_in_blocks(index, batch.indices, slots.data(), [](auto...) {});
  } else {
    find_stacked(index, batch, spans, slots.data());
  }
  Batch located = batch;
  located.features = {features.data(), batch.features.size()};
  located.indices = {slots.data(), batch.indices.size, false};
  fbgemm_cpu::lookup(arrays_[2]->bytes(), located, output);
}

}  // namespace fbgemm_cpu
