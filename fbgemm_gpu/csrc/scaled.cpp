// Affine quantization and the FP8 operators. They share a file, as each takes seconds to compile.
#include "fbgemm_cpu/fp8.h"
#include "matrices.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::ConstMatrix;
using fbgemm_cpu::Matrix;

// Calls body(input, output) on matrices, the output being a new tensor of the input's shape.
template <class Body>
Tensor mapped(const Tensor& input, ScalarType dtype, Body body) {
  Tensor output = empty(sizes_of(input), dtype);
  body(InputMatrix(input, "input"), matrix_of(output, "output"));
  return output;
}

std::tuple<Tensor, Tensor> choose_quantization(const Tensor& input, int64_t entries,
                                               int64_t group_size, ScalarType dtype, bool symmetric,
                                               int64_t bits) {
  Tensor scale = empty({entries}, ScalarType::Float), zeros = empty({entries}, ScalarType::Int);
  const fbgemm_cpu::CodeOptions codes = {element_type(dtype, "dtype"), symmetric,
                                         narrowed(bits, "bits")};
  fbgemm_cpu::choose_quantization(InputMatrix(input, "input"), codes, group_size,
                                  span_of<float>(scale), span_of<int32_t>(zeros));
  return {scale, zeros};
}

Tensor quantize_affine(const Tensor& input, const Tensor& scale, const Tensor& zero_point,
                       int64_t group_size, ScalarType dtype, int64_t bits) {
  return mapped(input, dtype, [&](ConstMatrix from, Matrix to) {
    fbgemm_cpu::quantize(from, GridTensors(scale, zero_point).grid(group_size), to,
                         narrowed(bits, "bits"));
  });
}

Tensor dequantize_affine(const Tensor& input, const Tensor& scale, const Tensor& zero_point,
                         int64_t group_size, ScalarType dtype) {
  return mapped(input, dtype, [&](ConstMatrix from, Matrix to) {
    fbgemm_cpu::dequantize(from, GridTensors(scale, zero_point).grid(group_size), to);
  });
}

Tensor requantize(const Tensor& input, const Tensor& scale, const Tensor& zero_point,
                  int64_t group_size, const Tensor& output_scale, const Tensor& output_zero_point,
                  ScalarType dtype) {
  return mapped(input, dtype, [&](ConstMatrix from, Matrix to) {
    const GridTensors output(output_scale, output_zero_point);
    const int64_t output_group_size = output_scale.numel() == 1 ? 0 : group_size;
    fbgemm_cpu::requantize(from, GridTensors(scale, zero_point).grid(group_size), to,
                           output.grid(output_group_size));
  });
}

Tensor convert(const Tensor& input, ScalarType dtype) {
  return mapped(input, dtype, fbgemm_cpu::convert);
}

Tensor floats(const Tensor& tensor, const char* name) {
  float_type(tensor, name);
  return contiguous_as(tensor, ScalarType::Float);
}

std::tuple<Tensor, Tensor> quantize_scaled_fp8(const Tensor& input,
                                               std::optional<int64_t> measured_rows, double limit,
                                               ScalarType dtype) {
  const Tensor scale =
      measured_rows ? empty({}, ScalarType::Float) : empty({rows_in(input)}, ScalarType::Float);
  float* scales = data<float>(scale);
  const auto quantize = [&](ConstMatrix from, Matrix to) {
    if (measured_rows) {
      *scales = fbgemm_cpu::quantize_fp8_tensor(from, to, *measured_rows, narrowed(limit));
    } else {
      fbgemm_cpu::quantize_fp8_rows(from, to, span_of<float>(scale), narrowed(limit));
    }
  };
  return {mapped(input, dtype, quantize), scale};
}

// The operands and the output of one product or, if `batched`, of one for each first index.
struct Fp8Call {
  Fp8Call(const Tensor& xq, const Tensor& wq, bool batched) : x_codes(xq), w_codes(wq) {
    if (batched) require_dims(xq, "XQ", 3);
    if (xq.dim() < 2) fail("XQ must be at least 2-D, but has shape ", shape_text(xq));
    require_dims(wq, "WQ", batched ? 3 : 2);
    batch = batched ? xq.size(0) : 1;
    require(!batched || wq.size(0) == batch, "XQ has a batch of ", batch, ", but WQ has ",
            wq.size(0));
    std::vector<int64_t> sizes = sizes_of(xq);
    sizes.back() = wq.size(batched);
    output = empty(sizes, ScalarType::BFloat16);
  }

  template <class Void>
  fbgemm_cpu::MatrixView<Void> part(fbgemm_cpu::MatrixView<Void> matrix, int64_t index) const {
    matrix.rows /= batch;
    matrix.data = matrix.at(index * matrix.rows);
    return matrix;
  }

  std::span<const float> part(std::span<const float> all, const char* name, int64_t index) const {
    require(all.size() % batch == 0, name, " has ", all.size(), " entries for a batch of ", batch);
    return all.subspan(all.size() / batch * index, all.size() / batch);
  }

  struct Scales {
    std::span<const float> values;
    int64_t block_rows, block_columns;
  };

  Tensor run(Scales x, Scales w, std::span<const float> bias = {}) const {
    for (int64_t i = 0; i < batch; ++i) {
      fbgemm_cpu::gemm_fp8({part(InputMatrix(x_codes, "XQ"), i), part(x.values, "x_scale", i),
                            x.block_rows, x.block_columns},
                           {part(InputMatrix(w_codes, "WQ"), i), part(w.values, "w_scale", i),
                            w.block_rows, w.block_columns},
                           part(matrix_of(output, "output"), i), part(bias, "bias", i));
    }
    return output;
  }

  Tensor x_codes, w_codes, output;
  int64_t batch;
};

template <bool Batched>
Tensor rowwise(const Tensor& xq, const Tensor& wq, const Tensor& x_scale, const Tensor& w_scale,
               const std::optional<Tensor>& bias, bool /*use_fast_accum*/) {
  const Fp8Call call(xq, wq, Batched);
  const Tensor x = floats(x_scale, "x_scale"), w = floats(w_scale, "w_scale");
  const Tensor added = bias ? floats(*bias, "bias") : w;
  require(added.numel() == w.numel(), "bias has ", added.numel(), " entries, but w_scale has ",
          w.numel());
  return call.run({span_of<float>(x), 1, 0}, {span_of<float>(w), 1, 0},
                  bias ? span_of<float>(added) : std::span<float>());
}

Tensor rowwise_batched(const Tensor& xq, const Tensor& wq, const Tensor& x_scale,
                       const Tensor& w_scale, const std::optional<Tensor>& bias, bool fast,
                       std::optional<Tensor> output) {
  Tensor result = rowwise<true>(xq, wq, x_scale, w_scale, bias, fast);
  if (!output) return result;
  require_dtype(*output, "output", ScalarType::BFloat16);
  if (sizes_of(*output) != sizes_of(result)) {
    fail("output must have shape ", shape_text(result), ", not ", shape_text(*output));
  }
  InPlace target(*output);
  std::copy_n(data<uint16_t>(result), result.numel(), data<uint16_t>(target.dense));
  target.commit();
  return result;
}

Tensor tensorwise(const Tensor& xq, const Tensor& wq, double scale, bool /*use_fast_accum*/) {
  const float scales[] = {narrowed(scale), 1};
  require(std::isnormal(scales[0]) && scale > 0,
          "scale must be finite and positive (at least 2^-126), not ", scales[0]);
  return Fp8Call(xq, wq, false).run({{scales, 1}, 0, 0}, {{scales + 1, 1}, 0, 0});
}

Tensor tensor_scaled(const Tensor& xq, const Tensor& wq, const Tensor& scale, bool fast) {
  require(scale.scalar_type() == ScalarType::Float && scale.numel() == 1,
          "scale must be one torch.float32, not shape ", shape_text(scale));
  return tensorwise(xq, wq, *data<float>(contiguous(scale)), fast);
}

Tensor blockwise(const Tensor& xq, const Tensor& wq, const Tensor& x_scale, const Tensor& w_scale,
                 int64_t block_m, int64_t block_n, int64_t block_k) {
  require(std::min({block_m, block_n, block_k}) > 0,
          "block_m, block_n and block_k must be positive, not ", block_m, ", ", block_n, " and ",
          block_k);
  const Fp8Call call(xq, wq, false);
  const auto grid = [&](const Tensor& scale, const char* name, const Tensor& codes, int64_t rows) {
    const Matrix matrix = matrix_of(codes, "codes");
    const std::vector<int64_t> wanted = {fbgemm_cpu::divide_up(matrix.rows, rows),
                                         fbgemm_cpu::divide_up(matrix.columns, block_k)};
    if (scale.dim() != 1 && sizes_of(scale) != wanted) {
      fail(name, " must have shape [", wanted[0], ", ", wanted[1], "], not ", shape_text(scale));
    }
    return floats(scale, name);
  };
  const Tensor x = grid(x_scale, "x_scale", call.x_codes, block_m);
  const Tensor w = grid(w_scale, "w_scale", call.w_codes, block_n);
  return call.run({span_of<float>(x), block_m, block_k}, {span_of<float>(w), block_n, block_k});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_choose_quantization", choose_quantization>(m);
  bind<"_quantize_affine", quantize_affine>(m);
  bind<"_dequantize_affine", dequantize_affine>(m);
  bind<"_requantize_affine", requantize>(m);
  bind<"_convert_floats", convert>(m);
  bind<"_quantize_scaled_fp8", quantize_scaled_fp8>(m);
  bind<"f8f8bf16_rowwise", rowwise<false>>(m);
  bind<"f8f8bf16_rowwise_batched", rowwise_batched>(m);
  bind<"f8f8bf16", tensor_scaled>(m);
  bind<"f8f8bf16_tensorwise", tensorwise>(m);
  bind<"f8f8bf16_blockwise", blockwise>(m);
}

}  // namespace fbgemm_gpu
