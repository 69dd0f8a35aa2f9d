#include "fbgemm_cpu/itep.h"

#include <cmath>
#include <numeric>

#include "fbgemm_cpu/unique.h"
#include "indexing/features.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

constexpr float kDecay = 0.98f;
constexpr int64_t kSampleStride = 23;

int64_t table_count(const PrunedTables& tables) {
  return check_table_offsets(tables.offsets, "buffer_offsets", tables.addresses.size());
}

int64_t table_count(const PrunedTables& tables, Integers physical_rows) {
  const int64_t count = table_count(tables);
  require(physical_rows.size == count, "emb_sizes has ", physical_rows.size,
          " elements, but buffer_offsets bounds ", count, " tables");
  for (int64_t t = 0; t < count; ++t) {
    require(physical_rows[t] >= 0, "emb_sizes[", t, "] is ", physical_rows[t],
            ", but must not be negative");
  }
  return count;
}

void require_rows(Integers values, const char* name, int64_t begin, int64_t end, int64_t rows) {
  values.visit([&](const auto* typed) {
    // The sign of the first term marks a negative value, that of the second a large one.
    uint64_t signs = 0;
    for (int64_t i = begin; i < end; ++i)
      signs |= int64_t{typed[i]} | (uint64_t(rows - 1) - typed[i]);
    for (int64_t i = begin; signs >> 63 && i < end; ++i) {
      require(typed[i] >= 0 && typed[i] < rows, name, "[", i, "] is ", typed[i], ", outside [0, ",
              rows, ")");
    }
  });
}

struct Feature {
  int64_t start, length, table, first_row, rows;
};

std::vector<Feature> checked(const PrunedTables& tables, const PrunedFeatures& given,
                             int64_t size) {
  const int64_t count = table_count(tables);
  require(given.lengths.size == given.tables.size && given.starts.size == given.tables.size,
          "buffer_idx has ", given.tables.size, " elements, but feature_lengths has ",
          given.lengths.size, " and feature_offsets ", given.starts.size);
  std::vector<Feature> features;
  std::vector<std::pair<int64_t, int64_t>> spans;
  for (int64_t f = 0; f < given.tables.size; ++f) {
    const int64_t t = given.tables[f], start = given.starts[f], length = given.lengths[f];
    require(t >= 0 && t < count, "buffer_idx[", f, "] is ", t, ", outside [0, ", count, ")");
    require(start >= 0 && start <= size, "feature_offsets[", f, "] is ", start, ", outside [0, ",
            size + 1, ")");
    require(length >= 0 && length <= size - start, "feature_lengths[", f, "] is ", length,
            ", outside [0, ", size - start + 1, ")");
    features.push_back(
        {start, length, t, tables.offsets[t], tables.offsets[t + 1] - tables.offsets[t]});
    if (length > 0) spans.emplace_back(start, start + length);
  }
  std::ranges::sort(spans);
  for (size_t k = 1; k < spans.size(); ++k) {
    require(spans[k].first >= spans[k - 1].second, "two features own values[", spans[k].first, "]");
  }
  return features;
}

// Adds each row's count at once, for the `limit` smallest rows: adding ones would round otherwise.
void add_counts(Integers values, int64_t begin, int64_t size, int64_t limit, float* utilities) {
  const Scratch<int64_t> ranks(size), rows(size), counts(size);
  values.visit([&](const auto* typed) { std::copy_n(typed + begin, size, ranks.data()); });
  const int64_t distinct = rank_keys({ranks.data(), size_t(size)});
  std::fill_n(counts.data(), distinct, 0);
  for (int64_t i = 0; i < size; ++i) rows[ranks[i]] = values[begin + i], ++counts[ranks[i]];
  for (int64_t r = 0; r < std::min(distinct, limit); ++r) utilities[rows[r]] += counts[r];
}

// The utility that about `physical` of the `rows` exceed.
float threshold_of(const float* utilities, int64_t rows, int64_t physical, int64_t step) {
  const int64_t stride = rows < kSampleStride ? 1 : kSampleStride, count = rows / stride;
  const int64_t first = (step % stride + stride) % stride;
  const Scratch<float> samples(count);
  for (int64_t i = 0; i < count; ++i) samples[i] = utilities[first + i * stride];
  const float share = std::max(1 - float(physical) / float(rows), 0.0f);
  float* chosen = samples.data() + std::min<int64_t>(share * float(count), count - 1);
  std::nth_element(samples.data(), chosen, samples.data() + count,
                   [](float a, float b) { return a < b || (!std::isnan(a) && std::isnan(b)); });
  return *chosen;
}

}  // namespace

void init_addresses(const PrunedTables& tables, Integers physical_rows) {
  parallel_tasks(table_count(tables, physical_rows), thread_count(), [&](int64_t t) {
    int64_t* addresses = tables.addresses.data() + tables.offsets[t];
    const int64_t rows = tables.offsets[t + 1] - tables.offsets[t];
    const int64_t kept = std::min(rows, physical_rows[t]);
    std::iota(addresses, addresses + kept, int64_t{0});
    std::fill(addresses + kept, addresses + rows, 0);
  });
}

void remap_and_count(const PrunedTables& tables, const PrunedFeatures& given,
                     MutableIntegers values, bool count_uses, std::span<const Integers> uses) {
  const std::vector<Feature> features = checked(tables, given, values.size);
  std::vector<int64_t> bounds = {0};
  for (const Feature& feature : features) bounds.push_back(bounds.back() + feature.length);
  parallel_pieces(bounds, 4, [&](int64_t f, int64_t begin, int64_t end) {
    const int64_t shift = features[f].start - bounds[f];
    require_rows(values, "values", begin + shift, end + shift, features[f].rows);
  });

  if (count_uses) {
    require(uses.empty() || uses.size() == features.size(), "full_values_list has ", uses.size(),
            " tensors, but buffer_idx has ", features.size(), " elements");
    std::vector<std::vector<int64_t>> by_table(tables.offsets.size - 1);
    for (size_t f = 0; f < features.size(); ++f) {
      by_table[features[f].table].push_back(f);
      if (uses.empty()) continue;
      require_rows(uses[f], "a tensor of full_values_list", 0, uses[f].size, features[f].rows);
    }
    parallel_tasks(by_table.size(), bounds.back() < 4096 ? 1 : thread_count(), [&](int64_t t) {
      for (const int64_t f : by_table[t]) {
        const Feature& feature = features[f];
        float* utilities = tables.utilities + feature.first_row;
        if (uses.empty()) {
          add_counts(values, feature.start, feature.length, feature.length, utilities);
        } else {
          add_counts(uses[f], 0, uses[f].size, feature.length, utilities);
        }
      }
    });
  }

  parallel_pieces(bounds, 24, [&](int64_t f, int64_t begin, int64_t end) {
    const int64_t* addresses = tables.addresses.data() + features[f].first_row;
    values.visit([&](auto* all) {
      auto* own = all + features[f].start;
      for (int64_t i = begin - bounds[f]; i < end - bounds[f]; ++i) own[i] = addresses[own[i]];
    });
  });
}

std::vector<std::vector<int64_t>> reassign_addresses(const PrunedTables& tables,
                                                     Integers physical_rows, int64_t step,
                                                     bool decay) {
  std::vector<std::vector<int64_t>> passed(table_count(tables, physical_rows));
  parallel_tasks(passed.size(), thread_count(), [&](int64_t t) {
    const int64_t rows = tables.offsets[t + 1] - tables.offsets[t];
    if (rows == 0) return;
    int64_t* addresses = tables.addresses.data() + tables.offsets[t];
    float* utilities = tables.utilities + tables.offsets[t];
    for (int64_t i = 0; decay && i < rows; ++i) utilities[i] *= kDecay;
    const float threshold = threshold_of(utilities, rows, physical_rows[t], step);
    for (int64_t in = 0, out = 0;; ++in, ++out) {
      while (in < rows && !((utilities[in] > threshold) & (addresses[in] == 0))) ++in;
      while (out < rows && !((utilities[out] <= threshold) & (addresses[out] != 0))) ++out;
      if (in == rows || out == rows) break;
      passed[t].push_back(addresses[out]);
      std::swap(addresses[in], addresses[out]);
    }
  });
  return passed;
}

}  // namespace fbgemm_cpu
