// A plan's linear layers.
#include "gemm/product.h"
#include "runtime/scratch.h"
#include "serve/request.h"

namespace fbgemm_cpu::serve {
namespace {

// PackedWeights has no FP32 format, but the kernel that multiplies by decoded weights is FP32's.
class FloatProduct final : public Product {
 public:
  FloatProduct(const ConstMatrix& input, const Layer& layer, const Matrix& output)
      : Product({.output = output, .bias = layer.bias.data(), .relu = layer.relu}), input_(input) {
    kernel = FBGEMM_DISPATCH(expanded_kernel)();
    rows = output.rows;
    columns = output.columns;
    weights = layer.panels;
    lines = layer.inputs;
    panel_bytes = lines * kLineBytes;
    row_bytes = padded_stride(lines * sizeof(float));
  }

 private:
  InputRows prepare(int64_t, int64_t first, int count, char*, RowTerms* terms) const final {
    std::fill_n(terms, count, RowTerms{});
    return {static_cast<const char*>(input_.at(first)), input_.stride * size_of(input_.type)};
  }

  void expand(int64_t, int, int64_t, int64_t, float*) const final {}

  const ConstMatrix input_;
};

void multiply(ConstMatrix input, const Layer& layer, const Matrix& output) {
  const int64_t stride = padded_stride(layer.inputs * sizeof(float)) / sizeof(float);
  const Scratch<float> balanced(layer.is_balanced ? input.rows * stride : 0);
  if (layer.is_balanced) {
    for (int64_t row = 0; row < input.rows; ++row) {
      FBGEMM_DISPATCH(multiply_vectors)(static_cast<const float*>(input.at(row)),
                                        layer.factors.data(), layer.inputs,
                                        &balanced[row * stride]);
    }
    input = {balanced.data(), input.rows, layer.inputs, stride};
  }
  if (!layer.packed) return FloatProduct(input, layer, output).run();
  const bool dynamic = layer.arithmetic == Layer::Arithmetic::dynamic;
  gemm(input, *layer.packed, output, {.dynamic = dynamic, .bias = layer.bias, .relu = layer.relu});
}

}  // namespace

void run_layer(const Layer& layer, const Step& step, const Rows& rows) {
  // The inputs form a grid of items by repeats, and each product takes its longer side.
  const bool by_item = step.length > rows.count;
  const int64_t height = by_item ? step.length : rows.count, stride = rows.float_stride;
  for (int64_t i = 0; i < (by_item ? rows.count : step.length); ++i) {
    const float* input = rows.floats + step.a[0] + i * (by_item ? stride : step.depth);
    float* output = rows.floats + step.out + i * (by_item ? stride : layer.outputs);
    multiply({input, height, layer.inputs, by_item ? step.depth : stride}, layer,
             {output, height, layer.outputs, by_item ? layer.outputs : stride});
  }
}

}  // namespace fbgemm_cpu::serve
