// Where the backward pass finds the gradient of each bag.
//
// One table's gradients lie a whole sample apart, so each has a page of its own and they crowd into
// few sets of the cache. A thread that will read them many times first gathers them into a block.
#pragma once

#include <algorithm>
#include <cstring>

#include "embedding/kernels.h"
#include "embedding/plan.h"

namespace fbgemm_cpu {

class GradientPlaces {
 public:
  // Table t has the lookups from table_starts[t] up to table_starts[t + 1].
  GradientPlaces(const Plan& plan, ConstFloatArray gradient, std::span<const int64_t> table_starts,
                 int threads)
      : data_(static_cast<RowPointer>(gradient.data)),
        size_(size_of(gradient.type)),
        offsets_(plan.is_pooled ? plan.end_item() : 0),
        gathered_(table_starts.size()) {
    std::fill_n(gathered_.data(), table_starts.size(), nullptr);
    if (!plan.is_pooled) return;
    for (const Stretch& stretch : plan.stretches()) {
      const int64_t table = stretch.feature->table, bytes = stretch.feature->dim * size_;
      const int64_t first = stretch.first, bags = stretch.end - first;
      const int64_t lookups = plan.position(stretch.end) - plan.position(first);
      const bool is_whole_table = lookups == table_starts[table + 1] - table_starts[table];
      const bool gathers = is_whole_table && bags > 0 && bags * bytes <= kMostBlockBytes &&
                           std::min(lookups, table_starts.back() / threads) >= kLeastReads * bags;
      if (gathers) {
        gathered_[table] = &stretch;
        block_bytes_ = std::max(block_bytes_, bags * bytes);
      }
      const int64_t start = gathers ? 0 : stretch.start * size_;
      const int64_t stride = gathers ? bytes : stretch.stride * size_;
      int64_t* offsets = offsets_.data() + first;
      for (int64_t i = 0; i < bags; ++i) offsets[i] = start + i * stride;
    }
  }

  // For each bag, how many bytes its gradient lies past its table's Reader::base().
  const int64_t* offsets() const { return offsets_.data(); }

  // One thread's view. It keeps the last block, as a thread's tasks follow each other.
  class Reader {
   public:
    explicit Reader(const GradientPlaces& places) : places_(places), block_(places.block_bytes_) {}

    RowPointer base(int64_t table) {
      const Stretch* stretch = places_.gathered_[table];
      if (!stretch) return places_.data_;
      if (std::exchange(held_, stretch) != stretch) places_.gather(*stretch, block_.data());
      return block_.data();
    }

   private:
    const GradientPlaces& places_;
    Scratch<uint8_t> block_;
    const Stretch* held_ = nullptr;
  };

 private:
  // A copy pays if each gradient is read this often, and if it stays near the core.
  static constexpr int64_t kLeastReads = 5, kMostBlockBytes = 2 << 20;

  void gather(const Stretch stretch, uint8_t* block) const {
    const int64_t bytes = stretch.feature->dim * size_, distance = prefetch_distance(bytes);
    const auto prefetch = [&](int64_t bag) __attribute__((always_inline)) {
      prefetch_bytes(data_ + stretch.place_of(std::min(bag, stretch.end - 1)) * size_, bytes);
    };
    for (int64_t bag = stretch.first; bag < stretch.end; ++bag, block += bytes) {
      prefetch(bag + distance);
      if (processor.drops_prefetches) prefetch(bag + kSecondDistance / 2);
      std::memcpy(block, data_ + stretch.place_of(bag) * size_, bytes);
    }
  }

  RowPointer data_;
  int64_t size_, block_bytes_ = 0;
  Scratch<int64_t> offsets_;
  Scratch<const Stretch*> gathered_;  // for each table, or null
};

}  // namespace fbgemm_cpu
