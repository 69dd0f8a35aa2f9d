#include "fbgemm_cpu/attention.h"

#include "operands.h"

namespace fbgemm_gpu {
namespace {

using OptionalTensor = std::optional<Tensor>;

// [N, H, D], or for the queries and the bias of pooling [B, rows, columns].
struct HeadsOperand : Matrices {
  HeadsOperand(const Tensor& given, const char* name, bool by_sequence = false)
      : Matrices(given, name, !by_sequence, false), by_sequence_(by_sequence) {}

  operator fbgemm_cpu::PerHead() const { return {*this, step}; }
  HeadsOperand output() const {
    return {empty(sizes_of(tensor), tensor.scalar_type()), "output", by_sequence_};
  }

 private:
  bool by_sequence_;
};

const Tensor& checked(const Tensor& tensor, const char* name, const Tensor& q) {
  require_dims(tensor, name, 3);
  real_type(tensor, name);
  require_dtype(tensor, name, q.scalar_type());
  return tensor;
}

// The checked arguments of both passes.
class AttentionCall {
 public:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v,
                const OptionalTensor& by_position, const Tensor& offsets, int64_t limit,
                int64_t mask, bool is_silu, double scale, double factor)
      : pools(by_position && by_position->dim() == 3),
        queries(checked(q, "q", q), "q", pools),
        keys(checked(k, "k", q), "k"),
        values(checked(v, "v", q), "v"),
        offsets_(offsets, "offsets") {
    const int64_t rows = (pools ? k : q).size(0), heads = pools ? 1 : q.size(1);
    require_shape(k, "k", {rows, heads, q.size(2)});
    require_shape(v, "v", {rows, heads, v.size(2)});
    require_not_negative(limit, "max_seq_len");
    require(mask >= 0 && mask <= 2, "mask must be 0, 1 or 2, not ", mask);
    const View none = {nullptr, bias_type(), heads, 0};
    attention = {heads,   offsets_, limit,   fbgemm_cpu::AttentionMask{mask},
                 is_silu, scale,    factor,  {none, none},
                 nullptr, nullptr,  nullptr, pools};
  }

  void add_bias(const OptionalTensor& by_position, const OptionalTensor& by_time,
                const OptionalTensor& boundaries, const OptionalTensor& query_times,
                const OptionalTensor& key_times) {
    if (pools) {
      require(!by_time && attention.mask == fbgemm_cpu::AttentionMask::none,
              "pooling takes no time_bias and no mask");
      const int64_t count = segment_count(offsets_);
      require_shape(queries.tensor, "q", {count, queries.rows, queries.columns});
      require_shape(*by_position, "position_bias", {count, by_position->size(1), queries.rows});
      const bool fits =
          (real_type(*by_position, "position_bias") == NumberType::fp64) == is_double();
      attention.bias.by_pair = pairs_.emplace(
          fits ? *by_position : contiguous_as(*by_position, bias_dtype()), "position_bias", true);
    } else if (by_position) {
      const int64_t size =
          (attention.bias.by_position = bias(*by_position, "position_bias")).columns;
      require(size % 2 == 1, "position_bias needs an odd number of entries, not ", size);
    }
    if (!by_time) return;
    const int64_t size = (attention.bias.by_time = bias(*by_time, "time_bias")).columns;
    attention.time_boundaries = times(boundaries, "time_boundaries", size - 1);
    attention.query_times = times(query_times, "query_timestamps", queries.rows);
    attention.key_times = times(key_times, "timestamps", queries.rows);
  }

  std::vector<int64_t> output_shape() const {
    return {queries.tensor.size(0), queries.tensor.size(1), values.columns};
  }

  Operand gradient_of(const OptionalTensor& bias) const {
    return {empty(bias ? sizes_of(*bias) : std::vector<int64_t>{attention.heads, 0}, bias_dtype()),
            bias_type()};
  }

  const bool pools;
  HeadsOperand queries, keys, values;
  fbgemm_cpu::Attention attention{};

 private:
  bool is_double() const { return queries.type == NumberType::fp64; }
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
  std::optional<HeadsOperand> pairs_;
};

Tensor attend(Tensor q, Tensor k, Tensor v, OptionalTensor by_position, OptionalTensor by_time,
              Tensor offsets, OptionalTensor boundaries, OptionalTensor query_times,
              OptionalTensor key_times, int64_t limit, int64_t mask, bool is_silu, double scale,
              double factor, bool /* allow_tf32 */) {
  AttentionCall call(q, k, v, by_position, offsets, limit, mask, is_silu, scale, factor);
  call.add_bias(by_position, by_time, boundaries, query_times, key_times);
  const HeadsOperand output(empty(call.output_shape(), v.scalar_type()), "output", call.pools);
  fbgemm_cpu::attend(call.attention, {call.queries, call.keys, call.values}, output);
  return output.tensor;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attend_backward(
    Tensor grad, Tensor q, Tensor k, Tensor v, OptionalTensor by_position, OptionalTensor by_time,
    Tensor offsets, OptionalTensor boundaries, OptionalTensor query_times, OptionalTensor key_times,
    int64_t limit, int64_t mask, bool is_silu, double scale, double factor, bool /* allow_tf32 */) {
  AttentionCall call(q, k, v, by_position, offsets, limit, mask, is_silu, scale, factor);
  call.add_bias(by_position, by_time, boundaries, query_times, key_times);
  require_shape(grad, "grad_output", call.output_shape());
  const HeadsOperand grad_output(checked(grad, "grad_output", q), "grad_output", call.pools);
  const HeadsOperand to_q = call.queries.output(), to_k = call.keys.output(),
                     to_v = call.values.output();
  const Operand to_position = call.gradient_of(by_position), to_time = call.gradient_of(by_time);
  fbgemm_cpu::AttentionBias to_biases = {to_position, to_time};
  if (call.pools) to_biases = {to_time, to_time, HeadsOperand(to_position.tensor, "output", true)};
  fbgemm_cpu::attend_backward(call.attention, {call.queries, call.keys, call.values}, grad_output,
                              {to_q, to_k, to_v}, to_biases);
  return {to_q.tensor, to_k.tensor, to_v.tensor, to_position.tensor, to_time.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_attend", attend>(m);
  bind<"_attend_backward", attend_backward>(m);
}

}  // namespace fbgemm_gpu
