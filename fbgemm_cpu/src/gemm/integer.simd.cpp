// uint8 × int8 → int32, exact on every instruction set.
#include "gemm/tile.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

using ShortPairs = int16_t __attribute__((vector_size(sizeof(Ints))));
using UnsignedPairs = uint16_t __attribute__((vector_size(sizeof(Ints))));

#if defined(FBGEMM_ISA_avx512) || defined(FBGEMM_ISA_avx2)
#define FBGEMM_X86_VECTORS

// Each is one statement, so that the compiler cannot reorder the sums and run out of registers.
// Zen 3 is 15% faster with multiplications side by side than in turn with their additions.
#define FBGEMM_MULTIPLY_ADD(multiply, add)                                                  \
  FBGEMM_INLINE static Ints multiply_add(Ints input, Ints weights, Ints sums) {             \
    Ints products;                                                                          \
    asm(multiply " %3, %2, %1\n\t" add " %1, %0, %0"                                        \
        : "+v"(sums), "=&v"(products)                                                       \
        : "v"(input), "v"(weights));                                                        \
    return sums;                                                                            \
  }                                                                                         \
  FBGEMM_INLINE static void multiply_add_two(Ints input, const Ints* weights, Ints* sums) { \
    Ints products;                                                                          \
    asm(multiply " %4, %3, %2\n\t" multiply " %5, %3, %3\n\t" add " %2, %0, %0\n\t" add     \
                 " %3, %1, %1"                                                              \
        : "+v"(sums[0]), "+v"(sums[1]), "=&v"(products), "+&v"(input)                       \
        : "v"(weights[0]), "v"(weights[1]));                                                \
  }

[[maybe_unused]] FBGEMM_INLINE Ints pair_products(Ints a, Ints b) {
  asm("vpmaddwd %1, %0, %0" : "+v"(a) : "v"(b));
  return a;
}
#endif

// Widens both operands to 16 bits. x86 can also multiply bytes as they are, but that saturates.
struct Widened : CodecBase<Ints, 2> {
  template <int Word>
  FBGEMM_INLINE static Ints weights(const uint8_t* line, int vector) {
    const auto pairs = UnsignedPairs(words_of(line, vector));
    return Ints(ShortPairs(Word == 0 ? pairs << 8 : pairs) >> 8);
  }

#ifdef FBGEMM_X86_VECTORS
  FBGEMM_MULTIPLY_ADD("vpmaddwd", "vpaddd")
#else
  FBGEMM_INLINE static Ints multiply_add(Ints input, Ints weights, Ints sums) {
    const Ints products = Ints(ShortPairs(input) * ShortPairs(weights));  // each fits 16 bits
    return sums + (Ints(Words(products) << 16) >> 16) + (products >> 16);
  }
#endif
};

struct Bytes : CodecBase<Ints, 1> {
  template <int>
  FBGEMM_INLINE static Ints weights(const uint8_t* line, int vector) {
    return Ints(words_of(line, vector));
  }
};

#ifdef FBGEMM_X86_VECTORS
// Two sums of 16 bits for each output.
struct ShortSums : Bytes {
  FBGEMM_MULTIPLY_ADD("vpmaddubsw", "vpaddw")
};

struct FirstShortSums {
  FBGEMM_INLINE static Ints multiply_add(Ints input, Ints weights, Ints) {
    Ints products;
    asm("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(input), "v"(weights));
    return products;
  }
};

// For weights whose headroom lets `Lines` lines be summed before the sums are widened.
template <int Lines>
struct HeadroomLoop {
  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const Tile& tile) {
    uint32_t* const out = tile.sums;
    Accumulator<ShortSums, Rows, Panels> accumulator(tile);
    accumulator.for_each_sum([=](Ints&, int r, int v) FBGEMM_INLINE_LAMBDA {
      write(out + r * kBlockColumns + v * kLanes, Ints{});
    });
    const auto add_group = [&]<int Count>() FBGEMM_INLINE_LAMBDA {
      accumulator.template add_lines<FirstShortSums>(1);
      unrolled<Count - 1>([&](int) FBGEMM_INLINE_LAMBDA { accumulator.add_lines(1); });
      accumulator.for_each_sum([=](Ints& sum, int r, int v) FBGEMM_INLINE_LAMBDA {
        // The registers are full, so the wide sums and the ones stay in memory.
        static constexpr Ints kOnes = Ints{} + 0x10001;
        using Stored [[gnu::aligned(4), gnu::may_alias]] = Ints;
        Stored* wide = reinterpret_cast<Stored*>(out + r * kBlockColumns + v * kLanes);
        asm("vpmaddwd %2, %0, %0\n\tvpaddd %1, %0, %0\n\tvmovups %0, %1"
            : "+v"(sum), "+m"(*wide)
            : "m"(kOnes));
      });
    };
    int64_t left = tile.lines;
    for (; left >= Lines; left -= Lines) add_group.template operator()<Lines>();
    for (; left > 0; --left) add_group.template operator()<1>();
  }
};
#endif

#ifdef FBGEMM_ISA_avx2
// Winograd's inner product: a·w + b·x = (a + x)(b + w) - a·b - w·x, and the last two terms are
// summed once for each row and for each output. Half of the multiplications become additions, for
// which AVX2 has more units. The weights come as widen_weights() leaves them.
template <int Rows>
void multiply_crosswise(const Tile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return multiply_crosswise<Rows - 1>(tile);
  }
  const int64_t stride = tile.input_stride, step = tile.ahead_step / 2;
  const uint8_t *ahead = tile.ahead, *excess = tile.weights + tile.panels * tile.panel_stride;
  for (int panel = 0; panel < tile.panels; ++panel, excess += kLineBytes) {
    uint32_t* const out = tile.sums + panel * kPanelColumns;
    Words sums[Rows][2];
    FBGEMM_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
      const uint32_t* own = out + i / 2 * kBlockColumns + i % 2 * kLanes;
      sums[i / 2][i % 2] = (tile.resume ? read<Words>(own) : Words{}) - words_of(excess, i % 2);
    }
    const char* input = tile.input;
    const uint8_t* line = tile.weights + panel * tile.panel_stride;
    for (const uint8_t* end = line + tile.panel_stride; line < end;
         line += 2 * kLineBytes, input += 8, ahead += step) {
      __builtin_prefetch(ahead, 0, 2);
      FBGEMM_UNROLL for (int r = 0; r < Rows; ++r) {
        Ints a = Ints{} + read<int32_t>(input + r * stride), c;
        Ints b = Ints{} + read<int32_t>(input + r * stride + 4), d;
        asm("vpaddw %8, %2, %4\n\tvpaddw %6, %3, %5\n\tvpaddw %9, %2, %2\n\tvpaddw %7, %3, %3\n\t"
            "vpmaddwd %5, %4, %4\n\tvpaddd %4, %0, %0\n\tvpmaddwd %3, %2, %2\n\tvpaddd %2, %1, %1"
            : "+x"(sums[r][0]), "+x"(sums[r][1]), "+&x"(a), "+&x"(b), "=&x"(c), "=&x"(d)
            : "x"(words_of(line, 0)), "x"(words_of(line, 1)), "x"(words_of(line, 2)),
              "x"(words_of(line, 3)));
      }
    }
    FBGEMM_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
      write(out + i / 2 * kBlockColumns + i % 2 * kLanes, sums[i / 2][i % 2]);
    }
  }
}
#endif

#ifndef FBGEMM_ISA_portable
// One instruction for four products. It is written in assembly so that this file needs no flag that
// would let the compiler use the extension elsewhere.
struct DotProduct : Bytes {
  FBGEMM_INLINE static Ints multiply_add(Ints input, Ints weights, Ints sums) {
#if defined(FBGEMM_ISA_avx512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(input), "v"(weights));
#elif defined(FBGEMM_ISA_avx2)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(input), "x"(weights));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(input), "w"(weights));
#endif
    return sums;
  }
};
#endif

}  // namespace

TileKernel integer_kernel([[maybe_unused]] int headroom, [[maybe_unused]] bool has_many_rows) {
#if defined(FBGEMM_ISA_neon)
  if (uses_extension(Extension::dot_product)) return kernel_of<DotProduct>(InputForm::signed_bytes);
#elif !defined(FBGEMM_ISA_portable)
  if (uses_extension(Extension::dot_product)) return kernel_of<DotProduct>(InputForm::bytes);
  if (headroom == 4) return kernel_of<ShortSums, kTileRows, HeadroomLoop<4> >(InputForm::bytes);
  if (headroom == 2) return kernel_of<ShortSums, kTileRows, HeadroomLoop<2> >(InputForm::bytes);
#endif
#ifdef FBGEMM_ISA_avx2
  if (has_many_rows) return {multiply_crosswise<4>, InputForm::crosswise, 4, 1};
#endif
  return kernel_of<Widened>(InputForm::shorts);
}

void widen_weights([[maybe_unused]] const Expansion& job) {
#ifdef FBGEMM_ISA_avx2
  float *to = job.to, *excess = to + job.panels * job.inputs * kPanelColumns;
  for (int panel = 0; panel < job.panels; ++panel) {
    const uint8_t* line = job.weights + panel * job.panel_stride + job.first_input / 2 * kLineBytes;
    Ints sums[2] = {};
    for (int64_t i = 0; i < job.inputs; i += 2, line += kLineBytes, to += 2 * kPanelColumns) {
      FBGEMM_UNROLL for (int v = 0; v < 2; ++v) {
        const Ints even = Widened::weights<0>(line, v), odd = Widened::weights<1>(line, v);
        write(to + v * kLanes, even);
        write(to + v * kLanes + kPanelColumns, odd);
        sums[v] += pair_products(even, odd);
      }
    }
    for (int v = 0; v < 2; ++v) write(excess + panel * kPanelColumns + v * kLanes, sums[v]);
  }
#endif
}

uint32_t sum_of_pair_products(const uint8_t* codes, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; i += 2) {
    const uint16_t pair = read<uint16_t>(codes + i);
    sum += static_cast<uint16_t>((pair & 255) * (pair >> 8));
  }
  return sum;
}

void reform_codes(const uint8_t* __restrict codes, int64_t count, InputForm form,
                  void* __restrict to) {
  auto* words = static_cast<uint32_t*>(to);
  if (form == InputForm::signed_bytes) {
    for (int64_t i = 0; i < count / 4; ++i) words[i] = read<uint32_t>(codes + 4 * i) ^ 0x80808080;
    return;
  }
  for (int64_t i = 0; i < count / 4; ++i) {
    const uint32_t four = read<uint32_t>(codes + 4 * i);
    words[2 * i] = four & 0xff00ff;
    words[2 * i + 1] = four >> 8 & 0xff00ff;
  }
}

uint32_t sum_of_codes(const uint8_t* codes, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += codes[i];
  return sum;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA
