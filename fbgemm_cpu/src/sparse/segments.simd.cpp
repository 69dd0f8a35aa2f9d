#include "sparse/segments.h"

#include <algorithm>
#include <utility>

#include "simd/base.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

constexpr int kVectorBytes = sizeof(Words);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::type;

// Short runs are written in whole blocks, and the next run overwrites the excess: a loop that ends
// at each run's exact length would be mispredicted once a run.
constexpr int64_t kBlockBytes = 128, kTinyBlockBytes = 32;
constexpr int64_t kLongRunBytes = 1024;

// Lane i of the result is lane Pick(i) of `x`, or 0 where that is negative.
template <auto Pick, class V, size_t... Lane>
FBGEMM_INLINE V pick(V x, std::index_sequence<Lane...>) {
  constexpr int kZero = sizeof...(Lane);
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(x, V{}, (Pick(Lane) < 0 ? kZero : Pick(Lane))...);
#else
  using Index = decltype(x < x);
  return __builtin_shuffle(x, V{}, Index{(Pick(Lane) < 0 ? kZero : Pick(Lane))...});
#endif
}

template <int Shift>
constexpr int lane_below(int lane) {
  return lane - Shift;
}

template <int Lanes>
constexpr int last_lane(int) {
  return Lanes - 1;
}

template <int Lanes, int Shift = 1, class V>
FBGEMM_INLINE V scan_lanes(V x) {
  if constexpr (Shift == Lanes) {
    return x;
  } else {
    const V shifted = pick<lane_below<Shift>>(x, std::make_index_sequence<Lanes>());
    return scan_lanes<Lanes, 2 * Shift>(x + shifted);
  }
}

// Whether an addition wrapped around: the sign of its result is that of neither operand.
template <class T>
[[gnu::noinline]] bool overflowed(const T* values, int64_t size, const T* sums) {
  T bits = 0;
  for (int64_t i = 0; i < size; ++i)
    bits |= ((sums[i] - values[i]) ^ sums[i]) & (values[i] ^ sums[i]);
  return std::make_signed_t<T>(bits) < 0;
}

template <class T>
bool scan(const T* values, int64_t size, T carry, T* sums) {
  constexpr int kCount = kVectorBytes / sizeof(T);
  Vector<T> carries = Vector<T>{} + carry, signs = carries;
  int64_t i = 0;
  for (; i + kCount <= size; i += kCount) {
    const auto terms = read<Vector<T>>(values + i), local = scan_lanes<kCount>(terms);
    write(sums + i, local + carries);
    signs |= terms | (local + carries);
    carries += pick<last_lane<kCount>>(local, std::make_index_sequence<kCount>());
  }
  T sign = 0;
  for (int lane = 0; lane < kCount; ++lane) sign |= signs[lane];
  for (carry = carries[0]; i < size; ++i) {
    sums[i] = carry += values[i];
    sign |= values[i] | carry;
  }
  // Where nothing is negative, as with lengths, nothing has wrapped.
  return std::make_signed_t<T>(sign) < 0 && overflowed(values, size, sums);
}

template <class T>
void count(Runs runs, int64_t begin, int64_t end, T* output) {
  constexpr int kCount = kVectorBytes / sizeof(T), kBlock = kBlockBytes / sizeof(T);
  Vector<T> lanes = {};
  for (int lane = 0; lane < kCount; ++lane) lanes[lane] = lane;
  for_each_run(runs, begin, end, [&](int64_t run, int64_t from, int64_t to) {
    const T shift = (runs.starts ? runs.starts[run] : 0) - runs.offsets[run];
    const int64_t blocks_end = std::min(to, end - kBlock);
    for (; from < blocks_end; from += kBlock) {
      for (int i = 0; i < kBlock; i += kCount)
        write(output + (from - begin) + i, lanes + T(shift + from + i));
    }
    for (; from < to; ++from) output[from - begin] = shift + from;
  });
}

template <int BlockBytes>
void copy(Runs runs, int64_t begin, int64_t end, Items source, char* output) {
  constexpr int kStep = std::min(BlockBytes, kVectorBytes), kRunsAhead = 12;
  const int64_t bytes = source.item_bytes;
  const char* input = static_cast<const char*>(source.data);
  for_each_run(runs, begin, end, [&](int64_t run, int64_t from, int64_t to) {
    const char* later = input + runs.starts[std::min(run + kRunsAhead, runs.count - 1)] * bytes;
    for (int i = 0; i < BlockBytes; i += 64) __builtin_prefetch(later + i);
    const int64_t start = runs.starts[run] + (from - runs.offsets[run]), size = (to - from) * bytes;
    const char* in = input + start * bytes;
    char* out = output + (from - begin) * bytes;
    const int64_t room = std::min(source.size - start, end - from) * bytes;
    if (size > kLongRunBytes || size + BlockBytes > room) {
      std::memcpy(out, in, size);
      return;
    }
    for (int64_t done = 0; done < size; done += BlockBytes) {
      for (int i = 0; i < BlockBytes; i += kStep) {
        write(out + done + i, read<Vector<char, kStep>>(in + done + i));
      }
    }
  });
}

}  // namespace

void copy_part(Runs runs, int64_t begin, int64_t end, Items source, void* output) {
  const bool tiny = runs.total() * source.item_bytes < runs.count * kTinyBlockBytes * 3 / 4;
  (tiny ? copy<kTinyBlockBytes> : copy<kBlockBytes>)(runs, begin, end, source,
                                                     static_cast<char*>(output));
}

void repeat(const void* from, int64_t bytes, int64_t total, void* output) {
  char* out = static_cast<char*>(output);
  if ((bytes == 4 || bytes == 8) && total >= kVectorBytes) {
    const uint64_t word =
        bytes == 8 ? read<uint64_t>(from) : read<uint32_t>(from) * 0x1'0000'0001ull;
    const auto words = Vector<uint64_t>{} + word;
    for (int64_t done = 0; done < total - kVectorBytes; done += kVectorBytes)
      write(out + done, words);
    write(out + total - kVectorBytes, words);
  } else if (total > 0) {
    std::memcpy(out, from, bytes);
    for (int64_t done = bytes; done < total; done *= 2) {
      std::memcpy(out + done, out, std::min(done, total - done));
    }
  }
}

void count_part(Runs runs, int64_t begin, int64_t end, bool is_64_bit, void* output) {
  if (is_64_bit) return count(runs, begin, end, static_cast<uint64_t*>(output));
  count(runs, begin, end, static_cast<uint32_t*>(output));
}

bool falls_anywhere(Integers offsets) {
  return offsets.visit([&]<class T>(const T* offset) {
    using Bits = std::make_unsigned_t<T>;
    Bits signs = 0;
    for (int64_t i = 1; i < offsets.size; ++i) {
      signs |= offset[i] | (Bits(offset[i]) - Bits(offset[i - 1]));
    }
    return T(signs) < 0;
  });
}

uint64_t sum_rows(Integers values, int64_t rows, int64_t columns, int64_t* sums) {
  return values.visit([&]<class T>(const T* value) -> uint64_t {
    T bits = 0;
    for (int64_t row = 0; row < rows; ++row, value += columns) {
      uint64_t sum = 0;
      for (int64_t i = 0; i < columns; ++i) {
        sum += value[i];
        bits |= value[i];
      }
      sums[row] = sum;
    }
    return bits;
  });
}

bool scan_part(Integers values, int64_t carry, void* sums) {
  return values.visit([&]<class T>(const T* typed) {
    using Bits = std::make_unsigned_t<T>;
    return scan<Bits>(reinterpret_cast<const Bits*>(typed), values.size, carry,
                      static_cast<Bits*>(sums));
  });
}

bool narrow(Integers values, int32_t shift, int32_t* __restrict output) {
  return values.visit([&](const auto* value) {
    uint64_t bits = 0;
    for (int64_t i = 0; i < values.size; ++i) {
      output[i] = uint32_t(value[i]) + shift;
      if constexpr (sizeof *value == 8) bits |= uint64_t(value[i]) + (1u << 31);
    }
    return bits >> 32 == 0;
  });
}

template <class T>
void sum_part(Integers offsets, int64_t scale, const T* values, int64_t size, T* sums) {
  using Lane = std::conditional_t<std::is_same_v<T, int32_t>, int32_t, int64_t>;
  using Sum = std::conditional_t<std::is_integral_v<T>, std::make_unsigned_t<Lane>, double>;
  constexpr int kCount = kVectorBytes / sizeof(Sum);
  Vector<Lane> lanes = {};
  for (int lane = 0; lane < kCount; ++lane) lanes[lane] = lane;
  const auto terms = [&](int64_t i) {
    return __builtin_convertvector(read<Vector<T, kCount>>(values + i), Vector<Sum>);
  };
  for (int64_t segment = 0; segment + 1 < offsets.size; ++segment) {
    int64_t i = offsets[segment] * scale;
    const int64_t end = offsets[segment + 1] * scale;
    Vector<Sum> even = {}, odd = {};
    for (; i + 2 * kCount < end; i += 2 * kCount) even += terms(i), odd += terms(i + kCount);
    Sum sum = 0;
    if (i + 2 * kCount <= size) {
      even += lanes < Lane(end - i) ? terms(i) : 0;
      odd += lanes + kCount < Lane(end - i) ? terms(i + kCount) : 0;
    } else {
      for (; i < end; ++i) sum += values[i];
    }
    even += odd;
    sums[segment] = sum + scan_lanes<kCount>(even)[kCount - 1];
  }
}

template void sum_part(Integers, int64_t, const int32_t*, int64_t, int32_t*);
template void sum_part(Integers, int64_t, const int64_t*, int64_t, int64_t*);
template void sum_part(Integers, int64_t, const float*, int64_t, float*);
template void sum_part(Integers, int64_t, const double*, int64_t, double*);

}  // namespace fbgemm_cpu::FBGEMM_ISA
