// FBGEMM's operators on a row cache, around the directory of `_cache_find` and `_cache_admit`.
#include <ATen/ops/randint.h>

#include <bit>
#include <cmath>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

int64_t leading_count(const Tensor& count, const char* name, int64_t size) {
  require(count.numel() == 1, name, " must have 1 element, not ", count.numel());
  const int64_t number = integers(count, name)[0];
  require(0 <= number && number <= size, name, " is ", number, ", outside [0, ", size, "]");
  return number;
}

Tensor wanted_stats(const IValue& is_wanted, const IValue& stats) {
  if (!is_wanted.toBool()) return {};
  require(stats.isTensor() && stats.toTensor().sizes() == at::IntArrayRef(6),
          "gather_cache_stats needs uvm_cache_stats of shape [6]");
  return stats.toTensor();
}

// Once for each distinct line.
void add_to_locks(const Tensor& locks, const Tensor& lines, int64_t amount) {
  const Tensor used = lines.masked_select(lines.ge(0)).to(at::kLong);
  locks.put_(used, locks.take(used).add(amount));
}

Values cache_lookup(const Values& a) {
  Ints ids = integers(a[0].toTensor(), "linear_cache_indices");
  const Tensor stats = wanted_stats(a[3], a[4]);
  const bool has_more = a.size() > 5;  // the direct-mapped lookup ends there
  if (has_more && a[5].isTensor()) {
    const int64_t count = leading_count(a[5].toTensor(), "num_uniq_cache_indices", ids.size());
    std::fill(ids.begin() + count, ids.end(), -1);
  }
  const Tensor lines = call_for_tensor("_cache_find", {tensor_of(ids), a[2], a[1]});
  if (has_more && a[6].isTensor()) {
    const Tensor& output = a[6].toTensor();
    require(output.sizes() == lines.sizes(), "lxu_cache_locations_output has shape ",
            text_of(output.sizes()), ", not ", text_of(lines.sizes()));
    output.copy_(lines);
  }
  if (stats.defined()) {
    const int32_t* found = lines.const_data_ptr<int32_t>();
    int64_t absent = 0;
    for (const int64_t id : ids) absent += *found++ < 0 && id >= 0 && id != a[2].toInt();
    stats.select(0, 5).add_(absent);
  }
  return {lines};
}

Values unlock(const Tensor& locks, const Tensor& locations) {
  const Ints lines = integers(locations, "lxu_cache_locations");
  for (size_t i = 0; i < lines.size(); ++i) {
    require(lines[i] >= -1 && lines[i] < locks.numel(), "lxu_cache_locations[", i, "] is ",
            lines[i], ", outside [-1, ", locks.numel(), ")");
  }
  add_to_locks(locks, tensor_of(lines), -1);
  return {};
}

Values update_locations(const Tensor& old, const Tensor& fresh, const OptionalTensor& count) {
  require(old.dim() == 1 && old.sizes() == fresh.sizes(),
          "the locations must be 1-D and alike, not of shapes ", text_of(old.sizes()), ", ",
          text_of(fresh.sizes()));
  if (count) {
    const int64_t leading = leading_count(*count, "num_uniq_cache_indices", old.size(0));
    old.narrow(0, 0, leading).copy_(fresh.narrow(0, 0, leading));
  } else {
    old.copy_(fresh.where(old.eq(-1).logical_and(fresh.ge(0)), old));
  }
  return {};
}

Ints first_ids(const Tensor& sums) {
  Ints firsts = integers(sums, "cache_hash_size_cumsum");
  require(firsts.size() >= 2, "cache_hash_size_cumsum has ", firsts.size(),
          " entries, not 2 or more");
  return firsts;
}

int64_t id_of(const Ints& firsts, int64_t feature, int64_t row) {
  return firsts[feature] >= 0 && row >= 0 ? wrapping_sum(firsts[feature], row) : firsts.back();
}

Values linearize(const Tensor& sums, const Tensor& indices, const Tensor& offsets,
                 const OptionalTensor& first_bags, int64_t, int64_t base) {
  const Ints firsts = first_ids(sums), rows = integers(indices, "indices");
  require(base >= 0, "indices_base_offset is ", base, ", below 0");
  Ints bounds;
  if (first_bags) {
    const Ints all = integers(offsets, "offsets");
    for (const int64_t bag : indices_of(*first_bags, "B_offsets", all.size())) {
      bounds.push_back(all[bag]);
    }
    require(bounds.size() == firsts.size(), "B_offsets has ", bounds.size(), " entries, not ",
            firsts.size());
    check_offsets(bounds, "offsets[B_offsets]");
  } else {
    bounds = feature_bounds(offsets, firsts.size() - 1, INT64_MAX);
  }
  for (int64_t& bound : bounds) bound = std::clamp<int64_t>(bound - base, 0, rows.size());
  Ints ids(rows.size(), firsts.back());
  for (size_t f = 0; f + 1 < bounds.size(); ++f) {
    for (int64_t i = bounds[f]; i < bounds[f + 1]; ++i) ids[i] = id_of(firsts, f, rows[i]);
  }
  return {tensor_of(ids)};
}

Values linearize_rows(const Tensor& sums, const Tensor& tables, const Tensor& row_tensor) {
  const Ints firsts = first_ids(sums);
  const Ints features = indices_of(tables, "update_table_indices", firsts.size() - 1);
  Ints rows = integers(row_tensor, "update_row_indices");
  require(features.size() == rows.size(), "there are ", features.size(), " tables for ",
          rows.size(), " rows");
  require(row_tensor.scalar_type() == at::kLong || firsts.back() <= INT32_MAX, "the ids reach ",
          firsts.back(), ", past the rows' ", INT32_MAX);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = id_of(firsts, features[i], rows[i]);
  return {tensor_of(rows, row_tensor.scalar_type())};
}

Values masked_copy(const Tensor& self, const Tensor& indices, const Tensor& values,
                   const Tensor& count, bool is_put) {
  const Tensor &listed = is_put ? values : self, &named = is_put ? self : values;
  if (listed.dim() != 2 || named.dim() != 2 || listed.size(1) != named.size(1) ||
      listed.dtype() != named.dtype()) {
    fail("self and values must be matrices of one width and dtype, but one is ",
         text_of(listed.scalar_type()), " ", text_of(listed.sizes()), " and the other ",
         text_of(named.scalar_type()), " ", text_of(named.sizes()));
  }
  const Ints rows = integers(indices, "indices");
  const int64_t used =
      leading_count(count, "count", std::min<int64_t>(std::ssize(rows), listed.size(0)));
  Ints order;
  for (int64_t i = 0; i < used; ++i) {
    require(rows[i] < named.size(0), "indices[", i, "] is ", rows[i], ", outside [0, ",
            named.size(0), ")");
    if (rows[i] >= 0) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](int64_t i) { return rows[i]; });
  Ints to, from;
  for (size_t j = 0; j < order.size(); ++j) {
    const int64_t i = order[j];
    if (is_put && j + 1 < order.size() && rows[order[j + 1]] == rows[i]) continue;  // the last wins
    to.push_back(is_put ? rows[i] : i);
    from.push_back(is_put ? i : rows[i]);
  }
  // Indexing has no kernels for FP8.
  const auto raw = [](const Tensor& x) { return x.itemsize() == 1 ? x.view(at::kByte) : x; };
  raw(self).index_copy_(0, tensor_of(to), raw(values).index_select(0, tensor_of(from)));
  return {};
}

// As `_rounded_at_random` in ops/tbe/_codecs.py.
float rounded_at_random(ScalarType dtype, float value, int64_t noise) {
  if (std::isnan(value)) return value;
  if (dtype == at::kBFloat16) {
    return std::bit_cast<float>(uint32_t(std::bit_cast<uint32_t>(value) + (noise >> 16)) &
                                0xffff0000);
  }
  constexpr int kNoiseBits = 13;
  const bool is_half = dtype == at::kHalf;
  const int least = is_half ? -14 : dtype == at::kFloat8_e4m3fn ? -6 : -7;
  const double size = std::abs(value), share = std::ldexp(noise >> (32 - kNoiseBits), -kNoiseBits);
  if (std::isinf(size)) return value;
  const double gap = std::ldexp(1, std::clamp(std::ilogb(size), least, 15) - (is_half ? 10 : 3));
  const double result =
      is_half ? std::min(std::floor(float(size / gap + share)) * gap, 65504.0)
              : std::nearbyint(float(size / gap + share - (0.5 - 0.5 / (1 << kNoiseBits)))) * gap;
  return std::copysign(result, value);
}

Tensor converted(const Tensor& given, ScalarType dtype, bool is_stochastic) {
  const bool is_fp8 = dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e4m3fnuz;
  const bool is_narrow = is_fp8 || dtype == at::kHalf || dtype == at::kBFloat16;
  if (!is_narrow || c10::elementSize(dtype) > given.itemsize()) return given.to(dtype);
  const double largest = dtype == at::kFloat8_e4m3fn ? 448 : 240;
  const Tensor values =
      is_fp8 ? given.to(at::kFloat).clamp(-largest, largest) : given.to(at::kFloat);
  if (is_stochastic) {
    const Tensor noise = at::randint(int64_t{1} << 32, values.sizes(), at::kLong);
    float* value = values.mutable_data_ptr<float>();
    for (const int64_t bits : numbers(noise, "noise")) {
      *value = rounded_at_random(dtype, *value, bits);
      ++value;
    }
  }
  return values.to(dtype);
}

// The tables behind a cache, and its lines.
class CachedTables {
 public:
  CachedTables(const Tensor& weights, const Tensor& sums, const Tensor& feature_of,
               const Tensor& starts, Ints widths, const Tensor& state, const Tensor& lines,
               bool is_stochastic)
      : weights_(weights),
        feature_of_(feature_of),
        state_(state),
        lines_(lines),
        firsts_(integers(sums, "cache_hash_size_cumsum")),
        starts_(integers(starts, "weights_offsets")),
        widths_(std::move(widths)),
        is_stochastic_(is_stochastic) {
    require_dims(weights, "weights", 1);
    require_dims(lines, "lxu_cache_weights", 2);
    require(firsts_.size() == widths_.size() + 1 && starts_.size() == widths_.size(),
            "cache_hash_size_cumsum and weights_offsets have ", firsts_.size(), " and ",
            starts_.size(), " entries, but there are ", widths_.size(), " features");
    require(lines.size(0) == state.numel(), "lxu_cache_weights has ", lines.size(0), " rows, not ",
            state.numel());
  }

  // Loads absent rows: by LRU at time `now`, or else by LFU.
  void fill(const Tensor& id_tensor, int64_t placeholder, const Tensor& ranks, OptionalInt now,
            const Tensor& stats = {}, const OptionalTensor& locks = {}) const {
    Ints ids = integers(id_tensor, "linear_cache_indices"), real = ids;
    std::erase_if(real, [&](int64_t id) { return id < 0 || id == placeholder; });
    spans_of(real);  // checks them, before anything changes
    const int64_t time = now.value_or(0);
    const Values found =
        call("_cache_admit", {tensor_of(ids), placeholder, state_, ranks, !now, time, time, locks});
    const Ints misses = integers(found[1].toTensor(), "misses");
    Ints admitted, taken, displaced;
    for (size_t i = 0; i < misses.size(); i += 3) {
      if (misses[i + 1] < 0) continue;
      admitted.push_back(misses[i]);
      taken.push_back(misses[i + 1]);
      displaced.push_back(misses[i + 2]);
    }
    // Rows of bytes are never trained, so never written back.
    if (weights_.scalar_type() != at::kByte) move(displaced, taken, true);
    move(admitted, taken, false);
    if (locks) add_to_locks(*locks, found[0].toTensor(), 1);
    if (!stats.defined()) return;
    const int64_t requested = ids.size(), missed = misses.size() / 3;
    std::ranges::sort(ids);
    const int64_t distinct = std::unique(ids.begin(), ids.end()) - ids.begin();
    const Ints counts = {1, requested, distinct, missed, missed - std::ssize(taken)};
    stats.narrow(0, 0, 5).add_(tensor_of(counts, stats.scalar_type()));
  }

  // Copies rows between the tables and `lines`. Negative ids are skipped.
  void move(const Ints& all_ids, const Ints& all_lines, bool writes_back) const {
    Ints ids, places;
    for (size_t i = 0; i < all_ids.size(); ++i) {
      if (all_ids[i] < 0) continue;
      ids.push_back(all_ids[i]);
      places.push_back(all_lines[i] * lines_.size(1));
    }
    const auto [starts, sizes] = spans_of(ids);
    const Tensor &target = writes_back ? weights_ : lines_,
                 &source = writes_back ? lines_ : weights_;
    const Ints &to = writes_back ? starts : places, &from = writes_back ? places : starts;
    constexpr size_t kRowsAtOnce = 1 << 16;
    for (size_t first = 0; first < ids.size(); first += kRowsAtOnce) {
      Ints gathered, scattered;
      int64_t packed = 0;
      for (size_t i = first; i < std::min(ids.size(), first + kRowsAtOnce); packed += sizes[i++]) {
        gathered.insert(gathered.end(), {packed, from[i], sizes[i]});
        scattered.insert(scattered.end(), {to[i], packed, sizes[i]});
      }
      Tensor rows = source.new_empty({packed});
      call("_cache_copy", {rows, source, tensor_of(gathered).view({-1, 3})});
      if (target.dtype() != rows.dtype())
        rows = converted(rows, target.scalar_type(), is_stochastic_);
      call("_cache_copy", {target, rows, tensor_of(scattered).view({-1, 3})});
    }
  }

 private:
  // Each row's first element in the weights, and its length.
  std::pair<Ints, Ints> spans_of(const Ints& ids) const {
    const Tensor checked = tensor_of(ids);
    indices_of(checked, "the cached ids", feature_of_.numel());
    const Ints features = indices_of(feature_of_.take(checked), "their features", widths_.size());
    Ints starts, sizes;
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto within = [i](int64_t value, const char* name, int64_t low, int64_t limit) {
        require(low <= value && value < limit, name, "[", i, "] is ", value, ", outside [", low,
                ", ", limit, ")");
        return value;
      };
      const int64_t f = features[i], size = weights_.numel();
      const int64_t start = within(starts_[f], "the offsets of their tables", 0, size + 1);
      const int64_t width = within(widths_[f], "the lengths of their rows", 1, lines_.size(1) + 1);
      const int64_t row = uint64_t(ids[i]) - uint64_t(firsts_[f]);
      starts.push_back(start + within(row, "their rows", 0, (size - start) / width) * width);
      sizes.push_back(width);
    }
    return {starts, sizes};
  }

  Tensor weights_, feature_of_, state_, lines_;
  Ints firsts_, starts_, widths_;
  bool is_stochastic_;
};

CachedTables float_tables(const Values& a, bool is_stochastic) {
  const Tensor &weights = a[0].toTensor(), &starts = a[4].toTensor(), &lines = a[8].toTensor();
  require(weights.is_floating_point() && lines.is_floating_point(),
          "weights and lxu_cache_weights must be floats, not ", text_of(weights.scalar_type()),
          " and ", text_of(lines.scalar_type()));
  return {weights,
          a[1].toTensor(),
          a[3].toTensor(),
          starts,
          dims_of(a[5].toTensor(), starts.numel()),
          a[7].toTensor(),
          lines,
          is_stochastic};
}

CachedTables byte_tables(const Values& a, int64_t alignment) {
  require_dtype(a[0].toTensor(), "weights", {at::kByte});
  require_dtype(a[9].toTensor(), "lxu_cache_weights", {at::kByte});
  const Ints formats = numbers(a[5].toTensor(), "weights_tys");
  Ints widths = dims_of(a[6].toTensor(), formats.size());
  for (size_t i = 0; i < widths.size(); ++i) {
    widths[i] = padded_row_bytes(formats[i], widths[i], alignment);
  }
  return {a[0].toTensor(), a[1].toTensor(), a[3].toTensor(), a[4].toTensor(),
          widths,          a[8].toTensor(), a[9].toTensor(), false};
}

Values lru_populate(const Values& a) {
  const bool takes_locks = a[14].toBool();
  require(!takes_locks || a[15].isTensor(), "lock_cache_line needs lxu_cache_locking_counter");
  const Tensor stats = wanted_stats(a[12], a[13]);
  float_tables(a, a[11].toBool())
      .fill(a[6].toTensor(), a[2].toInt(), a[10].toTensor(), a[9].toInt(), stats,
            takes_locks ? a[15].to<OptionalTensor>() : std::nullopt);
  return {};
}

Values lfu_populate(const Values& a) {
  float_tables(a, a[10].toBool()).fill(a[6].toTensor(), a[2].toInt(), a[9].toTensor(), {});
  return {};
}

Values lru_populate_bytes(const Values& a) {
  byte_tables(a, a[12].toInt())
      .fill(a[7].toTensor(), a[2].toInt(), a[11].toTensor(), a[10].toInt(),
            wanted_stats(a[13], a[14]));
  return {};
}

Values direct_mapped_populate_bytes(const Values& a) {
  const Tensor &state = a[8].toTensor(), &missed = a[12].toTensor();
  require(state.dim() == 2 && state.size(1) == 1 && missed.sizes() == state.sizes(),
          "lxu_cache_state and lxu_cache_miss_timestamp must both be [C, 1], not ",
          text_of(state.sizes()), " and ", text_of(missed.sizes()));
  const Tensor before = state.clone();
  Values others = a;
  others.erase(others.begin() + 12);
  lru_populate_bytes(others);
  missed.masked_fill_(state.ne(before), a[10].toInt());
  return {};
}

Values lfu_populate_bytes(const Values& a) {
  byte_tables(a, a[11].toInt()).fill(a[7].toTensor(), a[2].toInt(), a[10].toTensor(), {});
  return {};
}

Values flush(const Tensor& weights, const Tensor& sums, const Tensor& feature_of,
             const Tensor& starts, const Tensor& columns, int64_t, const Tensor& state,
             const Tensor& lines, bool is_stochastic) {
  const CachedTables cached(weights, sums, feature_of, starts, dims_of(columns, starts.numel()),
                            state, lines, is_stochastic);
  Ints all(state.numel());
  std::iota(all.begin(), all.end(), 0);
  cached.move(integers(state, "lxu_cache_state"), all, true);
  return {};
}

const Kernels cache(Scope::everywhere,
                    {{"lxu_cache_lookup", cache_lookup},
                     {"direct_mapped_lxu_cache_lookup", cache_lookup},
                     {"lxu_cache_locking_counter_decrement", unlock},
                     {"lxu_cache_locations_update", update_locations},
                     {"linearize_cache_indices", linearize},
                     {"linearize_cache_indices_from_row_idx", linearize_rows},
                     {"_masked_index_copy", masked_copy},
                     {"lru_cache_populate", lru_populate},
                     {"lfu_cache_populate", lfu_populate},
                     {"lru_cache_populate_byte", lru_populate_bytes},
                     {"direct_mapped_lru_cache_populate_byte", direct_mapped_populate_bytes},
                     {"lfu_cache_populate_byte", lfu_populate_bytes},
                     {"lxu_cache_flush", flush}});

}  // namespace
}  // namespace fbgemm_gpu::aten
