// A table with a modest share of the lookups is sorted by one thread. A larger one is cut into
// pieces, which are each split by their rows' top digit; then each digit's bucket is sorted.
#include "embedding/sorted_lookups.h"

#include <atomic>
#include <numeric>
#include <ranges>
#include <vector>

#include "embedding/radix_sort.h"
#include "fbgemm_cpu/error.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

constexpr int64_t kPieceEntries = 16 << 10;
// Past this, a table's entries and their copy no longer fit in the cache of one core.
constexpr int64_t kMostEntriesAtOnce = 64 << 10;

int row_bits(const StackedTable& table) {
  return std::bit_width(uint64_t(std::max<int64_t>(table.feature->rows - 1, 0)));
}

// Consecutive indices of one feature, and where their entries go before sorting.
struct Source {
  const Stretch* stretch;
  int64_t begin, end, first_entry;
};

// Writes any range of the entries, in the order of table and then position.
class EntryWriter {
 public:
  EntryWriter(const Plan& plan, int64_t tables, SortedLookups& sorted)
      : plan_(plan), sorted_(sorted), sources_(plan.stretches().size()) {
    for (const Stretch& s : plan.stretches()) {
      sources_[count_++] = {&s, plan.position(s.first), plan.position(s.end), 0};
    }
    const std::span all(sources_.data(), count_);
    const auto order = [](const Source& s) {
      return std::pair(s.stretch->feature->table, s.stretch);
    };
    if (!std::ranges::is_sorted(all, {}, order)) std::ranges::sort(all, {}, order);
    int64_t* starts = sorted.table_starts.data();
    std::fill_n(starts, tables + 1, 0);
    int64_t entries = 0;
    for (Source& source : all) {
      source.first_entry = std::exchange(entries, entries + source.end - source.begin);
      starts[source.stretch->feature->table + 1] += source.end - source.begin;
    }
    std::partial_sum(starts, starts + tables + 1, starts);
  }

  void write(int64_t first, int64_t end, Entry* to) {
    const Source* source = std::partition_point(
        sources_.data(), sources_.data() + count_,
        [&](const Source& s) { return s.first_entry + s.end - s.begin <= first; });
    for (; first < end; ++source) {
      const int64_t begin = source->begin + first - source->first_entry;
      const int64_t count = std::min(source->end - begin, end - first);
      if (count > 0) write_part(*source->stretch, begin, count, to);
      first += count;
      to += count;
    }
  }

  std::atomic<bool> has_strays = false;

 private:
  // Marks where each bag starts: a running maximum then needs no branch on the bags' lengths.
  void mark_bags(const Stretch& stretch, int64_t begin, int64_t count, Entry* to) const {
    plan_.offsets.visit([&](const auto* offsets) {
      int64_t bag =
          std::upper_bound(offsets + stretch.first, offsets + stretch.end, begin) - offsets;
      std::fill_n(to, count, 0);
      to[0] = bag - 1;
      for (const int64_t end = begin + count; offsets[bag] < end; ++bag)
        to[offsets[bag] - begin] = bag;
    });
  }

  void write_part(const Stretch& stretch, int64_t begin, int64_t count, Entry* to) {
    const bool by_bag = plan_.is_pooled && !plan_.batch.sample_weights;
    if (plan_.is_pooled) mark_bags(stretch, begin, count, to);
    if (plan_.batch.sample_weights) {
      Entry bag = 0;
      for (int64_t i = 0; i < count; ++i) sorted_.bags[begin + i] = bag = std::max(bag, to[i]);
    }
    const uint64_t rows = stretch.feature->rows;
    const int shift = sorted_.source_bits;
    const uint64_t highest = plan_.batch.indices.visit([=](const auto* indices) {
      uint64_t highest = 0, bag = 0;
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t index = indices[begin + i];
        highest = std::max(highest, index);
        const uint64_t source = by_bag ? bag = std::max(bag, to[i]) : begin + i;
        to[i] = (index < rows ? index << shift : 0) | source;
      }
      return highest;
    });
    if (highest >= rows) has_strays.store(true, std::memory_order_relaxed);
  }

  const Plan& plan_;
  SortedLookups& sorted_;
  Scratch<Source> sources_;
  int64_t count_ = 0;
};

// A table that several threads sort.
struct SharedTable {
  int64_t first_entry, entries, pieces;
  Digit top;
  int64_t first_counter;  // each piece has the ends of its buckets there

  int64_t piece_start(int64_t piece) const { return first_entry + entries * piece / pieces; }
};

struct Job {
  int64_t table;  // among all tables if `part` is negative, and else among the shared ones
  int64_t part;   // a piece or a bucket
};

int checked_source_bits(const Plan& plan, const StackedTables& tables) {
  const uint64_t sources = std::max(plan.batch.indices.size, plan.offsets.size - 1);
  require(sources <= UINT32_MAX, "a backward pass takes up to ", UINT32_MAX,
          " indices and bags, not ", sources);
  const int bits = std::bit_width(sources);
  for (int64_t table = 0; table < tables.count; ++table) {
    require(row_bits(tables[table]) + bits <= 64, "table ", table, " has ",
            tables[table].feature->rows, " rows, which times ", sources, " lookups exceeds 2^62");
  }
  return bits;
}

}  // namespace

SortedLookups::SortedLookups(Plan& plan, const StackedTables& tables, int threads)
    : source_bits(checked_source_bits(plan, tables)),
      table_starts(tables.count + 1),
      entries(plan.batch.indices.size),
      bags(plan.batch.sample_weights ? plan.batch.indices.size : 0) {
  EntryWriter writer(plan, tables.count, *this);
  const int64_t total = table_starts[tables.count];
  // The rows of a sparse gradient come sorted. Other batches fail this test within a few indices.
  const auto ascends = [&](const auto* indices) {
    return std::is_sorted(indices, indices + plan.batch.indices.size);
  };
  if (plan.batch.features.size() == 1 && plan.batch.indices.visit(ascends)) {
    writer.write(0, total, entries.data());
    if (!writer.has_strays) return;
  }
  const int64_t fair_share = std::max(total / threads + total / threads / 8, kPieceEntries / 2);

  std::vector<SharedTable> shared;
  std::vector<Job> pieces, buckets;
  pieces.reserve(tables.count);
  int64_t counters = 0;
  for (int64_t table = 0; table < tables.count; ++table) {
    const int64_t size = table_starts[table + 1] - table_starts[table];
    if (size <= std::min(fair_share, kMostEntriesAtOnce)) {
      if (size > 0) pieces.push_back({table, -1});
      continue;
    }
    const int64_t count = std::max<int64_t>(divide_up(size, kPieceEntries), threads);
    const int all_bits = row_bits(tables[table]);
    const int bits =
        std::min<int>({int(std::bit_width(uint64_t(2 * count))), all_bits, kMaxDigitBits});
    const Digit top{bits ? source_bits + all_bits - bits : 0, bits};
    for (int64_t piece = 0; piece < count; ++piece) pieces.push_back({std::ssize(shared), piece});
    for (int64_t value = 0; value < top.values(); ++value)
      buckets.push_back({std::ssize(shared), value});
    shared.push_back({table_starts[table], size, count, top, counters});
    counters += count * top.values();
  }

  const Scratch<Entry> staged(shared.empty() ? 0 : total);
  const Scratch<uint32_t> bucket_ends(counters);
  const auto ends_of = [&](const SharedTable& table, int64_t piece) {
    return &bucket_ends[table.first_counter + piece * table.top.values()];
  };
  parallel_tasks(pieces.size(), threads, [&](int64_t task) {
    const auto [number, piece] = pieces[task];
    if (piece < 0) {
      const int64_t first = table_starts[number], end = table_starts[number + 1];
      return radix_sort(&entries[first], end - first, source_bits, row_bits(tables[number]),
                        [&](Entry* to) { writer.write(first, end, to); });
    }
    const SharedTable& table = shared[number];
    const int64_t first = table.piece_start(piece), size = table.piece_start(piece + 1) - first;
    const Scratch<Entry> unsorted(size);
    writer.write(first, first + size, unsorted.data());
    count_digits(unsorted.data(), size, table.top, ends_of(table, piece));
    distribute(unsorted.data(), &staged[first], size, table.top, ends_of(table, piece),
               [](Entry) {});
  });
  if (writer.has_strays) plan.report_indices();

  parallel_tasks(buckets.size(), threads, [&](int64_t task) {
    const SharedTable& table = shared[buckets[task].table];
    const int64_t bucket = buckets[task].part;
    const auto range_in = [&](int64_t piece) {
      const uint32_t* ends = ends_of(table, piece);
      return std::pair<int64_t, int64_t>(bucket ? ends[bucket - 1] : 0, ends[bucket]);
    };
    int64_t first = table.first_entry, size = 0;
    for (int64_t piece = 0; piece < table.pieces; ++piece) {
      const auto [begin, end] = range_in(piece);
      first += begin;
      size += end - begin;
    }
    const int bits = std::max(table.top.shift - source_bits, 0);
    radix_sort(&entries[first], size, source_bits, bits, [&](Entry* to) {
      for (int64_t piece = 0; piece < table.pieces; ++piece) {
        const auto [begin, end] = range_in(piece);
        to = std::copy_n(&staged[table.piece_start(piece) + begin], end - begin, to);
      }
    });
  });
}

}  // namespace fbgemm_cpu
