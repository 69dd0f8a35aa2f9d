// Cuts a search into scans, by groups of queries and then by parts of the table, and merges them.
#include "embedding/layout.h"
#include "embedding/table_lock.h"
#include "fbgemm_cpu/retrieval.h"
#include "jagged/placement.h"
#include "quantize/affine.h"
#include "retrieval/scan.h"
#include "rowmap/index.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// A group's queries and candidates stay in the L2 cache.
constexpr int64_t kGroupBytes = 256 << 10, kLeastGroup = 16, kMostGroup = 256;
// Each part starts with no threshold, so it should have many rows for each result.
constexpr int64_t kLeastRowsPerResult = 64;
constexpr int64_t kScansPerThread = 4;

void write_best(Candidate* found, int64_t count, int64_t k, float* scores, int64_t* ids) {
  const int64_t kept = std::min(count, k);
  std::nth_element(found, found + kept, found + count);
  std::sort(found, found + kept);
  for (int64_t i = 0; i < k; ++i) {
    scores[i] = i < kept ? score_of(found[i].rank) : -INFINITY;
    ids[i] = i < kept ? found[i].id : -1;
  }
}

class Searcher {
 public:
  Searcher(const uint8_t* weights, const Feature& table, const Search& search,
           const RowMap::Header* headers)
      : weights_(weights),
        headers_(headers),
        table_(table),
        search_(search),
        excluded_(search.excluded.size) {
    for (int64_t i = 0; i < search.excluded.size; ++i) excluded_[i] = search.excluded[i];
  }

  // Searches for `count` queries, from `first` on, with the table cut into `parts`.
  void run(int64_t first, int64_t count, int64_t parts, int threads, float* scores, int64_t* ids) {
    const int64_t k = search_.k, height = divide_up(table_.rows, parts);
    const int64_t room = std::min(2 * k, height);
    const Scratch<Candidate> candidates(parts * count * room);
    const Scratch<Selection> selections(parts * count);
    for (int64_t q = 0; q < count; ++q) {
      const std::span<const int64_t> excluded = sorted_exclusions(first + q);
      for (int64_t at = q; at < parts * count; at += count) {
        selections[at] = {&candidates[at * room], k, 0, excluded, headers_};
      }
    }
    ConstMatrix all(search_.queries, search_.count, table_.dim);
    all.strided = search_.strided_queries;
    const DenseBlock queries(all, first, count, 0, table_.dim);
    parallel_tasks(parts, threads, [&](int64_t part) {
      const int64_t start = part * height;
      FBGEMM_DISPATCH(scan_rows)
      ({weights_, search_.strided_rows, table_, start, std::min(height, table_.rows - start),
        static_cast<const float*>(queries.data), std::span(&selections[part * count], count)},
       count == search_.count);
    });
    parallel_tasks(count, parts > 1 ? threads : 1, [&](int64_t q) {
      const Scratch<Candidate> found(parts * room);
      int64_t size = 0;
      for (int64_t part = 0; part < parts; ++part) {
        const Selection& own = selections[part * count + q];
        std::copy_n(own.candidates, own.size, found.data() + size);
        size += own.size;
      }
      write_best(found.data(), size, k, scores + (first + q) * k, ids + (first + q) * k);
    });
  }

 private:
  std::span<const int64_t> sorted_exclusions(int64_t query) {
    const Integers offsets = search_.excluded_offsets;
    if (offsets.size == 0) return {};
    const std::span own(excluded_.data() + offsets[query], excluded_.data() + offsets[query + 1]);
    std::sort(own.begin(), own.end());
    return own;
  }

  const uint8_t* weights_;
  const RowMap::Header* headers_;
  const Feature& table_;
  const Search& search_;
  Scratch<int64_t> excluded_;
};

void search_rows(std::span<const uint8_t> weights, const Feature& table,
                 const RowMap::Header* headers, const Search& search, float* scores, int64_t* ids) {
  check_layout({&table, 1}, weights.size());
  const int64_t count = search.count, k = search.k;
  if (search.excluded_offsets.size > 0) {
    require_size(search.excluded_offsets.size, "the size of exclude_offsets", count + 1,
                 "the number of queries + 1");
    require_offsets({search.excluded_offsets, "exclude_offsets"}, search.excluded.size, "exclude");
  }
  if (count == 0 || k == 0) return;
  const double bytes = double(table.rows) * (table.stride + count * (table.dim + 16.0) / 2);
  const int threads = bytes < 4 * kTaskBytes ? 1 : thread_count();
  const int64_t scans = threads == 1 ? 1 : threads * kScansPerThread;
  const int64_t parts = std::clamp<int64_t>(table.rows / k / kLeastRowsPerResult, 1, scans);
  const int64_t fit = kGroupBytes / (4 * table.dim + 32 * k) / kLeastGroup * kLeastGroup;
  int64_t group = std::clamp(fit, kLeastGroup, kMostGroup);
  // Threads take whole groups if there are enough of them, or if the table is too short to cut.
  const bool shares_rows = parts >= threads && count < group * scans;
  if (!shares_rows) group = std::min(group, divide_up(count, scans * kLeastGroup) * kLeastGroup);

  Searcher searcher(weights.data(), table, search, headers);
  const TableLock lock(weights.data(), TableLock::reader);
  parallel_tasks(divide_up(count, group), shares_rows ? 1 : threads, [&](int64_t task) {
    searcher.run(task * group, std::min(group, count - task * group), shares_rows ? parts : 1,
                 shares_rows ? threads : 1, scores, ids);
  });
}

}  // namespace

void top_k(std::span<const uint8_t> weights, const Feature& table, const Search& search,
           float* scores, int64_t* ids) {
  const int64_t k = search.k;
  require(k >= 0 && k <= table.rows, "k is ", k, ", outside [0, ", table.rows, "]");
  search_rows(weights, table, nullptr, search, scores, ids);
}

void RowMap::top_k(Feature table, const Search& search, float* scores, int64_t* ids) const {
  const TableLock lock(&counts_, TableLock::reader);
  const RowIndex index = index_of(arrays_, nullptr);
  require(!tables_, "a map of several tables cannot be searched");
  require(arrays_.size() > 2, "the map has no plane of rows");
  require_not_negative(search.k, "k");
  table.offset = 0;
  table.rows = std::clamp<int64_t>(counts_.last_slot, 0, index.capacity - 1) + 1;
  table.stride = arrays_[2]->item_bytes();
  search_rows(arrays_[2]->bytes(), table, index.headers, search, scores, ids);
}

}  // namespace fbgemm_cpu
