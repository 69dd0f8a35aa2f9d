#include <torch/csrc/stable/ops.h>

#include <cstring>
#include <numeric>

#include "fbgemm_cpu/columns.h"
#include "jagged.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::ColumnElement;
using fbgemm_cpu::ColumnMove;
using fbgemm_cpu::ColumnSource;
using fbgemm_cpu::ColumnTarget;
using Moves = std::vector<ColumnMove>;
using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

// The columns that `tensor` has when its dimensions from `first` on count as a row.
int64_t columns_from(const Tensor& tensor, int64_t first) {
  const auto sizes = tensor.sizes();
  return std::accumulate(sizes.begin() + first, sizes.end(), int64_t{1}, std::multiplies());
}

// Tensors to read, each as a matrix whose rows start at one of its dimensions.
struct Sources : std::vector<ColumnSource> {
  Sources() = default;
  explicit Sources(const Tensor& tensor) { add(tensor); }

  void add(const Tensor& tensor, int64_t first = 1) {
    const int64_t columns = columns_from(tensor, first);
    const Rows& rows = kept_.emplace_back(tensor, columns, 0);
    push_back({raw_data(tensor), columns, rows.stride, rows.strided.get()});
  }

 private:
  std::vector<Rows> kept_;
};

void move_columns(const Sources& sources, std::span<const ColumnTarget> targets, const Moves& moves,
                  const char* name, int64_t rows, const Tensor& like) {
  const ScalarType dtype = like.scalar_type();
  const ColumnElement element = dtype == ScalarType::Float      ? ColumnElement::fp32
                                : dtype == ScalarType::Half     ? ColumnElement::fp16
                                : dtype == ScalarType::BFloat16 ? ColumnElement::bf16
                                : dtype == ScalarType::Double   ? ColumnElement::fp64
                                                                : ColumnElement::opaque;
  fbgemm_cpu::move_columns(sources, targets, moves, name, rows, like.element_size(), element);
}

Moves reversed(Moves moves) {
  for (ColumnMove& move : moves) {
    move = {move.target, move.source, move.target_column, move.source_column, move.width};
  }
  return moves;
}

// The moves that put the features in the order of `permute_list`, side by side.
Moves feature_moves(const Tensor& offset_dim_list, const Tensor& permute_list, int64_t columns,
                    bool each_once) {
  const Tensor offsets_tensor = fbgemm_gpu::contiguous(offset_dim_list),
               permute_tensor = fbgemm_gpu::contiguous(permute_list);
  const Integers offsets = integers(offsets_tensor, "offset_dim_list"),
                 permute = integers(permute_tensor, "permute_list");
  require(offsets.size > 0, "offset_dim_list must start at 0, but is empty");
  require(offsets[0] == 0, "offset_dim_list must start at 0, not ", offsets[0]);
  const int64_t features = offsets.size - 1;
  for (int64_t i = 1; i <= features; ++i) {
    require(offsets[i] >= offsets[i - 1], "offset_dim_list must not decrease, but offset_dim_list[",
            i, "] is ", offsets[i], " after ", offsets[i - 1]);
  }
  require(offsets[features] == columns, "offset_dim_list ends at ", offsets[features],
          ", but pooled_embs has ", columns, " columns");
  constexpr auto kHint = "; permute_duplicate_pooled_embs may repeat and skip features";
  require(!each_once || permute.size == features, "permute_list has ", permute.size,
          " entries for ", features, " features", kHint);

  std::vector<char> seen(features);
  Moves moves(permute.size);
  for (int64_t i = 0, column = 0; i < permute.size; ++i) {
    const int64_t feature = permute[i];
    require(feature >= 0 && feature < features, "permute_list[", i, "] is ", feature,
            ", outside [0, ", features, ")");
    require(!each_once || !seen[feature], "permute_list holds ", feature, " twice", kHint);
    seen[feature] = true;
    moves[i] = {0, 0, offsets[feature], column, offsets[feature + 1] - offsets[feature]};
    require(!__builtin_add_overflow(column, moves[i].width, &column),
            "the output would exceed 2^63 columns");
  }
  return moves;
}

int64_t width_of(const Moves& moves) {
  return moves.empty() ? 0 : moves.back().target_column + moves.back().width;
}

// Moves along dimension 1 of `input`, which becomes `width` long.
Tensor move_features(const Tensor& input, Moves moves, int64_t width) {
  Sizes sizes = sizes_of(input);
  sizes[1] = width;
  const Tensor output = empty(sizes, input.scalar_type());
  if (output.numel() == 0) return output;
  const int64_t inner = columns_from(input, 2);
  for (ColumnMove& move : moves) {
    move = {0, 0, move.source_column * inner, move.target_column * inner, move.width * inner};
  }
  const ColumnTarget target{raw_data(output), width * inner};
  move_columns(Sources(input), {&target, 1}, moves, "permute_list", sizes[0], output);
  return output;
}

template <bool EachOnce>
Tensor permute_pooled(const Tensor& pooled, const Tensor& offsets, const Tensor& permute,
                      const Tensor&, const Tensor&) {
  if (pooled.numel() == 0 && (pooled.dim() < 2 || pooled.size(1) == 0)) {
    return empty(sizes_of(pooled), pooled.scalar_type());
  }
  if (pooled.dim() < 2)
    fail("pooled_embs must be at least 2-D, but has shape ", shape_text(pooled));
  const Moves moves = feature_moves(offsets, permute, pooled.size(1), EachOnce);
  return move_features(pooled, moves, width_of(moves));
}

Tensor permute_pooled_backward(const Tensor& grad, const Tensor& offsets, const Tensor& permute,
                               int64_t columns) {
  if (grad.dim() < 2) fail("grad must be at least 2-D, but has shape ", shape_text(grad));
  const Moves moves = feature_moves(offsets, permute, columns, false);
  require(grad.size(1) == width_of(moves), "grad has ", grad.size(1),
          " columns, but the permuted features have ", width_of(moves));
  return move_features(grad, reversed(moves), columns);
}

void check_widths(const Tensor& strided, const char* name, const Sizes& widths) {
  const Tensor tensor = fbgemm_gpu::contiguous(strided);
  const Integers given = integers(tensor, name);
  require(given.size == std::ssize(widths), name, " has ", given.size, " entries for ",
          widths.size(), " tensors");
  for (int64_t i = 0; i < given.size; ++i) {
    require(given[i] == widths[i], name, "[", i, "] is ", given[i], ", but that tensor has ",
            widths[i], " columns");
  }
}

Moves regroup_moves(const Tensor& strided) {
  if (strided.dim() != 2 || strided.size(1) != 6) {
    fail("permutes must have shape [P, 6], not ", shape_text(strided));
  }
  const Tensor tensor = fbgemm_gpu::contiguous(strided);
  const Integers table = integers(tensor, "permutes");
  Moves moves(table.size / 6);
  for (int64_t i = 0; ColumnMove& move : moves) {
    move = {table[i], table[i + 1], table[i + 2], table[i + 3], table[i + 4]};
    i += 6;
  }
  return moves;
}

Tensors regroup(Tensors pooled, const Tensor& permutes, const Tensor& in_shapes,
                const Tensor& out_shapes, const Sizes& out_lengths, bool reverse) {
  require(!pooled.empty(), "pooled_embs must hold at least one tensor");
  Sources sources;
  Sizes in_lengths;
  for (Tensor& tensor : pooled) {
    if (tensor.dim() != 2 || tensor.size(0) != pooled[0].size(0) ||
        tensor.scalar_type() != pooled[0].scalar_type()) {
      fail("pooled_embs must be 2-D and agree in rows and dtype, but pooled_embs[", sources.size(),
           "] is ", dtype_text(tensor.scalar_type()), " ", shape_text(tensor),
           " and pooled_embs[0] is ", dtype_text(pooled[0].scalar_type()), " ",
           shape_text(pooled[0]));
    }
    sources.add(tensor);
    in_lengths.push_back(tensor.size(1));
  }
  if (!reverse) {
    check_widths(in_shapes, "in_shapes", in_lengths);
    check_widths(out_shapes, "out_shapes", out_lengths);
  }
  const Moves moves = regroup_moves(permutes);
  const int64_t rows = pooled[0].size(0);
  Tensors outputs;
  std::vector<ColumnTarget> targets;
  for (const int64_t length : out_lengths) {
    require(length >= 0, "out_lengths[", outputs.size(), "] is ", length,
            ", but must not be negative");
    outputs.push_back(empty({rows, length}, pooled[0].scalar_type()));
    targets.push_back({raw_data(outputs.back()), length});
  }
  move_columns(sources, targets, reverse ? reversed(moves) : moves, "permutes", rows, pooled[0]);
  return outputs;
}

Tensors regroup_forward(Tensors pooled, const Tensor& permutes, const Tensor& in_shapes,
                        const Tensor& out_shapes, const Sizes& out_lengths) {
  return regroup(std::move(pooled), permutes, in_shapes, out_shapes, out_lengths, false);
}

Tensor recat(const Tensor& grad, const Sizes& dim_sum_per_rank) {
  require_dims(grad, "grad_output", 2);
  const int64_t columns = grad.size(1);
  const Tensor output = empty({grad.numel()}, grad.scalar_type());
  const int64_t rows = grad.size(0), column_bytes = rows * output.element_size();
  std::vector<ColumnTarget> targets;
  Moves moves;
  int64_t column = 0;
  for (const int64_t width : dim_sum_per_rank) {
    require(width >= 0 && width <= columns - column, "dim_sum_per_rank[", moves.size(), "] is ",
            width, ", but ", columns - column, " columns of grad_output are left");
    moves.push_back({0, std::ssize(moves), column, 0, width});
    targets.push_back({data<char>(output) + column * column_bytes, width});
    column += width;
  }
  require(column == columns, "dim_sum_per_rank sums to ", column, ", but grad_output has ", columns,
          " columns");
  move_columns(Sources(grad), targets, moves, "dim_sum_per_rank", rows, output);
  return output;
}

Tensor merge(Tensors pooled, int64_t uncat_dim_size, torch::stable::Device device, int64_t dim) {
  require(!pooled.empty(), "pooled_embeddings must hold at least one tensor");
  const ScalarType dtype = pooled[0].scalar_type();
  // As in torch.cat, a tensor of shape [0] stands for nothing, whatever the others' shapes.
  const auto is_nothing = [](const Tensor& t) { return t.dim() == 1 && t.size(0) == 0; };
  const auto found = std::find_if_not(pooled.begin(), pooled.end(), is_nothing);
  const Tensor first = found == pooled.end() ? pooled[0] : *found;
  Sizes sizes = sizes_of(first);
  if (found != pooled.end()) {
    const int64_t dims = first.dim();
    require(dim >= -dims && dim < dims, "cat_dim is ", dim, ", outside [", -dims, ", ", dims, ")");
    dim += dim < 0 ? dims : 0;
    if (dims == 2 && sizes[1 - dim] != uncat_dim_size) {
      fail("uncat_dim_size is ", uncat_dim_size, ", but the true size is ", sizes[1 - dim]);
    }
    sizes[dim] = 0;
  }

  Sources sources;
  Moves moves;
  for (Tensor& tensor : pooled) {
    if (is_nothing(tensor)) continue;
    Sizes own = sizes_of(tensor);
    if (own.size() == sizes.size()) own[dim] = sizes[dim];
    if (own != sizes) {
      fail("pooled_embeddings may differ only in dimension ", dim, ", but have shapes ",
           shape_text(first), " and ", shape_text(tensor));
    }
    require(!__builtin_add_overflow(sizes[dim], tensor.size(dim), &sizes[dim]),
            "the output would exceed 2^63 columns");
    if (tensor.numel() == 0) continue;
    sources.add(as_dtype(tensor, dtype), dim);
    moves.push_back({std::ssize(moves), 0, 0, width_of(moves), sources.back().columns});
  }
  const Tensor output = empty(sizes, dtype);
  if (const int64_t count = output.numel(); count > 0) {
    const ColumnTarget target{raw_data(output), width_of(moves)};
    const int64_t rows = count / target.columns;
    // A single row is no block that fits the cache, so it is gathered straight into its place.
    if (rows == 1 && std::ranges::any_of(sources, &ColumnSource::strided)) {
      for (const ColumnMove& move : moves) {
        const ColumnSource& source = sources[move.source];
        char* to = data<char>(output) + move.target_column * output.element_size();
        source.strided ? source.strided->pack(to)
                       : void(std::memcpy(to, source.data, move.width * output.element_size()));
      }
    } else {
      move_columns(sources, {&target, 1}, moves, "pooled_embeddings", rows, output);
    }
  }
  return device.is_cpu() ? output : torch::stable::to(output, device);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"permute_pooled_embs", permute_pooled<true>>(m);
  bind<"permute_pooled_embs_split", permute_pooled<true>>(m);
  bind<"permute_pooled_embs_auto_grad", permute_pooled<true>>(m);
  bind<"permute_pooled_embs_auto_grad_split", permute_pooled<true>>(m);
  bind<"permute_duplicate_pooled_embs", permute_pooled<false>>(m);
  bind<"permute_duplicate_pooled_embs_split", permute_pooled<false>>(m);
  bind<"permute_duplicate_pooled_embs_auto_grad", permute_pooled<false>>(m);
  bind<"permute_duplicate_pooled_embs_auto_grad_split", permute_pooled<false>>(m);
  bind<"_permute_pooled_embs_backward", permute_pooled_backward>(m);
  bind<"permute_multi_embedding", regroup_forward>(m);
  bind<"permute_multi_embedding_function", regroup>(m);
  bind<"recat_embedding_grad_output_mixed_D", recat>(m);
  bind<"merge_pooled_embeddings", merge>(m);
}

}  // namespace fbgemm_gpu
