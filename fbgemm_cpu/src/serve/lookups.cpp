// Pools the bags of some items in many tables. One list of rows serves all of the tables, so that
// prefetching runs on from each to the next, even for a single item.
#include <algorithm>

#include "embedding/kernels.h"
#include "fbgemm_cpu/error.h"
#include "serve/request.h"

namespace fbgemm_cpu::serve {
namespace {

using Combine = Lookup::Combine;

// The offsets of these items' bags, and of the end of the last.
const int64_t* offsets_of(const Request& request, const Lookup& lookup, const Rows& rows) {
  return request.offsets[lookup.bags] + lookup.feature * request.items + rows.first;
}

[[gnu::cold]] RowPointer stray_row(Request& request, const Lookup& lookup, int64_t id) {
  if (id == -1 && lookup.skips_pruned) return nullptr;
  const Table& table = request.plan.tables[lookup.table];
  const std::string fault = "an index is " + std::to_string(id) + ", out of range for " +
                            table.name() + ", which has " + std::to_string(table.feature.rows) +
                            " rows";
  require(lookup.on_stray != Lookup::OnStray::refuse && id != -1 && table.feature.rows > 0, fault);
  if (lookup.on_stray == Lookup::OnStray::report) {
    const std::lock_guard lock(request.mutex);
    if (request.repairs.count++ == 0) request.repairs.first = fault + "; it is taken as 0";
  }
  return table.rows;
}

class RowList {
 public:
  RowList(Request& request, const Rows& rows, int64_t ids, int64_t bags)
      : request_(request),
        rows_(rows),
        pointers_(ids + kLookahead),
        weights_(ids),
        keys_(ids),
        bounds_(bags + 1) {
    bounds_[0] = 0;
  }

  void add(const Lookup& lookup) {
    const int64_t begin = size_;
    const Table& table = request_.plan.tables[lookup.table];
    lookup.bags < 0 ? add_dense(lookup) : add_jagged(lookup);
    if (table.keyed) find_keys(*table.keyed, begin);
    if (!request_.unverified || (table.keyed && table.keyed->rows.memory)) return;
    const size_t bytes = table.feature.stride;
    for (int64_t i = begin; i < size_; ++i) {
      if (pointers_[i]) request_.unverified->verify({pointers_[i], bytes});
    }
  }

  void pool(std::span<const Lookup> lookups) {
    std::fill_n(&pointers_[size_], kLookahead, size_ ? pointers_[size_ - 1] : nullptr);
    for (int i = 0; i < kFarthest; ++i) prefetch_line(pointers_[i]);
    const int64_t* bounds = bounds_.data();
    for (const Lookup& lookup : lookups) {
      const Feature& feature = request_.plan.tables[lookup.table].feature;
      // Bags that are evenly spaced in the output go together.
      const bool by_item = lookup.count > 1;
      const int64_t count = by_item ? lookup.count : rows_.count;
      for (int64_t item = 0; item < (by_item ? rows_.count : 1); ++item, bounds += count) {
        const BagList bags = {&feature,
                              pointers_.data(),
                              lookup.is_weighted ? weights_.data() : nullptr,
                              bounds,
                              count,
                              lookup.combine == Combine::mean};
        float* out = rows_.floats + item * rows_.float_stride + lookup.out;
        const int64_t stride = by_item ? feature.dim : rows_.float_stride;
        lookup.combine == Combine::max ? pool_largest(bags, out, stride) : sum(bags, out, stride);
      }
    }
  }

 private:
  // Appends a bag of `count` ids, which id(i) and weight(i) give.
  template <class Id, class Weight>
  [[gnu::always_inline]] void add_bag(const Lookup& lookup, int64_t count, Id id, Weight weight) {
    const Table& table = request_.plan.tables[lookup.table];
    const uint64_t height = table.feature.rows, stride = table.feature.stride;
    const uint8_t* first_row = table.rows;
    const int64_t padding = lookup.padding;
    const bool is_weighted = lookup.is_weighted, is_keyed = table.keyed != nullptr;
    int64_t size = size_;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = id(i);
      if (is_weighted) weights_[size] = weight(i);
      if (is_keyed) {
        keys_[size++] = index;
        continue;
      }
      const bool is_row = static_cast<uint64_t>(index) < height;
      pointers_[size] = is_row ? first_row + index * stride : stray_row(request_, lookup, index);
      size += !is_row || index != padding;
    }
    bounds_[++bags_] = size_ = size;
  }

  void add_dense(const Lookup& lookup) {
    const int64_t length = lookup.ids.size() / lookup.count;
    for (int64_t item = 0; item < rows_.count; ++item) {
      for (int64_t bag = 0; bag < lookup.count; ++bag) {
        const auto id = [&](int64_t i) {
          return rows_.integer(item, lookup.ids[bag * length + i]);
        };
        const auto weight = [&](int64_t i) {
          return rows_.value(item, lookup.weights[bag * length + i]);
        };
        add_bag(lookup, length, id, weight);
      }
    }
  }

  void add_jagged(const Lookup& lookup) {
    const Bags& source = request_.plan.bags[lookup.bags];
    const int64_t* offsets = offsets_of(request_, lookup, rows_);
    const Places positions = lookup.weights, changes = lookup.changes;
    const auto* weights = static_cast<const float*>(
        lookup.is_weighted && positions.empty() ? request_.inputs[source.weights].data : nullptr);
    integers_of(request_.inputs[source.ids]).visit([&](const auto* ids) {
      const auto add_range = [&](int64_t begin, int64_t count) {
        require(positions.empty() || count <= std::ssize(positions), "a bag has ", count,
                " ids, but the model has weights for ", positions.size(), " positions");
        const auto id = [=](int64_t i) {
          int64_t changed = ids[begin + i];
          for (size_t k = 0; k < changes.size(); k += 2) {
            changed = calculate(Arithmetic(changes[k]), changed, changes[k + 1], 0);
          }
          return changed;
        };
        add_bag(lookup, count, id, [&](int64_t i) {
          return positions.empty() ? weights[begin + i] : rows_.value(0, positions[i]);
        });
      };
      if (lookup.combine != Combine::none && lookup.padding < 0 && positions.empty()) {
        // As one bag and then cut up, since a loop for each would mispredict its end.
        const int64_t shift = size_ - offsets[0];
        const int64_t count = offsets[rows_.count] - offsets[0];
        const Table& table = request_.plan.tables[lookup.table];
        const Batch batch = {{}, integers_of(request_.inputs[source.ids]), {}};
        if (!table.keyed && changes.empty() &&
            FBGEMM_DISPATCH(find_rows)(table.rows, table.feature, batch, offsets[0],
                                       offsets[0] + count, &pointers_[size_])) {
          if (weights) std::copy_n(weights + offsets[0], count, &weights_[size_]);
          size_ += count;
        } else {
          add_range(offsets[0], count);
          --bags_;
        }
        for (int64_t item = 1; item <= rows_.count; ++item)
          bounds_[++bags_] = offsets[item] + shift;
        return;
      }
      for (int64_t item = 0; item < rows_.count; ++item) {
        const int64_t begin = offsets[item], length = offsets[item + 1] - begin;
        if (lookup.combine != Combine::none) {
          add_range(begin, length);
        } else {
          for (int64_t i = 0; i < lookup.count; ++i) add_range(begin + i, i < length);
        }
      }
    });
  }

  // An id with no row has slot 0, which holds zeros.
  void find_keys(const KeyedRows& keyed, int64_t begin) {
    const Scratch<int32_t> slots(size_ - begin);
    keyed.map.find({&keys_[begin], size_ - begin}, slots.data());
    for (int64_t i = begin; i < size_; ++i) {
      pointers_[i] = keyed.rows.used.data() + slots[i - begin] * keyed.rows.item;
    }
  }

  static void sum(const BagList& bags, float* out, int64_t stride) {
    FBGEMM_DISPATCH(pool_bags)(bags,
                               {reinterpret_cast<char*>(out), FloatType::fp32, 4 * stride, 0});
  }

  // An empty bag gives zeros.
  static void pool_largest(const BagList& bags, float* out, int64_t stride) {
    const int64_t dim = bags.feature->dim;
    const Scratch<float> row(dim);
    for (int64_t bag = 0; bag < bags.count; ++bag, out += stride) {
      std::fill_n(out, dim, 0.0f);
      for (int64_t i = bags.bounds[bag]; i < bags.bounds[bag + 1]; ++i) {
        const int64_t one[] = {i, i + 1};
        sum({bags.feature, bags.rows, nullptr, one, 1, false}, row.data(), dim);
        const bool is_first = i == bags.bounds[bag];
        for (int64_t j = 0; j < dim; ++j) out[j] = is_first || row[j] > out[j] ? row[j] : out[j];
      }
    }
  }

  Request& request_;
  const Rows& rows_;
  const Scratch<RowPointer> pointers_;
  const Scratch<float> weights_;
  const Scratch<int64_t> keys_, bounds_;
  int64_t size_ = 0, bags_ = 0;
};

}  // namespace

void find_offsets(const Request& request, const Bags& bags, int64_t* offsets) {
  const auto name = [&](int64_t input) { return request.plan.inputs[input].name.c_str(); };
  const int64_t ids = request.inputs[bags.ids].size, count = bags.features * request.items;
  if (bags.weights >= 0) {
    require(request.inputs[bags.weights].size == ids, name(bags.weights), " has ",
            request.inputs[bags.weights].size, " elements, but ", name(bags.ids), " has ", ids);
  }
  integers_of(request.inputs[bags.bounds]).visit([&](const auto* all) {
    const auto* given = all + bags.first * request.items;
    if (bags.form != Bags::Form::lengths) {
      offsets[count] = count ? ids : 0;
      std::copy_n(given, count + (bags.form == Bags::Form::offsets), offsets);
      const int64_t* fall = std::is_sorted_until(offsets, offsets + count + 1);
      require(offsets[0] == 0, name(bags.bounds), " must start at 0, not ", offsets[0]);
      if (fall == offsets + count + 1) return;
      fail(name(bags.bounds), " must not fall, nor pass the ", ids, " ids, but ", fall[-1],
           " comes before ", *fall);
    }
    int64_t total = offsets[0] = 0;
    for (int64_t i = 0; i < count; ++i) {
      require(static_cast<uint64_t>(given[i]) <= static_cast<uint64_t>(ids - total),
              name(bags.bounds), "[", i, "] is ", given[i], ", but must be 0 to ", ids - total,
              ", the ids that ", name(bags.ids), " has left");
      offsets[i + 1] = total += given[i];
    }
  });
  require(offsets[count] == ids, name(bags.bounds), " covers ", offsets[count], " ids, but ",
          name(bags.ids), " has ", ids);
}

void run_lookups(Request& request, std::span<const Lookup> lookups, const Rows& rows) {
  int64_t ids = 0, bags = 0;
  for (const Lookup& lookup : lookups) {
    const int64_t* offsets = lookup.bags < 0 ? nullptr : offsets_of(request, lookup, rows);
    ids += offsets ? offsets[rows.count] - offsets[0] : rows.count * lookup.ids.size();
    bags += rows.count * lookup.count;
  }
  RowList list(request, rows, ids, bags);
  for (const Lookup& lookup : lookups) list.add(lookup);
  list.pool(lookups);
}

}  // namespace fbgemm_cpu::serve
