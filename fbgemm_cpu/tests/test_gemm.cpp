// Products and convolutions against plain loops, on every instruction set.
#include <array>

#include "amx_model.h"
#include "check.h"
#include "fbgemm_cpu/convolution.h"
#include "fbgemm_cpu/fp8.h"
#include "fbgemm_cpu/gemm.h"

using namespace fbgemm_cpu;

namespace {

constexpr float kOne[] = {1};
constexpr std::array<int64_t, 3> kShapes[] = {{1, 70, 33}, {2, 16, 4},  {3, 129, 7},  {4, 65, 40},
                                              {5, 3, 64},  {6, 64, 19}, {31, 81, 290}};

// AMX's edges: halves of 16 rows, pairs of panels, steps of 64 bytes, and blocks of rows.
constexpr std::array<int64_t, 3> kAmxShapes[] = {{8, 17, 64},  {16, 33, 128}, {17, 48, 65},
                                                 {33, 65, 31}, {49, 5, 200},  {305, 20, 1}};

template <class Body>
void on_each_kernel(Body body) {
  on_each_isa(body);
  on_amx_model(body);
}

// The input and the output are parts of wider matrices, whose other columns must not matter.
void integer_sums_are_exact(int64_t m, int64_t n, int64_t k, bool extreme) {
  const auto x = random_integers<uint8_t>(m * (k + 3), extreme ? 255 : 0, 255);
  const auto w = random_integers<int8_t>(n * k, -128, extreme ? -128 : 127);
  const auto zeros = random_integers<int32_t>(n, extreme ? 127 : -128, 127);
  const auto bias = random_integers<int32_t>(n, -999, 999);
  const int32_t zero = extreme ? 0 : 99;
  const auto packed = PackedWeights::from_codes({w.data(), n, k}, {kOne, zeros});
  std::vector<int64_t> expected(m * (n + 1), -7);
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      int64_t& sum = expected[i * (n + 1) + j] = bias[j];
      for (int64_t l = 0; l < k; ++l)
        sum += (x[i * (k + 3) + l] - zero) * (w[j * k + l] - zeros[j]);
    }
  }
  on_each_kernel([&] {
    std::vector<int32_t> sums(expected.size(), -7);
    gemm({x.data(), m, k, k + 3}, packed, {sums.data(), m, n, n + 1},
         {.input = {1, zero}, .integer_bias = bias});
    CHECK(std::equal(sums.begin(), sums.end(), expected.begin()));
  });
}

// Operands are below 1 in size, and each product's are off by `error` together.
void check_product(const std::vector<float>& x, const std::vector<float>& w,
                   const std::vector<float>& result, int64_t n, int64_t k, double error) {
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    double sum = 0, size = 0;
    for (int64_t l = 0; l < k; ++l) {
      sum += double{x[i / n * k + l]} * w[i % n * k + l];
      size += std::abs(x[i / n * k + l]);
    }
    CHECK(std::abs(result[i] - sum) <= k * error + size * (k + 3) * 0x1p-23);
  }
}

void float_products_are_close(int64_t m, int64_t n, int64_t k, WeightFormat format, double step) {
  const auto x = random_floats(m * k), w = random_floats(n * k);
  limit_isa(Isa::portable);
  const auto packed = PackedWeights::from_floats({w.data(), n, k}, {format});
  // The identity matrix reads the rounded weights back.
  std::vector<float> identity(k * k), transposed(k * n), rounded(n * k), result(m * n);
  for (int64_t i = 0; i < k; ++i) identity[i * k + i] = 1;
  gemm({identity.data(), k, k}, packed, {transposed.data(), k, n});
  for (int64_t i = 0; i < n * k; ++i) {
    rounded[i] = transposed[i % k * n + i / k];
    CHECK(std::abs(rounded[i] - w[i]) <= step / 2 * 1.01);
  }
  on_each_kernel([&] {
    const auto again = PackedWeights::from_floats({w.data(), n, k}, {format});
    CHECK(std::equal(again.bytes().begin(), again.bytes().end(), packed.bytes().begin()));
    gemm({x.data(), m, k}, packed, {result.data(), m, n});
    check_product(x, rounded, result, n, k, 0);
    if (format != WeightFormat::int8) return;
    gemm({x.data(), m, k}, packed, {result.data(), m, n}, {.dynamic = true});
    check_product(x, rounded, result, n, k, 1.0 / 255);
  });
}

void bf16_arithmetic_rounds_only_the_operands(int64_t m, int64_t n, int64_t k) {
  const auto rounded = [](std::vector<float> values) {
    for (float& x : values) {
      const uint32_t bits = std::bit_cast<uint32_t>(x);
      x = std::bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    }
    return values;
  };
  const auto x = random_floats(m * k), w = random_floats(n * k);
  const auto packed = PackedWeights::from_floats({w.data(), n, k}, {WeightFormat::bf16});
  on_each_kernel([&] {
    std::vector<float> result(m * n), alone(n);
    gemm({x.data(), m, k}, packed, {result.data(), m, n}, {.dynamic = true});
    check_product(rounded(x), rounded(w), result, n, k, 0);
    gemm({&x[(m - 1) * k], 1, k}, packed, {alone.data(), 1, n}, {.dynamic = true});
    CHECK(std::equal(alone.begin(), alone.end(), result.end() - n));
  });
}

void amx_wastes_no_multiplication() {
  const std::vector<float> x(40 * 64), w(32 * 64);
  std::vector<float> result(40 * 32);
  for (const WeightFormat format : {WeightFormat::int8, WeightFormat::bf16}) {
    const auto packed = PackedWeights::from_floats({w.data(), 32, 64}, {format});
    amx_state.multiplications = 0;
    on_amx_model(
        [&] { gemm({x.data(), 40, 64}, packed, {result.data(), 40, 32}, {.dynamic = true}); });
    CHECK(amx_state.multiplications == 3 * 2 * (format == WeightFormat::int8 ? 1 : 2));
  }
}

void fp8_products_are_close(int64_t m, int64_t n, int64_t k) {
  auto x = random_floats(m * k), w = random_floats(n * k);
  std::vector<Float8E4M3> x_codes(m * k), w_codes(n * k);
  std::vector<float> x_scales(m), w_scales(n), result(m * n);
  quantize_fp8_rows({x.data(), m, k}, {x_codes.data(), m, k}, x_scales);
  quantize_fp8_rows({w.data(), n, k}, {w_codes.data(), n, k}, w_scales);
  dequantize({x_codes.data(), m, k}, {x_scales}, {x.data(), m, k});
  dequantize({w_codes.data(), n, k}, {w_scales}, {w.data(), n, k});
  on_each_kernel([&] {
    gemm_fp8({{x_codes.data(), m, k}, x_scales}, {{w_codes.data(), n, k}, w_scales},
             {result.data(), m, n});
    check_product(x, w, result, n, k, 0);
  });
}

void convolutions_are_exact(int64_t groups, int64_t inputs, int64_t outputs) {
  const ConvShape shape = {1, {4, 5}, groups * inputs, {3, 3}, {1, 1}, {1, 1}, {1, 1}, groups};
  const int64_t n = groups * outputs, k = 9 * inputs;
  const auto x = random_integers<uint8_t>(20 * shape.channels, 0, 255);
  const auto w = random_integers<int8_t>(n * k, -128, 127);
  std::vector<int32_t> expected(20 * n), sums(20 * n);
  for (int64_t i = 0; i < 20 * n; ++i) {
    for (int64_t l = 0; l < k; ++l) {
      const int64_t row = i / n / 5 + l / inputs / 3 - 1, column = i / n % 5 + l / inputs % 3 - 1;
      if (row < 0 || row >= 4 || column < 0 || column >= 5) continue;
      const int64_t channel = i % n / outputs * inputs + l % inputs;
      expected[i] += (x[(row * 5 + column) * shape.channels + channel] - 50) * w[i % n * k + l];
    }
  }
  const auto packed = PackedWeights::from_codes({w.data(), n, k}, {kOne});
  on_each_kernel([&] {
    conv2d(x.data(), shape, packed, {sums.data(), 20, n}, {.input = {1, 50}});
    CHECK(sums == expected);
  });
}

void bad_input_is_refused() {
  std::vector<float> floats(8, 1);
  std::vector<int8_t> w(65794);
  std::vector<uint8_t> x(65794);
  const auto packed = PackedWeights::from_floats({floats.data(), 2, 4});
  const ConstMatrix input(x.data(), 1, 4);
  const Matrix output(floats.data(), 1, 2);
  CHECK(refuses("input has 3 columns", [&] { gemm({x.data(), 1, 3}, packed, output); }));
  CHECK(refuses("output must have shape [1, 2]", [&] { gemm(input, packed, {x.data(), 2, 2}); }));
  CHECK(refuses("stride of 3", [&] { gemm({x.data(), 1, 4, 3}, packed, output); }));
  CHECK(refuses("null", [&] { gemm({static_cast<float*>(nullptr), 1, 4}, packed, output); }));
  CHECK(refuses("bias must have 2", [&] { gemm(input, packed, output, {.bias = floats}); }));
  for (const float scale : {0.0f, -1.0f, NAN, INFINITY}) {
    CHECK(refuses("finite and positive", [&] { gemm(input, packed, output, {.input = {scale}}); }));
  }
  const auto wide = PackedWeights::from_codes({w.data(), 1, 65794}, {kOne});
  CHECK(refuses("overflow", [&] { gemm({x.data(), 1, 65794}, wide, {floats.data(), 1, 1}); }));

  std::vector<uint8_t> bytes(packed.bytes().begin(), packed.bytes().end());
  CHECK(PackedWeights::load(bytes).shape().inputs == 4);
  for (size_t i = 0; i < bytes.size(); ++i) {
    CHECK(refuses("damaged", [&] { PackedWeights::view({bytes.data(), i}); }));
    bytes[i] ^= 0x40;
    CHECK(refuses("packed weights", [&] { PackedWeights::load(bytes); }));
    bytes[i] ^= 0x40;
  }
}

// The checksum covers every byte, so this ties other processors to what x86 packs and stores.
void packing_gives_the_stored_bytes() {
  std::vector<float> w(19 * 41);
  for (size_t i = 0; i < w.size(); ++i) w[i] = (static_cast<int>(i * 37 % 101) - 50) / 16.0f;
  constexpr uint32_t kChecksums[] = {0x653f3353, 0x3567ec4f, 0x65a24c36, 0x2bf7fc6a};
  for (int format = 0; format < 4; ++format) {
    const auto packed = PackedWeights::from_floats({w.data(), 19, 41}, {WeightFormat{format}});
    CHECK(std::memcmp(&packed.bytes()[12], &kChecksums[format], 4) == 0);
  }
}

}  // namespace

int main() {
  for (const auto& [m, n, k] : kShapes) {
    integer_sums_are_exact(m, n, k, false);
    float_products_are_close(m, n, k, WeightFormat::int8, 1.0 / 127);
    float_products_are_close(m, n, k, WeightFormat::int4, 2.0 / 15);
    float_products_are_close(m, n, k, WeightFormat::fp16, 0x1p-11);
    float_products_are_close(m, n, k, WeightFormat::bf16, 0x1p-8);
    bf16_arithmetic_rounds_only_the_operands(m, n, k);
    fp8_products_are_close(m, n, k);
  }
  for (const auto& [m, n, k] : kAmxShapes) {
    integer_sums_are_exact(m, n, k, false);
    bf16_arithmetic_rounds_only_the_operands(m, n, k);
  }
  amx_wastes_no_multiplication();
  integer_sums_are_exact(2, 3, 33025, true);
  convolutions_are_exact(1, 3, 20);
  convolutions_are_exact(4, 2, 4);
  convolutions_are_exact(2, 5, 19);
  convolutions_are_exact(75, 1, 1);
  bad_input_is_refused();
  packing_gives_the_stored_bytes();
  report();
}
