// The other composites of ops/, for programs that have no Python to expand them.
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <c10/core/GradMode.h>

#include <bit>

#include "kernel.h"

namespace fbgemm_gpu::aten {
namespace {

Values grouped_linear(const Tensor& bias, const Tensor& a, const Tensor& b) {
  const bool records = a.requires_grad() || b.requires_grad() || bias.requires_grad();
  if (a.is_cpu() && a.scalar_type() == at::kFloat && !(records && c10::GradMode::is_enabled())) {
    return call("_grouped_linear", {bias, a, b});
  }
  require_dims(a, "A", 3);
  require_dims(b, "B", 3);
  require(bias.sizes().vec() == Ints{b.size(0), b.size(2)}, "bias must have shape [T, N]");
  return {bias.unsqueeze(1).baddbmm(a.transpose(0, 1), b).transpose(0, 1).contiguous()};
}

Values batch_index_select(const Values& a) {
  return call(
      "batch_index_select_dim0",
      {a[0], a[1], integers(a[2].toTensor(), "input_num_indices"),
       integers(a[3].toTensor(), "input_rows"), integers(a[4].toTensor(), "input_columns"), a[5]});
}

Values masked_put(const Values& a) {
  call("_masked_index_copy", {a[0], a[1], a[2], a[3], true});
  return {a[0]};
}

Values masked_select(const Values& a) {
  call("_masked_index_copy", {a[0], a[1], a[2], a[3], false});
  return {a[0]};
}

Values infos_metadata(const Tensor&, int64_t samples, int64_t features) {
  require(samples > 0 && 0 < features && features <= INT32_MAX,
          "B and T must be positive and below 2^31, not ", samples, " and ", features);
  const int64_t bits = 32 - std::bit_width(uint64_t(features)), mask = (int64_t{1} << bits) - 1;
  require(samples <= mask, "B is ", samples, ", but beside ", features,
          " features a tag has room for only ", mask);
  return {bits, mask};
}

Values init_addresses(const Values& a) { return call("_init_address_lookup", a); }

Values remap_indices(const Values& a) {
  const int64_t step = a[0].toInt(), next = wrapping_sum(step, 1);
  const bool is_due = step < 10 || (step < 100 && next % 19 == 0) || next % 39 == 0;
  Values arguments(a.begin() + 1, a.begin() + 8);
  arguments.push_back(a[8].isNone() ? Tensors() : a[8]);
  arguments.push_back(a[9].isNone() ? is_due : a[9]);
  call("_remap_indices_update_utils", arguments);
  return {a[4]};
}

Values prune_tables(const Values& a) {
  Values arguments = a;
  arguments[1] = a[0].toInt() > a[1].toInt();
  Values results = call("_prune_embedding_tables", arguments);
  results.push_back(integers(results[1].toTensor(), "offsets").back());
  return results;
}

Tensor quantized_mx(const Values& a, const Tensor& input, int64_t mode) {
  const int64_t mbits = a[3].toInt(), group = a[5].toInt();
  require(
      a[1].toInt() == 8 && a[2].toInt() == 2 && (mbits == 1 || mbits == 3) && a[4].toDouble() == 6,
      "scale_bits, elem_ebits, elem_mbits and elem_max_norm must be 8, 2, 3 and 6.0");
  require(group > 0, "the group size is ", group, ", but must be positive");
  IValue noise;
  if (constexpr int64_t kStochastic = 3; mode == kStochastic) {
    require_rows(input, "input");
    Ints shape = input.sizes().vec();
    shape.back() = shape.back() / group + (shape.back() % group != 0);
    noise = at::randint(1 << 23, shape, at::kInt);
  }
  return call_for_tensor("_quantize_mx4", {input, group, 2, mode, noise});
}

Tensor with_halves_swapped(const Tensor& packed, int64_t group) {
  require(group > 0, "the group size is ", group, ", but must be positive");
  const Tensor groups = packed.reshape({-1, group / 2 + 1}), codes = groups.slice(1, 0, -1);
  const Tensor swapped = codes.bitwise_left_shift(4).bitwise_or(codes.bitwise_right_shift(4));
  return at::cat({swapped, groups.slice(1, -1)}, 1).flatten();
}

Values quantize_mx(const Values& a) {
  constexpr int64_t kEven = 2;
  return {quantized_mx(a, a[0].toTensor(), a[6].to<OptionalInt>().value_or(kEven))};
}

Values dequantize_mx(const Values& a) { return call("_dequantize_mx4", {a[0], a[1], 2, 0}); }

Values quantize_mx_cuda(const Values& a) {
  constexpr int64_t kFloor = 1;
  const Tensor input = a[0].toTensor().flatten(), packed = quantized_mx(a, input, kFloor);
  require(!a[6].toBool(), "flush_fp32_subnorms must be False");
  require(input.numel() % a[5].toInt() == 0, "input has ", input.numel(),
          " values, which is not a multiple of the group size ", a[5].toInt());
  return {with_halves_swapped(packed, a[5].toInt())};
}

Values dequantize_mx_cuda(const Tensor& input, int64_t group, int64_t dtype) {
  return call("_dequantize_mx4", {with_halves_swapped(input, group), group, 2, dtype});
}

void resize_columns(const Tensor& output, const Tensor& input, int64_t added) {
  require_rows(input, "input");
  Ints shape = input.sizes().vec();
  shape.back() += added;
  output.resize_(shape);
}

Values quantize_8bit_out(const Tensor& output, const Tensor& input) {
  require_dtype(output, "output", {at::kByte});
  resize_columns(output, input, 8);
  call("_quantize_8bit_into", {output, input});
  return {output};
}

Values dequantize_8bit_out(const Values& a) {
  resize_columns(a[0].toTensor(), a[1].toTensor(), a[3].toBool() ? -8 : -4);
  call("_dequantize_8bit_into", a);
  return {a[0]};
}

Values dequantize_nbit_front(const Tensor& input, int64_t bits, int64_t dtype) {
  Tensor bytes = input;
  if (input.is_quantized()) {
    require_dims(input, "input", 2);
    const ScalarType type = input.scalar_type();
    const int64_t per_byte = type == at::kQUInt2x4 ? 4 : type == at::kQUInt4x2 ? 2 : 1;
    require(input.is_contiguous() && input.storage_offset() == 0 && input.size(1) % per_byte == 0,
            "a quantized input must be contiguous, start its storage and have rows of whole bytes");
    bytes = at::empty({0}, at::kByte).set_(input.storage()).narrow(0, 0, input.numel() / per_byte);
    bytes = bytes.view({input.size(0), input.size(1) / per_byte});
  }
  return call("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf", {bytes, bits, dtype, false});
}

Values all_to_one_device(Tensors tensors, c10::Device device) {
  for (Tensor& tensor : tensors) tensor = tensor.to(device);
  return {tensors};
}

Values sum_reduce_to_one(const Tensors& tensors, c10::Device device) {
  require(!tensors.empty(), "input_tensors must hold at least one tensor");
  const Tensor total = tensors[0].to(device).clone();
  for (size_t i = 1; i < tensors.size(); ++i) total.add_(tensors[i].to(device));
  return {total};
}

Values recat_features(const Tensor& gradient, Ints widths) {
  require_dims(gradient, "grad_output", 3);
  for (int64_t& width : widths) width = uint64_t(width) * gradient.size(2);
  return call("recat_embedding_grad_output_mixed_D", {gradient.flatten(1), widths});
}

Values regroup(const Values& a) {
  require(!a[0].toListRef().empty(), "pooled_embs must hold at least one tensor");
  Values arguments = call("kt_regroup_arguments", {a[0].toListRef()[0], a[1], a[2], a[3]});
  arguments.insert(arguments.begin(), a[0]);
  return call("permute_multi_embedding", arguments);
}

Values lengths_range_out(const Values& a) {
  const Tensor &output = a[0].toTensor(),
               positions = call_for_tensor("lengths_range", {a[1], a[2]});
  require_dtype(output, "output", {positions.scalar_type()});
  return {output.resize_(positions.sizes()).copy_(positions)};
}

Values permute_sequence_embeddings(const Values& a) {
  const Values results = call("permute_2D_sparse_data", a);
  return {results[0], results[1]};
}

Values create_zch_buffer(int64_t size, bool evicts, std::optional<c10::Device> device,
                         bool is_wide) {
  require_not_negative(size, "size");
  const auto column = [&](ScalarType dtype) {
    return at::full({size, 1}, -1, at::dtype(dtype).device(device));
  };
  return {column(is_wide ? at::kLong : at::kInt), evicts ? column(at::kInt) : Tensor()};
}

IValue first_column(const IValue& given, const char* name) {
  if (given.isNone() || !given.toTensor().defined()) return {};
  const Tensor& table = given.toTensor();
  require(table.dim() == 2 && table.size(1) > 0, name, " must have shape [slots, 1], not ",
          text_of(table.sizes()));
  return table.size(1) == 1 ? table : table.select(1, 0);
}

Values zero_collision_hash(const Values& a) {
  require_dims(a[0].toTensor(), "input", 1);
  const int64_t hours = a[4].toInt(), policy = a[14].toInt();
  require(policy == 0 || policy == 1, "eviction_policy must be 0 (TTL) or 1 (LRU), not ", policy);
  Values arguments = {first_column(a[1], "identities")};
  const bool inserts = !a[5].toBool();
  if (inserts) {
    const bool is_timed = a[13].toInt() != -1 || !a[12].isNone();
    require(hours <= 0 || !is_timed,
            "exp_hours cannot be given together with eviction_threshold or input_metadata");
    arguments.insert(arguments.end(),
                     {first_column(a[8], "metadata"), first_column(a[18], "runtime_meta"), a[12],
                      hours, a[13], policy == 1});
    require(!arguments[1].isNone() || !(is_timed || hours > 0 || policy == 1),
            "eviction needs metadata: use create_zch_buffer(size, support_evict=True)");
  }
  for (const int position : {0, 6, 7, 17, 2, 3, 10, 11, 15, 16}) arguments.push_back(a[position]);
  const Values results =
      call(inserts ? "_zero_collision_hash_insert" : "_zero_collision_hash_find", arguments);
  return {results[0], inserts && !arguments[1].isNone() ? results[1] : Tensor()};
}

const Kernels composites(Scope::without_python,
                         {{"permute102_baddbmm_permute102", grouped_linear},
                          {"batch_index_select_dim0_tensor", batch_index_select},
                          {"masked_index_put", masked_put},
                          {"masked_index_select", masked_select},
                          {"get_infos_metadata", infos_metadata},
                          {"init_address_lookup", init_addresses},
                          {"remap_indices_update_utils", remap_indices},
                          {"prune_embedding_tables", prune_tables},
                          {"quantize_mx", quantize_mx},
                          {"dequantize_mx", dequantize_mx},
                          {"quantize_mx_cuda", quantize_mx_cuda},
                          {"dequantize_mx_cuda", dequantize_mx_cuda},
                          {"FloatToFused8BitRowwiseQuantizedOut", quantize_8bit_out},
                          {"Fused8BitRowwiseQuantizedToFloatOut", dequantize_8bit_out},
                          {"FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf",
                           dequantize_nbit_front},
                          {"all_to_one_device", all_to_one_device},
                          {"sum_reduce_to_one", sum_reduce_to_one},
                          {"recat_embedding_grad_output", recat_features},
                          {"regroup_keyed_tensor", regroup},
                          {"lengths_range_out", lengths_range_out},
                          {"permute_sequence_embeddings", permute_sequence_embeddings},
                          {"create_zch_buffer", create_zch_buffer},
                          {"zero_collision_hash", zero_collision_hash}});

}  // namespace
}  // namespace fbgemm_gpu::aten
