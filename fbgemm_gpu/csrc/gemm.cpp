#include "fbgemm_cpu/gemm.h"

#include <cstring>

#include "fbgemm_cpu/convolution.h"
#include "fbgemm_cpu/runtime.h"
#include "matrices.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::GemmOptions;
using fbgemm_cpu::PackedWeights;

Tensor stored_tensor(const PackedWeights& weights) {
  const Tensor packed = empty({std::ssize(weights.bytes())}, ScalarType::Byte);
  std::memcpy(raw_data(packed), weights.bytes().data(), weights.bytes().size());
  return packed;
}

Tensor pack_weights(const Tensor& weight, int64_t format, bool per_channel, int64_t group_size) {
  require_dims(weight, "weight", 2);
  const auto chosen = static_cast<fbgemm_cpu::WeightFormat>(narrowed(format, "format"));
  return stored_tensor(
      PackedWeights::from_floats(InputMatrix(weight, "weight"), {chosen, per_channel, group_size}));
}

Tensor pack_codes(const Tensor& codes, const Tensor& scale, const Tensor& zero_point) {
  require_dims(codes, "codes", 2);
  return stored_tensor(PackedWeights::from_codes(InputMatrix(codes, "codes"),
                                                 GridTensors(scale, zero_point).grid()));
}

// The weights and bias of a call, kept alive for its length.
struct Layer {
  Layer(const Tensor& packed, int64_t outputs, const std::optional<Tensor>& given_bias, bool relu)
      : bytes(contiguous(packed)), weights(view(bytes)), options{.relu = relu} {
    require(outputs == weights.shape().outputs, "out_features is ", outputs,
            ", but the packed weights have ", weights.shape().outputs);
    if (!given_bias) return;
    if (given_bias->dim() != 1 || given_bias->numel() != outputs) {
      fail("bias must have shape [", outputs, "], not ", shape_text(*given_bias));
    }
    if (given_bias->scalar_type() == ScalarType::Int) {
      options.integer_bias = span_of<const int32_t>(bias.emplace(contiguous(*given_bias)));
    } else {
      float_type(*given_bias, "bias");
      options.bias =
          span_of<const float>(bias.emplace(contiguous_as(*given_bias, ScalarType::Float)));
    }
  }

  static PackedWeights view(const Tensor& packed) {
    require_dtype(packed, "packed", ScalarType::Byte);
    require_dims(packed, "packed", 1);
    return PackedWeights::view(span_of<const uint8_t>(packed));
  }

  void set_quantization(const Tensor& input, double scale, int64_t zero_point, double output_scale,
                        int64_t output_zero_point) {
    require_dtype(input, "input", ScalarType::Byte);
    options.input = {narrowed(scale), narrowed(zero_point, "zero_point")};
    options.output = {narrowed(output_scale), narrowed(output_zero_point, "output_zero_point")};
  }

  Tensor multiply(const Tensor& input, ScalarType output_dtype) const {
    const InputMatrix rows(input, "input");
    std::vector<int64_t> sizes = sizes_of(input);
    sizes.back() = weights.shape().outputs;
    Tensor output = empty(sizes, output_dtype);
    fbgemm_cpu::gemm(rows, weights, matrix_of(output, "output"), options);
    return output;
  }

  Tensor bytes;
  PackedWeights weights;
  GemmOptions options;
  std::optional<Tensor> bias;
};

Tensor linear(const Tensor& input, const Tensor& packed, int64_t outputs,
              const std::optional<Tensor>& bias, bool dynamic, bool relu) {
  float_type(input, "input");
  Layer layer(packed, outputs, bias, relu);
  layer.options.dynamic = dynamic;
  return layer.multiply(input, input.scalar_type());
}

Tensor quantized_linear(const Tensor& input, double scale, int64_t zero_point, const Tensor& packed,
                        int64_t outputs, const std::optional<Tensor>& bias, bool relu,
                        ScalarType output_dtype, double output_scale, int64_t output_zero_point) {
  Layer layer(packed, outputs, bias, relu);
  layer.set_quantization(input, scale, zero_point, output_scale, output_zero_point);
  return layer.multiply(input, output_dtype);
}

std::array<int64_t, 2> pair_of(const std::vector<int64_t>& list, const char* name) {
  require(list.size() == 2, name, " must have 2 entries, not ", list.size());
  return {list[0], list[1]};
}

Tensor quantized_conv2d(const Tensor& strided, double scale, int64_t zero_point,
                        const Tensor& packed, int64_t outputs, const std::optional<Tensor>& bias,
                        bool relu, ScalarType output_dtype, double output_scale,
                        int64_t output_zero_point, std::vector<int64_t> kernel_size,
                        std::vector<int64_t> stride, std::vector<int64_t> padding,
                        std::vector<int64_t> dilation, int64_t groups) {
  require_dims(strided, "input", 4);
  Layer layer(packed, outputs, bias, relu);
  layer.set_quantization(strided, scale, zero_point, output_scale, output_zero_point);
  const Tensor input = contiguous(strided);
  const fbgemm_cpu::ConvShape shape = {input.size(0),
                                       {input.size(1), input.size(2)},
                                       input.size(3),
                                       pair_of(kernel_size, "kernel_size"),
                                       pair_of(stride, "stride"),
                                       pair_of(padding, "padding"),
                                       pair_of(dilation, "dilation"),
                                       groups};
  const auto [height, width] = shape.output_image();
  Tensor output = empty({shape.batch, height, width, outputs}, output_dtype);
  fbgemm_cpu::conv2d(data<uint8_t>(input), shape, layer.weights, matrix_of(output, "output"),
                     layer.options);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_pack_weights", pack_weights>(m);
  bind<"_pack_weight_codes", pack_codes>(m);
  bind<"_packed_linear", linear>(m);
  bind<"_packed_quantized_linear", quantized_linear>(m);
  bind<"_packed_quantized_conv2d", quantized_conv2d>(m);
}

}  // namespace fbgemm_gpu

// For fbgemm_cpu/_extensions.py, through ctypes.
extern "C" [[gnu::visibility("default")]] int fbgemm_uses_extension(int extension) {
  return fbgemm_cpu::uses_extension(static_cast<fbgemm_cpu::Extension>(extension));
}

extern "C" [[gnu::visibility("default")]] int fbgemm_allow_extensions(int allowed) {
  return fbgemm_cpu::allow_extensions(allowed);
}
