#include "fbgemm_cpu/index_select.h"

#include "integer_array.h"
#include "jagged.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::RowSelection;
using fbgemm_cpu::SumType;
using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

SumType sum_type(const Tensor& grad) {
  if (grad.scalar_type() == ScalarType::Double) return SumType::fp64;
  const FloatType type = float_type(grad, "grad");
  return type == FloatType::fp32   ? SumType::fp32
         : type == FloatType::fp16 ? SumType::fp16
                                   : SumType::bf16;
}

// Collects selections, and keeps alive the tensors that they read.
class Selections {
 public:
  // Returns the output: `input`, with `rows` rows. In the backward, `input` is the selection.
  Tensor add(const Tensor& input, const Tensor& indices, const char* name, int64_t number,
             std::optional<int64_t> backward_rows = {}) {
    require(input.dim() > 0, "an input must be at least 1-D, but has shape []");
    require_dims(indices, name, 1);
    Sizes sizes = sizes_of(input);
    const int64_t given = sizes[0], count = indices.numel();
    require(!backward_rows || given == count, "grad has ", given, " rows, but there are ", count,
            " indices");
    sizes[0] = backward_rows.value_or(count);
    const Tensor output = empty(sizes, input.scalar_type());
    const int64_t width =
        given > 0 ? input.numel() / given : output.numel() / std::max<int64_t>(sizes[0], 1);
    // A row of a transpose takes a line of the cache for each element, so many are worth packing.
    const bool packs = !backward_rows && input.stride(0) == 1 && width > 1 && count > given / 4;
    const Rows& rows = rows_.emplace_back(packs ? contiguous(input) : input, width, 0);
    const int64_t bytes = width * input.element_size(), stride = rows.stride * input.element_size();
    void* source = raw_data(rows.tensor);
    const Integers list = integers(kept_.emplace_back(contiguous(indices)), name);
    if (backward_rows) {
      all.push_back({list, raw_data(output), sizes[0], bytes, bytes, source, stride, name, number});
    } else {
      all.push_back({list, source, given, bytes, stride, raw_data(output), bytes, name, number});
    }
    all.back().strided = rows.strided.get();
    return output;
  }

  std::vector<RowSelection> all;

 private:
  Tensors kept_;
  std::vector<Rows> rows_;
};

Tensor select(const Tensor& input, const Tensor& indices, std::optional<int64_t>,
              std::optional<int64_t>, std::optional<bool>) {
  Selections selections;
  const Tensor output = selections.add(input, indices, "indices", -1);
  fbgemm_cpu::select_rows(selections.all);
  return output;
}

void require_pairs(const Tensors& inputs, size_t count, const char* name) {
  require(inputs.size() == count, "input_group has ", inputs.size(), " elements, but ", name,
          " has ", count);
}

Tensors group_select(Tensors inputs, Tensors indices) {
  require_pairs(inputs, indices.size(), "indices_group");
  Selections selections;
  Tensors outputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    outputs.push_back(selections.add(inputs[i], indices[i], "indices_group", i));
  }
  fbgemm_cpu::select_rows(selections.all);
  return outputs;
}

Tensors group_add(Tensors grads, Tensors indices, Sizes rows) {
  require_pairs(grads, indices.size(), "indices_group");
  require_pairs(grads, rows.size(), "rows");
  Selections selections;
  Tensors outputs;
  std::vector<SumType> types;
  for (size_t i = 0; i < grads.size(); ++i) {
    types.push_back(sum_type(grads[i]));
    outputs.push_back(selections.add(grads[i], indices[i], "indices_group", i, rows[i]));
  }
  fbgemm_cpu::add_rows(selections.all, types);
  return outputs;
}

// Matrices that lie one after another in a flat tensor, as do their selections.
struct Batch {
  Batch(const Tensor& all_indices, Sizes all_counts, Sizes all_rows, Sizes all_columns,
        bool permute)
      : indices(all_indices, "indices"),
        counts(std::move(all_counts)),
        rows(std::move(all_rows)),
        columns(std::move(all_columns)),
        side_by_side(permute) {
    require(rows.size() == counts.size() && columns.size() == counts.size(),
            "input_num_indices has ", counts.size(), " elements, but input_rows has ", rows.size(),
            " and input_columns ", columns.size());
    int64_t used = 0;
    const auto add = [](int64_t& sum, int64_t a, int64_t b) {
      require(!__builtin_mul_overflow(a, b, &a) && !__builtin_add_overflow(sum, a, &sum),
              "the sizes add up to more than 2^63");
    };
    for (size_t t = 0; t < counts.size(); ++t) {
      require((counts[t] | rows[t] | columns[t]) >= 0, "input ", t, " has ", counts[t],
              " indices, ", rows[t], " rows and ", columns[t],
              " columns, but none may be negative");
      require(!permute || counts[t] == counts[0], "permute_output_dim_0_1 needs equal ",
              "input_num_indices, not ", counts[0], " and ", counts[t]);
      add(used, counts[t], 1);
      add(matrix_size, rows[t], columns[t]);
      add(selected_size, counts[t], columns[t]);
    }
    require(used == indices.size, "indices has ", indices.size, " elements, but the sizes give ",
            used);
  }

  std::vector<RowSelection> selections(const Tensor& matrices, const Tensor& selected,
                                       const Rows& read) const {
    const int64_t item = matrices.element_size();
    char *matrix = data<char>(matrices), *output = data<char>(selected);
    const char* list = static_cast<const char*>(indices.data);
    std::vector<RowSelection> all;
    for (size_t t = 0; t < counts.size(); ++t) {
      const int64_t bytes = rows[t] > 0 || counts[t] > 0 ? columns[t] * item : 0;
      const int64_t step = side_by_side && counts[t] > 0 ? selected_size / counts[t] * item : bytes;
      all.push_back({{list, counts[t], indices.is_64_bit},
                     matrix,
                     rows[t],
                     bytes,
                     bytes,
                     output,
                     step,
                     "indices of input",
                     static_cast<int64_t>(t),
                     read.strided.get()});
      list += counts[t] * (indices.is_64_bit ? 8 : 4);
      matrix += rows[t] * bytes;
      output += (side_by_side ? counts[t] > 0 : counts[t]) * bytes;
    }
    return all;
  }

  IntegerArray indices;
  Sizes counts, rows, columns;
  bool side_by_side;
  int64_t matrix_size = 0, selected_size = 0;
};

Tensor batch_select(const Tensor& inputs, const Tensor& indices, Sizes counts, Sizes rows,
                    Sizes columns, bool permute) {
  const Batch batch(indices, counts, rows, columns, permute);
  require(inputs.numel() == batch.matrix_size, "inputs has ", inputs.numel(),
          " elements, but the sizes give ", batch.matrix_size);
  const Tensor output = empty({batch.selected_size}, inputs.scalar_type());
  fbgemm_cpu::select_rows(batch.selections(inputs, output, Rows(inputs, 1, INT64_MAX)), permute);
  return output;
}

Tensor batch_add(const Tensor& grad, const Tensor& indices, Sizes counts, Sizes rows, Sizes columns,
                 bool permute) {
  const Batch batch(indices, counts, rows, columns, permute);
  require(grad.numel() == batch.selected_size, "grad has ", grad.numel(),
          " elements, but the sizes give ", batch.selected_size);
  const std::vector<SumType> types(counts.size(), sum_type(grad));
  const Tensor output = empty({batch.matrix_size}, grad.scalar_type());
  fbgemm_cpu::add_rows(batch.selections(output, grad, Rows(grad, 1, INT64_MAX)), types);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"index_select_dim0", select>(m);
  bind<"group_index_select_dim0", group_select>(m);
  bind<"_group_index_add_dim0", group_add>(m);
  bind<"batch_index_select_dim0", batch_select>(m);
  bind<"_batch_index_add_dim0", batch_add>(m);
}

}  // namespace fbgemm_gpu
