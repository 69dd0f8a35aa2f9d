/// \file
/// Tables that are keyed by raw ids, and grow as rows are written.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "fbgemm_cpu/delta.h"
#include "fbgemm_cpu/retrieval.h"

namespace fbgemm_cpu {

/// Gives each id, which is any int64, a slot in some arrays. It is a view: it owns no memory.
///
/// Slot 0 holds zeros, and stands for every id that has no row. An empty map has counts of zero,
/// one bucket of zeros, and that slot, whose usage is #kFree. Threads may call lookup(), read()
/// and write() at once, and each sees all of a write or none of it.
///
/// Several tables may share a map. Every list of ids then has pairs: a table's number, and an id.
class RowMap {
 public:
  /// Items of one size, end to end, in memory that can be exchanged for more.
  class Array {
   public:
    virtual ~Array() = default;
    /// The items' bytes.
    virtual std::span<uint8_t> bytes() const = 0;
    /// The size of an item, from 1 up.
    virtual int64_t item_bytes() const = 0;
    /// Makes room for `items`, with move_bytes(). If it throws, it has changed nothing.
    virtual void grow(int64_t items) = 0;
  };

  /// How much of the arrays is in use.
  struct Counts {
    int64_t rows;       ///< The ids that have a row.
    int64_t last_slot;  ///< The highest slot that was ever taken.
    int64_t free_slot;  ///< The slot that was freed last, or 0.
    int64_t removals;   ///< A row stays in its slot for as long as this stays the same.
  };

  /// What a slot has beside its row.
  struct Header {
    int64_t id;     ///< Or in a free slot, the slot that was freed before it.
    int64_t usage;  ///< Any number but #kFree. To find(), a time below an FP32 count.
  };

  static constexpr int64_t kFree = INT64_MIN;  ///< The usage of a slot that holds no row.
  static constexpr int64_t kBucketBytes = 64;  ///< The size of an item of the index.

  /// One change to a map, in the order in which it is made.
  struct Change {
    bool clears = false;                    ///< Whether all rows go.
    std::span<const int64_t> removed = {};  ///< Ids whose rows go. They need not have any.
    std::span<const int64_t> ids = {};      ///< Ids that get a row. Of equal ones the last counts.
    std::span<const int64_t> usage = {};    ///< One for each of `ids`, or one for all.
    const uint8_t* records = nullptr;       ///< For each of `ids`, its item of each plane.
    int64_t record_bytes = 0;               ///< The size of a record. What it lacks becomes zero.
    int64_t spare_slots = 0;                ///< The room to leave past Counts::last_slot.
  };

  /// When find() adds 1 to the count of a row, however often its ids name that row.
  enum class Counting {
    never,      ///< It leaves the count.
    each_call,  ///< In every call.
    each_time,  ///< Unless the row has that time and a count already. It saves a pass.
  };

  /// `arrays` are the index, the headers, and then any planes, each with an item for each slot.
  /// In a shared map, `tables` has each slot's table: in 1 byte up to 126, or in 2 up to 32766.
  RowMap(Counts& counts, std::span<Array* const> arrays, Array* tables = nullptr);

  /// Writes the slot of each id, and returns how many are 0. No write() may run meanwhile.
  ///
  /// A `time` in [0, 2^32) is stamped on the rows found, and only then can they be counted.
  int64_t find(Integers ids, int32_t* slots, int64_t time = -1,
               Counting counts = Counting::never) const;

  /// Fills `positions` with those of the first slots that are 0. There must be that many.
  static void list_absent(const int32_t* slots, std::span<int64_t> positions);

  /// Copies out each id's usage and the start of its record: #kFree and zeros if it has no row.
  void read(Integers ids, int64_t* usage, uint8_t* records, int64_t record_bytes) const;

  /// Makes a change, and grows the arrays as it needs. If it throws, no row has changed.
  void write(const Change& change);

  /// As fbgemm_cpu::lookup(), in the first plane, with ids for indices. Of each feature it reads
  /// only the dimension, the format and, in a shared map, the table: so these ids are no pairs.
  void lookup(const Batch& batch, FloatArray output) const;

  /// As fbgemm_cpu::top_k(), in the same way, among the ids that have a row. `k` may exceed them.
  /// The map must not be shared.
  void top_k(Feature table, const Search& search, float* scores, int64_t* ids) const;

 private:
  void require_record_bytes(int64_t given) const;
  int64_t count_of(int64_t numbers) const;

  Counts& counts_;
  std::span<Array* const> arrays_;
  Array* tables_;
};

/// Copies `from` to the start of `to`, and zeroes the rest. The pages of `from` are handed back to
/// the system on the way, and the zeros take none, so that the two never need more than one did.
void move_bytes(std::span<uint8_t> from, std::span<uint8_t> to);

/// Counts one sighting of each id, and writes how many it has had, up to 255.
///
/// `sketch` is any number of lines of 64 counters, zero at first. A count may be too high. It is
/// too low only once about ten ids share a line, which then halves its counts.
void count_sightings(std::span<uint8_t> sketch, std::span<const int64_t> ids, uint8_t* sightings);

/// A table that is served by raw id, and kept up to date by deltas. An unknown id reads as zeros.
/// Threads may look up and apply at once.
class GrowingTable {
 public:
  /// An empty table.
  GrowingTable(RowFormat format, int64_t dim);
  ~GrowingTable();

  /// Applies a delta of one table: a lookup sees all of it or none. Throws Error, and changes
  /// nothing, if its rows have another layout or it does not follow position().
  void apply(const Delta& delta);

  /// As fbgemm_cpu::lookup(), with ids for indices. Each feature of `batch` must be feature().
  void lookup(const Batch& batch, FloatArray output) const;

  /// Writes each id's slot, and returns the rows, `feature().stride` bytes for each slot. It takes
  /// no lock: the caller must hold apply() off for as long as it uses them.
  std::span<const uint8_t> locate(Integers ids, int32_t* slots) const;

  /// The layout of its rows.
  const Feature& feature() const;

  /// The ids that have a row.
  int64_t rows() const;

  /// Where the last delta left it.
  Delta::Position position() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fbgemm_cpu
