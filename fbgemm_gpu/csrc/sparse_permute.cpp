#include "sparse.h"

namespace fbgemm_gpu {
namespace {

using Hint = std::optional<int64_t>;
using Permuted = std::tuple<Tensor, Tensor, OptionalTensor>;

// The arguments that all permutes share, `lengths` being read as [rows, columns].
struct Permutation {
  Permutation(const Tensor& permute, const Tensor& strided_lengths, const Tensor& strided_values,
              const OptionalTensor& strided_weights, Hint hint)
      : order(permute, "permute"),
        lengths(strided_lengths, "lengths"),
        values(ItemArray::flat(strided_values)),
        weights(weights_of(strided_weights, values.size, "values")),
        hint(hint) {}

  // `outputs(size)` supplies the three contiguous tensors to fill.
  template <class Outputs>
  Permuted run(int64_t rows, const Outputs& outputs) const {
    std::optional<Permuted> result;
    const auto allocate = [&](int64_t size) -> fbgemm_cpu::PermutedSegments {
      require_size_hint(hint, "permuted_lengths_sum", size);
      const auto& [new_lengths, new_values, new_weights] = result.emplace(outputs(size));
      return {raw_data(new_lengths), raw_data(new_values),
              new_weights ? raw_data(*new_weights) : nullptr};
    };
    fbgemm_cpu::permute_segments(order, lengths, rows, values, weights, std::ref(allocate));
    return *std::move(result);
  }

  Permuted run_into_new(int64_t rows, std::initializer_list<int64_t> lengths_shape) const {
    return run(rows, [&](int64_t size) {
      return Permuted(empty(lengths_shape, lengths.tensor.scalar_type()), values.empty_like(size),
                      weights ? OptionalTensor(weights.empty_like(size)) : std::nullopt);
    });
  }

  IntegerArray order, lengths;
  ItemArray values, weights;
  Hint hint;
};

Permuted permute_2d(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                    const OptionalTensor& weights, Hint hint) {
  require_dims(lengths, "lengths", 2);
  const Permutation job(permute, lengths, values, weights, hint);
  return job.run_into_new(lengths.size(0), {job.order.size, lengths.size(1)});
}

Permuted permute_features(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                          const OptionalTensor& weights) {
  return permute_2d(permute, lengths, values, weights, std::nullopt);
}

Permuted permute_2d_flat(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                         int64_t stride, const OptionalTensor& weights, Hint hint) {
  const Permutation job(permute, lengths, values, weights, hint);
  const int64_t count = job.lengths.size;
  require(stride > 0 ? count % stride == 0 : stride == 0 && count == 0, "lengths holds ", count,
          " entries, which do not make rows of stride ", stride);
  int64_t permuted = 0;
  require(!__builtin_mul_overflow(job.order.size, stride, &permuted), "stride is ", stride,
          ", too large for permute");
  if (stride > 0) return job.run_into_new(count / stride, {permuted});
  // Empty rows cannot be counted, so any permutation will do.
  Permutation nothing = job;
  nothing.order.size = 0;
  return nothing.run_into_new(0, {0});
}

Permuted permute_1d(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                    const OptionalTensor& weights, Hint hint) {
  const Permutation job(permute, lengths, values, weights, hint);
  return job.run_into_new(job.lengths.size, {job.order.size});
}

// Whether two contiguous tensors share memory.
bool overlap(const Tensor& a, const Tensor& b) {
  const auto begin = [](const Tensor& x) { return reinterpret_cast<uintptr_t>(raw_data(x)); };
  const auto end = [&](const Tensor& x) { return begin(x) + x.numel() * x.element_size(); };
  return begin(a) < end(b) && begin(b) < end(a);
}

Permuted permute_2d_into(const Tensor& permute, const Tensor& lengths, const Tensor& values,
                         const OptionalTensor& weights, Hint hint,
                         const OptionalTensor& lengths_out, const OptionalTensor& values_out,
                         const OptionalTensor& weights_out) {
  require_dims(lengths, "lengths", 2);
  const Permutation job(permute, lengths, fbgemm_gpu::contiguous(values), packed(weights), hint);
  std::vector<Tensor> in_use{job.order.tensor, job.lengths.tensor, job.values.tensor()};
  if (weights) in_use.push_back(job.weights.tensor());
  std::vector<InPlace> buffers;
  const auto output = [&](const OptionalTensor& given, const char* name, const Tensor& like,
                          int64_t elements, const auto& make) {
    if (!given) return make();
    require_dtype(*given, name, like.scalar_type());
    require(given->numel() >= elements, name, " holds ", given->numel(), " elements, but needs ",
            elements);
    const Tensor dense = buffers.emplace_back(*given).dense;
    for (const Tensor& other : in_use) {
      require(!overlap(dense, other), name, " must not share memory with another argument");
    }
    return in_use.emplace_back(dense);
  };
  const auto [new_lengths, new_values, new_weights] = job.run(lengths.size(0), [&](int64_t size) {
    const int64_t shape[] = {job.order.size, lengths.size(1)};
    Permuted out(output(lengths_out, "permuted_lengths_out", lengths, shape[0] * shape[1],
                        [&] { return empty(shape, lengths.scalar_type()); }),
                 output(values_out, "permuted_indices_out", values, size,
                        [&] { return job.values.empty_like(size); }),
                 std::nullopt);
    if (weights) {
      const int64_t elements = size * job.weights.item_bytes / weights->element_size();
      get<2>(out) = output(weights_out, "permuted_weights_out", *weights, elements,
                           [&] { return job.weights.empty_like(size); });
    }
    return out;
  });
  for (InPlace& buffer : buffers) buffer.commit();
  return {lengths_out.value_or(new_lengths), values_out.value_or(new_values),
          weights && weights_out ? weights_out : new_weights};
}

// Runs `kernel(allocate)`, which fills a 1-D tensor of `like`'s dtype.
template <class Kernel>
Tensor integers_from(const IntegerArray& like, Hint hint, const char* hint_name, Kernel kernel) {
  OptionalTensor result;
  const auto allocate = [&](int64_t size) {
    require_size_hint(hint, hint_name, size);
    return result.emplace(empty({size}, like.tensor.scalar_type())).data_ptr();
  };
  kernel(std::ref(allocate));
  return *std::move(result);
}

Tensor invert_permute(const Tensor& permute) {
  const IntegerArray order(permute, "permute");
  const Tensor inverse = order.empty_like();
  fbgemm_cpu::invert_permutation(order, inverse.data_ptr());
  return inverse;
}

Tensor expand_into_jagged_permute(const Tensor& permute, const Tensor& input_offset,
                                  const Tensor& output_offset, int64_t output_size) {
  const IntegerArray order(permute, "permute"), input(input_offset, "input_offset"),
      output(output_offset, "output_offset");
  return integers_from(order, output_size, "output_size", [&](const auto& allocate) {
    fbgemm_cpu::expand_permutation(order, input, output, allocate);
  });
}

Tensor offsets_range(const Tensor& strided, int64_t range_size) {
  const IntegerArray offsets(strided, "offsets");
  return integers_from(offsets, range_size, "range_size", [&](const auto& allocate) {
    fbgemm_cpu::positions_from_offsets(offsets, range_size, allocate);
  });
}

Tensor positions(const Tensor& strided, const char* name, Hint hint) {
  const IntegerArray lengths(strided, name);
  return integers_from(lengths, hint, "the product of shape", [&](const auto& allocate) {
    fbgemm_cpu::positions_from_lengths(lengths, name, allocate);
  });
}

Tensor repeat_arange(const Tensor& lengths) { return positions(lengths, "lengths", std::nullopt); }

Tensor lengths_range(const Tensor& lengths, const std::optional<std::vector<int64_t>>& shape) {
  if (!shape) return positions(lengths, "t_in", std::nullopt);
  int64_t size = 1;
  for (const int64_t side : *shape) {
    require(!__builtin_mul_overflow(size, side, &size), "the product of shape exceeds ", INT64_MAX);
  }
  return positions(lengths, "t_in", size);
}

Tensor get_source_mask(const Tensor& sources, const Tensor& targets, int64_t output_size) {
  require_not_negative(output_size, "output_size");
  const Tensor mask = empty({output_size}, ScalarType::Bool);
  fbgemm_cpu::mark_sources(IntegerArray(sources, "num_sources"),
                           IntegerArray(targets, "num_targets"), output_size, data<bool>(mask));
  return mask;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"permute_2D_sparse_data", permute_2d>(m);
  bind<"permute_sparse_data", permute_2d>(m);
  bind<"permute_sparse_features", permute_features>(m);
  bind<"permute_2D_sparse_data_input1D", permute_2d_flat>(m);
  bind<"permute_2D_sparse_preallocated_out", permute_2d_into>(m);
  bind<"permute_1D_sparse_data", permute_1d>(m);
  bind<"invert_permute", invert_permute>(m);
  bind<"expand_into_jagged_permute", expand_into_jagged_permute>(m);
  bind<"offsets_range", offsets_range>(m);
  bind<"lengths_range", lengths_range>(m);
  bind<"get_source_mask", get_source_mask>(m);
  bind<"repeat_arange", repeat_arange>(m);
}

}  // namespace fbgemm_gpu
