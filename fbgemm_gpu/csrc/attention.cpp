#include "fbgemm_cpu/attention.h"

#include "operands.h"

namespace fbgemm_gpu {
namespace {

using OptionalTensor = std::optional<Tensor>;

// [N, H, D], read where it lies if its last dimension is dense.
struct HeadsOperand : fbgemm_cpu::PerHead {
  HeadsOperand(const Tensor& given, const char* name)
      : PerHead{}, tensor(given.stride(2) == 1 ? given : fbgemm_gpu::contiguous(given)) {
    first = {raw_data(tensor), real_type(given, name), given.size(0), given.size(2),
             tensor.stride(0)};
    stride = tensor.stride(1);
  }

  HeadsOperand output() const { return {empty(sizes_of(tensor), tensor.scalar_type()), "output"}; }

  Tensor tensor;
};

const Tensor& shaped_like(const Tensor& q, const Tensor& tensor, const char* name,
                          int64_t columns) {
  require_dims(q, "q", 3);
  require_dims(tensor, name, 3);
  require_shape(tensor, name, {q.size(0), q.size(1), columns < 0 ? tensor.size(2) : columns});
  real_type(q, "q");
  require_dtype(tensor, name, q.scalar_type());
  return tensor;
}

// The checked arguments of both passes.
class AttentionCall {
 public:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& offsets,
                int64_t limit, int64_t mask, bool is_silu, double scale, double factor)
      : queries(shaped_like(q, q, "q", -1), "q"),
        keys(shaped_like(q, k, "k", q.size(2)), "k"),
        values(shaped_like(q, v, "v", -1), "v"),
        offsets_(offsets, "offsets") {
    require_not_negative(limit, "max_seq_len");
    require(mask >= 0 && mask <= 2, "mask must be 0, 1 or 2, not ", mask);
    const View none = {nullptr, bias_type(), q.size(1), 0};
    attention = {q.size(1), offsets_, limit,  fbgemm_cpu::AttentionMask{mask},
                 is_silu,   scale,    factor, {none, none},
                 nullptr,   nullptr,  nullptr};
  }

  void add_bias(const OptionalTensor& by_position, const OptionalTensor& by_time,
                const OptionalTensor& boundaries, const OptionalTensor& query_times,
                const OptionalTensor& key_times) {
    if (by_position) {
      const int64_t size =
          (attention.bias.by_position = bias(*by_position, "position_bias")).columns;
      require(size % 2 == 1, "position_bias needs an odd number of entries, not ", size);
    }
    if (!by_time) return;
    const int64_t size = (attention.bias.by_time = bias(*by_time, "time_bias")).columns;
    attention.time_boundaries = times(boundaries, "time_boundaries", size - 1);
    attention.query_times = times(query_times, "query_timestamps", queries.first.rows);
    attention.key_times = times(key_times, "timestamps", queries.first.rows);
  }

  Operand output_like(const View& bias) const {
    return {empty({bias.rows, bias.columns}, bias_dtype()), bias_type()};
  }

  HeadsOperand queries, keys, values;
  fbgemm_cpu::Attention attention{};

 private:
  bool is_double() const { return queries.first.type == NumberType::fp64; }
  NumberType bias_type() const { return is_double() ? NumberType::fp64 : NumberType::fp32; }
  ScalarType bias_dtype() const { return is_double() ? ScalarType::Double : ScalarType::Float; }

  View bias(const Tensor& given, const char* name) {
    real_type(given, name);
    require_dims(given, name, 2);
    require_shape(given, name, {attention.heads, given.size(1)});
    return Operand(held_.emplace_back(contiguous_as(given, bias_dtype())), bias_type());
  }

  const int64_t* times(const OptionalTensor& given, const char* name, int64_t size) {
    require(given.has_value(), "time_bias needs ", name);
    const Argument checked(*given, name);
    require_shape(*given, name, {size});
    return data<int64_t>(held_.emplace_back(contiguous_as(checked.tensor, ScalarType::Long)));
  }

  Argument offsets_;
  std::vector<Tensor> held_;
};

Tensor attend(Tensor q, Tensor k, Tensor v, OptionalTensor by_position, OptionalTensor by_time,
              Tensor offsets, OptionalTensor boundaries, OptionalTensor query_times,
              OptionalTensor key_times, int64_t limit, int64_t mask, bool is_silu, double scale,
              double factor, bool /* allow_tf32 */) {
  AttentionCall call(q, k, v, offsets, limit, mask, is_silu, scale, factor);
  call.add_bias(by_position, by_time, boundaries, query_times, key_times);
  const HeadsOperand output = call.values.output();
  fbgemm_cpu::attend(call.attention, {call.queries, call.keys, call.values}, output);
  return output.tensor;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attend_backward(
    Tensor grad, Tensor q, Tensor k, Tensor v, OptionalTensor by_position, OptionalTensor by_time,
    Tensor offsets, OptionalTensor boundaries, OptionalTensor query_times, OptionalTensor key_times,
    int64_t limit, int64_t mask, bool is_silu, double scale, double factor, bool /* allow_tf32 */) {
  AttentionCall call(q, k, v, offsets, limit, mask, is_silu, scale, factor);
  call.add_bias(by_position, by_time, boundaries, query_times, key_times);
  const HeadsOperand grad_output(shaped_like(q, grad, "grad_output", v.size(2)), "grad_output");
  const HeadsOperand to_q = call.queries.output(), to_k = call.keys.output(),
                     to_v = call.values.output();
  const Operand to_position = call.output_like(call.attention.bias.by_position),
                to_time = call.output_like(call.attention.bias.by_time);
  fbgemm_cpu::attend_backward(call.attention, {call.queries, call.keys, call.values}, grad_output,
                              {to_q, to_k, to_v}, {to_position, to_time});
  return {to_q.tensor, to_k.tensor, to_v.tensor, to_position.tensor, to_time.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_attend", attend>(m);
  bind<"_attend_backward", attend_backward>(m);
}

}  // namespace fbgemm_gpu
