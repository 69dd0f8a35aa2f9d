// The operators that take FBGEMM's description of tables in two flat buffers.
#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/isin.h>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

constexpr int64_t kManaged = 1, kManagedCaching = 2, kUnpooled = 2, kUnchecked = 3;
constexpr int64_t kInt8 = 2, kInt4 = 3, kInt2 = 4;

// A feature's part of a buffer: from its offset up to the next table there.
struct Part {
  bool is_managed;
  int64_t start, size;
};

std::vector<Part> parts_of(const Tensor& dev, const Tensor& uvm, const Tensor& placement_tensor,
                           const Tensor& offset_tensor, const std::string& name) {
  const Ints placements = numbers(placement_tensor, name + "_placements");
  const Ints offsets = numbers(offset_tensor, name + "_offsets");
  require(placements.size() == offsets.size(), name, "_placements and ", name,
          "_offsets differ in size");
  std::vector<Part> parts;
  Ints starts[2];
  for (size_t i = 0; i < offsets.size(); ++i) {
    const bool is_managed = placements[i] == kManaged || placements[i] == kManagedCaching;
    const Tensor& buffer = is_managed ? uvm : dev;
    if (buffer.dim() != 1 || offsets[i] < 0 || offsets[i] > buffer.numel()) {
      fail(name, "_offsets has ", offsets[i], ", but its buffer has shape ",
           text_of(buffer.sizes()));
    }
    parts.push_back({is_managed, offsets[i], buffer.numel() - offsets[i]});
    starts[is_managed].push_back(offsets[i]);
  }
  for (Ints& own : starts) std::ranges::sort(own);
  for (Part& part : parts) {
    const Ints& own = starts[part.is_managed];
    const auto next = std::ranges::upper_bound(own, part.start);
    if (next != own.end()) part.size = *next - part.start;
  }
  return parts;
}

Tensor quantized_by_feature(const Tensor& pooled, const Ints& dims) {
  require_dims(pooled, "pooled", 2);
  Tensors parts = pooled.split_with_sizes(dims, 1);
  for (Tensor& part : parts) part = call_for_tensor("FloatToFused8BitRowwiseQuantized", {part});
  return at::cat(parts, 1);
}

Tensor as_nibbles(const Tensor& rows) {
  require_dims(rows, "rows", 2);
  require_dtype(rows, "rows", {at::kByte});
  const Tensor nibbles =
      at::_empty_affine_quantized({rows.size(0), 2 * rows.size(1)}, at::kQUInt4x2);
  rows.new_empty({0}).set_(nibbles.storage()).view(rows.sizes()).copy_(rows);
  return nibbles;
}

Values int_nbit_lookup(const Values& a) {
  const Tensor dev = a[0].toTensor(), uvm = a[1].toTensor();
  const Tensor indices = a[12].toTensor(), offsets = a[13].toTensor();
  const int64_t pooling = a[14].toInt(), output = a[16].toInt();
  const auto or_else = [&](int i, int64_t other) { return a[i].isNone() ? other : a[i].toInt(); };
  require_dtype(dev, "dev_weights", {at::kByte});
  if (uvm.numel()) require_dtype(uvm, "uvm_weights", {at::kByte});
  const int64_t alignment = or_else(19, -1) == -1 ? 1 : a[19].toInt();
  const bool is_default = or_else(21, -1) == -1 || a[22].isNone();
  const int64_t bits = is_default ? 4 : a[21].toInt(), bias = is_default ? 7 : a[22].toInt();

  const auto parts = parts_of(dev, uvm, a[2].toTensor(), a[3].toTensor(), "weights");
  const int64_t features = std::ssize(parts);
  const Ints dims = dims_of(a[5].toTensor(), features);
  const Ints formats = numbers(a[4].toTensor(), "weights_tys");
  require(formats.size() == dims.size(), "weights_tys has ", formats.size(), " entries, not ",
          features);

  int64_t width = a[6].toInt();
  if (pooling == kUnpooled) {
    width = or_else(20, 0);
    for (int i = 7; i <= 11; ++i) width = std::max(width, a[i].toInt());
    if (output >= kInt8 && output <= kInt2) {
      width = padded_row_bytes(output, std::max<int64_t>(width, 0), 1);
    }
  }
  const bool is_requantized = pooling != kUnpooled && output == kInt8;

  // Each buffer is read in a call of its own, in which the other's indices count as pruned.
  Tensor result;
  for (const bool is_managed : {false, true}) {
    const int64_t own = std::ranges::count(parts, is_managed, &Part::is_managed);
    if (own == 0) continue;
    const Ints bounds =
        own < features ? feature_bounds(offsets, features, indices.size(0)) : Ints();
    const Tensor kept = own < features ? indices.clone() : indices;
    Ints layout;
    for (int64_t f = 0; f < features; ++f) {
      Part part = parts[f];
      if (part.is_managed != is_managed) {
        part = {};
        kept.slice(0, bounds[f], bounds[f + 1]).fill_(-1);
      }
      const int64_t stride = padded_row_bytes(formats[f], dims[f], alignment);
      layout.insert(layout.end(), {f, part.start, part.size / stride, dims[f], stride, formats[f],
                                   bits, bias, 4, 0});
    }
    const Tensor rows = call_for_tensor(
        "_tbe_lookup",
        {is_managed ? uvm : dev, tensor_of(layout).view({features, -1}), kept, offsets, a[15],
         pooling, kUnchecked, tensor_of({}), true, width, is_requantized ? 0 : output});
    result = result.defined() ? result.add(rows) : rows;
  }
  if (is_requantized) return {quantized_by_feature(result, dims)};
  return {output == kInt4 ? as_nibbles(result) : result};
}

Values reset_weight_momentum(const Values& a) {
  const auto tensor = [&](int i) { return a[i].toTensor(); };
  const auto tables = parts_of(tensor(0), tensor(1), tensor(3), tensor(4), "weights");
  const auto momenta = parts_of(tensor(5), tensor(6), tensor(7), tensor(8), "momentum1");
  const Ints dims = dims_of(tensor(9), std::ssize(tables));
  require(momenta.size() == tables.size(), "momentum1 has ", momenta.size(), " features, not ",
          tables.size());
  const Tensor pruned = tensor(10).flatten();
  const Ints bounds =
      offsets_in(tensor(11), "pruned_indices_offsets", pruned.numel(), "pruned_indices");
  const Ints features = indices_of(tensor(12), "logical_table_ids", std::ssize(tables));
  const Ints segments = indices_of(tensor(13), "buffer_ids", std::ssize(bounds) - 1);
  require(features.size() == segments.size(), "logical_table_ids has ", features.size(),
          " elements, but buffer_ids has ", segments.size());
  const auto height = [&](int64_t f) {
    return std::min(tables[f].size / dims[f], momenta[f].size);
  };

  Tensors all_rows;
  for (size_t j = 0; j < features.size(); ++j) {
    const Tensor rows = pruned.slice(0, bounds[segments[j]], bounds[segments[j] + 1]);
    const std::string name = "the pruned rows of feature " + std::to_string(features[j]);
    all_rows.push_back(tensor_of(indices_of(rows, name, height(features[j]))));
  }
  const Ints placements = numbers(tensor(3), "weights_placements");
  for (size_t j = 0; j < features.size(); ++j) {
    const int64_t f = features[j];
    Tensor rows = all_rows[j];
    const Tensor momentum = tensor(5 + momenta[f].is_managed).detach();
    momentum.narrow(0, momenta[f].start, height(f)).index_fill_(0, rows, 0);
    if (a[16].toInt() > 0 && placements[f] == kManagedCaching) {
      const Tensor ids = rows.add(tensor(14).select(0, f)), resident = tensor(15).flatten();
      const Tensor lines = tensor(2).detach().slice(1, 0, dims[f]);
      require_size(lines.size(0), "lxu_cache_weights.size(0)", resident.numel(), "the lines");
      lines.index_fill_(0, at::isin(resident, ids).nonzero().flatten(), 0);
      rows = rows.masked_select(at::isin(ids, resident).logical_not());
    }
    const Tensor weights = tensor(tables[f].is_managed).detach();
    weights.narrow(0, tables[f].start, height(f) * dims[f])
        .view({-1, dims[f]})
        .index_fill_(0, rows, 0);
  }
  return {};
}

// A trainable module's forward pass, for serving it. The arguments are those of
// `_tbe_fused_lookup`.
Values lookup_of_trainable(const Values& a) {
  require(a[11].isNone(), "variable batch sizes need Python");
  const Ints dims = a[2].toIntVector();
  require(!dims.empty(), "dims must not be empty");
  const int64_t width = a[3].toInt() == kUnpooled ? dims[0] : offsets_of(dims).back();
  const auto widened = [&](int i) {
    const Tensor& given = a[i].toTensor();
    return given.scalar_type() == at::kInt ? given : given.to(at::kLong);
  };
  return call("_tbe_lookup",
              {a[0], a[1], widened(7), widened(8), a[9], a[3], a[4], a[5], false, width, a[6]});
}

Values lookup_of_fused(const Values& a) {
  require(!a[26].toBool(), "global weight decay needs Python");
  return lookup_of_trainable(a);
}

Values quantize_pooled(const Tensor& pooled, const Ints& dims) {
  return {quantized_by_feature(pooled, dims)};
}

Values nibbles_of(const Tensor& rows) { return {as_nibbles(rows)}; }

Values floats_of(const Tensor& bytes, int64_t size) {
  return {bytes.view(size == 2 ? at::kHalf : at::kFloat)};
}

const Kernels tables(Scope::everywhere,
                     {{"int_nbit_split_embedding_codegen_lookup_function", int_nbit_lookup},
                      {"int_nbit_split_embedding_uvm_caching_codegen_lookup_function",
                       int_nbit_lookup},
                      {"reset_weight_momentum", reset_weight_momentum}});

const Kernels table_helpers(Scope::without_python,
                            {{"_tbe_differentiable_lookup", lookup_of_trainable},
                             {"_tbe_fused_lookup", lookup_of_fused},
                             {"_tbe_quantize_pooled", quantize_pooled},
                             {"_as_nibbles", nibbles_of},
                             {"_as_floats", floats_of}});

}  // namespace
}  // namespace fbgemm_gpu::aten
