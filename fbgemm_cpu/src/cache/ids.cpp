// What follows from a row's id among the stacked tables.
#include <atomic>

#include "fbgemm_cpu/cache.h"
#include "fbgemm_cpu/error.h"
#include "indexing/hash.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

template <class Offset>
bool rise_within(const Offset* offsets, int64_t bags, int64_t indices) {
  int falls = 0;
  for (int64_t bag = 0; bag < bags; ++bag) falls |= offsets[bag] > offsets[bag + 1];
  return !falls && offsets[0] >= 0 && offsets[bags] <= indices;
}

template <class Index>
bool stack(StackedFeature feature, const Index* indices, int64_t count, int64_t placeholder,
           int64_t* ids) {
  const uint64_t first = feature.first_id < 0 ? placeholder : feature.first_id;
  const uint64_t mask = feature.first_id < 0 ? 0 : ~uint64_t{0}, rows = feature.rows;
  uint64_t faults = 0;  // by signs, since SSE2 cannot compare 64 bits
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t index = int64_t{indices[i]}, fault = -(((rows - 1 - index) | index) >> 63);
    ids[i] = (first + (index & mask)) | fault;
    faults |= fault;
  }
  return !faults;
}

template <class Index>
bool pair(KeyedFeature feature, const Index* indices, int64_t count, int64_t* keys) {
  const uint64_t first = feature.first_id, rows = feature.rows, is_bounded = feature.rows >= 0;
  uint64_t faults = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t index = int64_t{indices[i]};
    const uint64_t fault = -((((rows - 1 - index) | index) >> 63) & is_bounded);
    keys[2 * i] = feature.table | fault;
    keys[2 * i + 1] = (first + index) | fault;
    faults |= fault;
  }
  return !faults;
}

// write(feature, indices, count, ids) writes `kWidth` numbers for each. Only pairs may be
// unbounded.
template <int64_t kWidth, class Feature, class Write>
bool by_feature(std::span<const Feature> features, Integers indices, Integers offsets, int64_t* ids,
                Write write) {
  std::vector<int64_t> bounds{0};
  for (const Feature& feature : features) {
    require(feature.rows >= 1 - kWidth && feature.bags >= 0 &&
                feature.bags < offsets.size - bounds.back(),
            "a feature has ", feature.rows, " rows and ", feature.bags, " bags from bag ",
            bounds.back(), ", but offsets has ", offsets.size, " entries");
    bounds.push_back(bounds.back() + feature.bags);
  }
  const int64_t bags = bounds.back();
  require(bags + 1 == offsets.size, "offsets has ", offsets.size, " entries, not ", bags + 1);
  if (!offsets.visit([&](auto* typed) { return rise_within(typed, bags, indices.size); })) {
    std::fill_n(ids, kWidth * indices.size, -1);
    return false;
  }
  for (int64_t& bound : bounds) bound = offsets[bound];
  std::fill(ids, ids + kWidth * bounds.front(), -1);
  std::fill(ids + kWidth * bounds.back(), ids + kWidth * indices.size, -1);
  std::atomic<bool> is_sound = bounds.back() == indices.size;
  parallel_ranges(indices.size, 16 * kWidth, [&](int64_t begin, int64_t end) {
    size_t f = std::ranges::upper_bound(bounds.begin() + 1, bounds.end(), begin) - bounds.begin();
    for (; f < bounds.size() && bounds[f - 1] < end; ++f) {
      const int64_t first = std::max(begin, bounds[f - 1]), last = std::min(end, bounds[f]);
      const auto run = [&](auto* typed) {
        return write(features[f - 1], typed + first, last - first, ids + kWidth * first);
      };
      if (!indices.visit(run)) is_sound = false;
    }
  });
  return is_sound;
}

}  // namespace

bool stack_indices(std::span<const StackedFeature> features, Integers indices, Integers offsets,
                   int64_t placeholder, int64_t* ids) {
  return by_feature<1>(features, indices, offsets, ids,
                       [=](auto feature, auto* typed, int64_t count, int64_t* own) {
                         return stack(feature, typed, count, placeholder, own);
                       });
}

bool key_indices(std::span<const KeyedFeature> features, Integers indices, Integers offsets,
                 int64_t* keys) {
  return by_feature<2>(features, indices, offsets, keys, [](auto... all) { return pair(all...); });
}

void draw_rows(std::span<const int64_t> ids, int64_t seed, int64_t dim, float* rows) {
  const uint64_t key = avalanche(uint64_t(seed) + 1);
  parallel_ranges(ids.size(), dim * sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const uint64_t row = avalanche(ids[i] + key);
      for (int64_t column = 0; column < dim; ++column)
        rows[i * dim + column] = int32_t(avalanche(row + column + 1) >> 40) * 0x1p-24f;
    }
  });
}

}  // namespace fbgemm_cpu
