// Operators on ids, pooled embeddings and metrics.
#include <map>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

Values batch_auc(int64_t tasks, const Tensor& indices, const Tensor& labels,
                 const Tensor& weights) {
  require(indices.dim() == 2 && indices.size(0) == tasks && indices.sizes() == labels.sizes() &&
              indices.sizes() == weights.sizes(),
          "indices, labels and weights must share a shape [", tasks, ", N], but have [",
          text_of(indices.sizes()), ", ", text_of(labels.sizes()), ", ", text_of(weights.sizes()),
          "]");
  const Tensor order =
      tensor_of(indices_of(indices, "indices", indices.size(1))).view(indices.sizes());
  // FP32 sums would stop counting at 2^24 samples.
  const Tensor weight = weights.gather(1, order).to(at::kDouble);
  const Tensor label = labels.gather(1, order).to(at::kDouble);
  const Tensor positives = weight.mul(label), negatives = weight.mul(label.neg().add(1));
  const Tensor heights = positives.cumsum(1).sub(positives.div(2));
  const Tensor area = negatives.mul(heights).slice(1, 1).sum(1);
  const Tensor whole = positives.sum(1).mul(negatives.sum(1));
  const ScalarType dtype = c10::promoteTypes(weights.scalar_type(), at::kFloat);
  return {area.div(whole).masked_fill(whole.eq(0), 0.5).to(dtype)};
}

Values bottom_k_per_row(const Tensor& input, const Tensor& k_offsets, bool is_unique) {
  const Ints values = integers(input, "input");
  require(input.dim() >= 2, "input must be at least 2-D, but has shape ", text_of(input.sizes()));
  const int64_t rows = input.flatten(0, -2).size(0), columns = input.size(-1);
  const Ints counts = lengths_of(offsets_in(k_offsets, "k_offsets"));
  require(k_offsets.numel() == 2 || k_offsets.numel() == rows + 1, "k_offsets has ",
          k_offsets.numel(), " entries, but ", rows, " rows need 2 or ", rows + 1);
  Ints chosen;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t k = counts[counts.size() == 1 ? 0 : row];
    const int64_t* first = values.data() + row * columns;
    const size_t start = chosen.size();
    const auto count = [&] { return int64_t(chosen.size() - start); };
    if (!is_unique) chosen.insert(chosen.end(), first, first + std::min(k, columns));
    // Each round takes as many new values as are missing, of which some may be equal.
    for (int64_t i = 0; is_unique && i < columns && count() < k;) {
      const size_t sorted = chosen.size();
      for (; i < columns && count() < k; ++i) {
        if (std::binary_search(chosen.begin() + start, chosen.begin() + sorted, first[i])) continue;
        chosen.push_back(first[i]);
      }
      std::sort(chosen.begin() + sorted, chosen.end());
      chosen.erase(std::unique(chosen.begin() + sorted, chosen.end()), chosen.end());
      std::inplace_merge(chosen.begin() + start, chosen.begin() + sorted, chosen.end());
    }
    require(count() == k, "row ", row, " has ", count(), is_unique ? " distinct" : "",
            " values, but k is ", k);
  }
  const Tensor flat = tensor_of(chosen, input.scalar_type());
  if (counts.size() != 1) return {flat};
  const int64_t middle = c10::multiply_integers(input.sizes().slice(1, input.dim() - 2));
  return {flat.view({input.size(0), middle, counts[0]})};
}

Ints spanning_offsets(const Tensor& tensor, const char* name, int64_t size) {
  const Ints offsets = offsets_in(tensor, name, size, "indices");
  require(!offsets.empty(), name, " must have at least 1 element");
  require(offsets[0] == 0 && offsets.back() == size, name, " must go from 0 to ", size,
          ", not from ", offsets[0], " to ", offsets.back());
  return offsets;
}

// The feature and the tag of each index, from the arguments of `transpose_embedding_input`.
std::pair<Ints, Ints> tags_of(const Values& a, int64_t count, int64_t size) {
  Ints features, tags;
  if (a[9].toBool()) {
    require(a[10].isTensor() && a[10].toTensor().numel() == count + 1,
            "is_index_select needs total_L_offsets of ", count + 1, " elements");
    const Ints lengths = lengths_of(spanning_offsets(a[10].toTensor(), "total_L_offsets", size));
    for (int64_t f = 0; f < count; ++f) {
      features.insert(features.end(), lengths[f], f);
      for (int64_t i = 0; i < lengths[f]; ++i) tags.push_back(i * count + f);
    }
    return {features, tags};
  }
  const Ints offsets = spanning_offsets(a[3].toTensor(), "offsets", size);
  const int64_t bags = std::ssize(offsets) - 1, bits = a[6].toInt();
  const bool is_unpooled = a[4].toBool(), has_map = a[5].isTensor();
  require((is_unpooled && !has_map) || (0 <= bits && bits <= 32), "info_B_num_bits is ", bits,
          ", outside [0, 33)");
  const Ints map = has_map ? integers(a[5].toTensor(), "vbe_b_t_map") : Ints();
  if (!has_map) feature_bounds(a[3].toTensor(), count, size);
  require(!has_map || std::ssize(map) == bags, "vbe_b_t_map has ", map.size(),
          " elements, but offsets bounds ", bags, " bags");
  for (int64_t bag = 0; bag < bags; ++bag) {
    const int64_t given = has_map ? uint32_t(map[bag]) : 0;
    const int64_t f = has_map ? given >> bits : bag / (bags / count);
    const int64_t sample = has_map ? given - (f << bits) : bag % (bags / count);
    for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
      require(f < count, "vbe_b_t_map names a feature beyond the ", count, " given");
      require(is_unpooled || (sample >> bits == 0 && f >> (32 - bits) == 0), "info_B_num_bits is ",
              bits, ", leaving no room for feature ", f, " and sample ", sample);
      features.push_back(f);
      tags.push_back(is_unpooled ? i * count + f : f << bits | sample);
    }
  }
  return {features, tags};
}

Values transpose_embedding_input(const Values& a) {
  const int64_t bits = a[1].toInt();
  const ScalarType dtype = a[2].toTensor().scalar_type();
  Ints keys = integers(a[2].toTensor(), "indices");
  require(0 <= bits && bits <= 64, "total_hash_size_bits is ", bits, ", outside [0, 65)");
  const Ints firsts = integers(a[0].toTensor(), "hash_size_cumsum");
  require(!firsts.empty(), "hash_size_cumsum must have at least 1 element");
  const auto [features, tags] = tags_of(a, firsts.size() - 1, keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = wrapping_sum(keys[i], firsts[features[i]]);
    require(dtype == at::kLong || keys[i] == int32_t(keys[i]),
            "the keys do not fit the type of the indices, int32");
  }
  const Tensor unsorted = tensor_of(keys, dtype);
  const bool is_masked = bits < 8 * int64_t(unsorted.itemsize());
  const Tensor low =
      is_masked ? unsorted.bitwise_and(int64_t((uint64_t{1} << bits) - 1)) : unsorted;
  const Tensor order = low.argsort(true, 0, false), sorted = unsorted.take(order);
  Ints distinct, counts;
  for (const int64_t key : integers(sorted, "keys")) {
    if (distinct.empty() || distinct.back() != key) distinct.push_back(key), counts.push_back(0);
    ++counts.back();
  }
  const int64_t runs = distinct.size(), room = a[8].toInt() == -1 ? keys.size() : a[8].toInt();
  require(room >= runs, "total_unique_indices is ", room, ", but there are ", runs,
          " distinct keys");
  distinct.resize(room), counts.resize(room);
  const bool has_wide_tags = a[4].toBool() || a[9].toBool();
  return {unsorted,
          sorted,
          tensor_of(tags, has_wide_tags ? at::kLong : at::kInt).take(order),
          tensor_of(distinct, dtype),
          tensor_of(counts, at::kInt),
          tensor_of({runs}, at::kInt),
          tensor_of(offsets_of(counts), at::kInt)};
}

Values jagged_hash_size_cumsum(const Tensor& offsets, const Tensor& indices, int64_t batch) {
  require(batch > 0, "batch_size is ", batch, ", but must be positive");
  const int64_t size = offsets.numel(), features = (size - 1) / batch;
  require(size > 0 && features * batch + 1 == size, "offsets has ", size,
          " elements, but must have a multiple of ", batch, ", plus 1");
  const Ints bounds = feature_bounds(offsets, features, indices.numel());
  const Ints values = integers(indices, "indices");
  const int64_t limit = offsets.scalar_type() == at::kLong ? INT64_MAX : INT32_MAX;
  Ints ends = {0}, order = {0};
  for (int64_t f = 0; f < features; ++f) {
    int64_t largest = -1;
    for (int64_t i = bounds[f]; i < bounds[f + 1]; ++i) largest = std::max(largest, values[i]);
    require(largest < limit - ends.back(), "the sum of the features' sizes exceeds ", limit);
    ends.push_back(ends.back() + largest + 1);
    order.push_back(f + 1);
  }
  return {tensor_of(ends, offsets.scalar_type()), tensor_of(order, offsets.scalar_type())};
}

Values recat_by_tensors(const Tensor& gradient, const Tensor& width_tensor,
                        const Tensor& start_tensor) {
  const Ints widths = integers(width_tensor, "dim_sum_per_rank"), ends = offsets_of(widths);
  const Ints starts = integers(start_tensor, "cumsum_dim_sum_per_rank");
  const Ints expected(ends.begin(), ends.end() - 1);
  require(starts == ends || starts == expected, "cumsum_dim_sum_per_rank is ", text_of(starts),
          ", but the blocks start at ", text_of(expected));
  return call("recat_embedding_grad_output_mixed_D", {gradient, widths});
}

Values regroup_arguments(const Values& a) {
  const auto keys = a[1].toListRef(), lengths = a[2].toListRef(), groups = a[3].toListRef();
  require(keys.size() == lengths.size(), "keys has ", keys.size(), " lists, but lengths ",
          lengths.size());
  struct Place {
    int64_t tensor, column, width, latest_use = -1;
  };
  std::map<std::string_view, Place> places;
  Ints in_lengths, out_lengths, rows;
  const auto widen = [](int64_t& total, int64_t width) {
    require(width <= INT32_MAX - total, "lengths add up to ", uint64_t(total) + width,
            ", above the limit of ", INT32_MAX);
    total += width;
  };
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto names = keys[i].toListRef();
    const Ints widths = lengths[i].toIntVector();
    require(names.size() == widths.size(), "keys[", i, "] has ", names.size(),
            " entries, but lengths[", i, "] has ", widths.size());
    int64_t& column = in_lengths.emplace_back();
    for (size_t k = 0; k < names.size(); ++k) {
      if (widths[k] < 0) fail("lengths[", i, "] ", text_of(widths), " must not be negative");
      places.emplace(names[k].toStringRef(), Place{int64_t(i), column, widths[k]});
      widen(column, widths[k]);
    }
  }
  int64_t count = 0;
  for (const IValue& group : groups) count += group.toListRef().size();
  for (int64_t j = 0; j < std::ssize(groups); ++j) {
    int64_t& column = out_lengths.emplace_back();
    for (const IValue& name : groups[j].toListRef()) {
      const auto found = places.find(name.toStringRef());
      require(found != places.end(), "groups[", j, "] names '", name.toStringRef(),
              "', which is not among the keys");
      Place& place = found->second;
      const int64_t row = rows.size() / 6;
      const bool is_repeated = place.latest_use >= 0;
      if (is_repeated) {
        int64_t& link = rows[6 * place.latest_use + 5];
        link = link ? -row : row;
      }
      place.latest_use = row;
      rows.insert(rows.end(),
                  {place.tensor, j, place.column, column, place.width, is_repeated ? -count : 0});
      widen(column, place.width);
    }
  }
  return {tensor_of(rows, at::kInt).view({count, 6}), tensor_of(in_lengths, at::kInt),
          tensor_of(out_lengths, at::kInt), out_lengths};
}

Values rowwise_prune(const Tensor& weight, const Tensor& indicator, double threshold,
                     ScalarType dtype, bool by_size, int64_t fewest, std::optional<double> ratio) {
  require_dims(weight, "weight", 2);
  const int64_t rows = weight.size(0), columns = weight.size(1);
  require(indicator.numel() == rows, "indicator has ", indicator.numel(),
          " elements, but weight has ", rows, " rows");
  require(dtype == at::kInt || dtype == at::kLong,
          "compressed_indices_dtype must be torch.int32 or torch.int64, not ", text_of(dtype));
  require(threshold >= 0, "threshold is ", threshold, ", but must not be negative");
  if (ratio && !(rows + double(fewest) * columns < *ratio * (rows * columns))) {
    return {weight.clone(), tensor_of({0}, dtype)};
  }
  const Tensor scores = indicator.flatten().to(at::kDouble);
  Ints map = integers((by_size ? scores.abs() : scores).gt(threshold).to(at::kLong), "kept"), kept;
  int64_t count = std::ranges::count(map, 1);
  for (int64_t row = rows; row-- > 0 && count < fewest;) count += !std::exchange(map[row], 1);
  for (int64_t row = 0; row < rows; ++row) {
    if (map[row]) kept.push_back(row);
    map[row] = map[row] ? std::ssize(kept) - 1 : -1;
  }
  return {weight.index_select(0, tensor_of(kept)), tensor_of(map, dtype)};
}

const Kernels sparse(Scope::everywhere,
                     {{"batch_auc", batch_auc},
                      {"bottom_k_per_row", bottom_k_per_row},
                      {"transpose_embedding_input", transpose_embedding_input},
                      {"jagged_hash_size_cumsum", jagged_hash_size_cumsum},
                      {"recat_embedding_grad_output_mixed_D_batch", recat_by_tensors},
                      {"kt_regroup_arguments", regroup_arguments},
                      {"embedding_bag_rowwise_prune", rowwise_prune}});

}  // namespace
}  // namespace fbgemm_gpu::aten
