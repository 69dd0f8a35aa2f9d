// The steps that work on the vectors of one item at a time.
#include <algorithm>
#include <utility>

#include "quantize/batches.h"
#include "serve/step.h"
#include "simd/functions.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

using serve::Kind;
using serve::Map;
using serve::Rows;
using serve::Step;

struct Item {
  FBGEMM_INLINE const float* at(int64_t place) const {
    return place < 0 ? constants + ~place : row + place;
  }

  float* row;
  const float* constants;
};

// Calls body(item, out) for each item.
template <class Body>
FBGEMM_INLINE void for_each_item(const Step& step, const Rows& rows, Body body) {
  for (int64_t i = 0; i < rows.count; ++i) {
    float* row = rows.floats + i * rows.float_stride;
    body(Item{row, rows.constants}, row + step.out);
  }
}

// For what is too rare to earn a vector version.
[[gnu::noinline]] Floats each_lane(Floats x, float (*function)(float)) {
  for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
  return x;
}

FBGEMM_INLINE Floats flag(Ints mask) { return mask ? splat(1) : Floats{}; }

FBGEMM_INLINE bool is_ordinary(Floats x) { return !any(!(x > 1e-37f && x < 1e38f)); }

template <Map Op>
FBGEMM_INLINE Floats apply(Floats a, Floats b, Floats c = Floats()) {
  switch (Op) {
    case Map::add:
      return a + b;
    case Map::multiply:
      return a * b;
    case Map::minimum:
      return a == a ? min(a, b) : a;
    case Map::maximum:
      return a == a ? max(a, b) : a;
    case Map::subtract:
      return a - b;
    case Map::divide:
      return a / b;
    case Map::power:
      for (int i = 0; i < kLanes; ++i) a[i] = std::pow(a[i], b[i]);
      return a;
    case Map::fmod:
      for (int i = 0; i < kLanes; ++i) a[i] = std::fmod(a[i], b[i]);
      return a;
    case Map::less:
      return flag(a < b);
    case Map::less_equal:
      return flag(a <= b);
    case Map::equal:
      return flag(a == b);
    case Map::multiply_add:
      return multiply_add(a, b, c);
    case Map::select:
      return a != 0 ? b : c;
    case Map::relu:
      return max(Floats{}, a);
    case Map::sigmoid:
      return functions::sigmoid(a);
    case Map::tanh:
      return functions::tanh(a);
    case Map::gelu:
      return functions::gelu(a);
    case Map::erf:
      return functions::erf(a);
    case Map::exp:
      return functions::exp(a);
    case Map::expm1:
      return each_lane(a, expm1f);
    case Map::log:
      return is_ordinary(a) ? functions::log(a) : each_lane(a, logf);
    case Map::log1p:
      // The last term gives back what rounding the sum took.
      b = 1 + a;
      return is_ordinary(b) ? functions::log(b) + (a - (b - 1)) / b : each_lane(a, log1pf);
    case Map::sqrt:
      return square_root(a);
    case Map::abs:
      return functions::abs(a);
    case Map::floor:
      return each_lane(a, floorf);
    case Map::round:
      return each_lane(a, nearbyintf);
    case Map::sin:
      return each_lane(a, sinf);
    default:
      return each_lane(a, cosf);
  }
}

// A vector, or a scalar that stands for one.
struct Operand {
  template <class Lanes>
  FBGEMM_INLINE Floats read(int64_t i, Lanes lanes) const {
    return is_scalar ? splat(*data) : select(lanes, load(data + i, lanes), splat(1));
  }

  const float* data;
  bool is_scalar;
};

template <Map Op>
void map(const Step& given, const Rows& rows) {
  const Step step = given;  // a copy, which the stores cannot alias
  constexpr int kOperands = operands_of(Op);
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (size_t v = 0; v < step.a.size(); ++v, out += step.length) {
      const Operand a = {item.at(step.a[v]), (step.depth & 1) != 0};
      const Operand b = kOperands > 1 ? Operand{item.at(step.b[v]), (step.depth & 2) != 0} : a;
      const Operand c = kOperands > 2 ? Operand{item.at(step.c[v]), (step.depth & 4) != 0} : a;
      for_each_vector(step.length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
        store(out + i, apply<Op>(a.read(i, lanes), b.read(i, lanes), c.read(i, lanes)), lanes);
      });
    }
  });
}

template <Map Op>
constexpr float kIdentity = Op == Map::add        ? 0
                            : Op == Map::multiply ? 1
                            : Op == Map::minimum  ? INFINITY
                                                  : -INFINITY;

// Combines term(i, lanes) over a whole vector.
template <Map Op, class Term>
FBGEMM_INLINE float combine(int64_t length, Term term) {
  Floats total = splat(kIdentity<Op>);
  for_each_vector(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
    total = apply<Op>(total, select(lanes, term(i, lanes), splat(kIdentity<Op>)));
  });
  return reduce(total, [](Floats a, Floats b) FBGEMM_INLINE_LAMBDA { return apply<Op>(a, b); });
}

FBGEMM_INLINE auto elements_of(const float* x) {
  return [x](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA { return load(x + i, lanes); };
}

template <Map Op>
void reduce_vectors(const Step& step, const Rows& rows) {
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (const int64_t a : step.a) *out++ = combine<Op>(step.length, elements_of(item.at(a)));
  });
}

template <Map Op, bool Weighted = false>
void fold(const Step& given, const Rows& rows) {
  const Step step = given;
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (size_t first = 0; first < step.a.size(); first += step.depth, out += step.length) {
      for_each_vector(step.length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
        Floats total = splat(kIdentity<Op>);
        for (size_t k = first; k < first + step.depth; ++k) {
          const Floats x = load(item.at(step.a[k]) + i, lanes);
          total =
              Weighted ? multiply_add(x, splat(*item.at(step.b[k])), total) : apply<Op>(total, x);
        }
        store(out + i, total, lanes);
      });
    }
  });
}

// Some groups of a mix that share their vectors, and one or two registers of each result.
template <int Groups, int Vectors, class Lanes>
FBGEMM_INLINE void mix_tile(const Step& step, Item item, int64_t first, int64_t column, Lanes lanes,
                            float* out) {
  const float* scalars[Groups];
  for (int g = 0; g < Groups; ++g) scalars[g] = item.row + step.b[first + g * step.depth];
  Floats sums[Groups][Vectors] = {};
  for (int64_t k = 0; k < step.depth; ++k) {
    const float* x = item.at(step.a[first + k]) + column;
    _Pragma("GCC unroll 8") for (int i = 0; i < Groups * Vectors; ++i) {
      Floats& sum = sums[i / Vectors][i % Vectors];
      sum =
          multiply_add(load(x + i % Vectors * kLanes, lanes), splat(scalars[i / Vectors][k]), sum);
    }
  }
  _Pragma("GCC unroll 8") for (int i = 0; i < Groups * Vectors; ++i) {
    store(out + i / Vectors * step.length + column + i % Vectors * kLanes,
          sums[i / Vectors][i % Vectors], lanes);
  }
}

// A mix that is a product of matrices, as in attention. A run's last tile overlaps the one before.
void mix_matrices(const Step& given, const Rows& rows) {
  const Step step = given;
  constexpr int kGroups = Step::kFewestSharing;
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (int64_t run = 0; run * step.depth < std::ssize(step.a); run += step.sharing) {
      for (int64_t done = 0; done < step.sharing; done += kGroups) {
        const int64_t group = run + std::min(done, step.sharing - kGroups);
        float* to = out + group * step.length;
        int64_t i = 0;
        for (; i + 2 * kLanes <= step.length; i += 2 * kLanes) {
          mix_tile<kGroups, 2>(step, item, group * step.depth, i, All{}, to);
        }
        for_each_vector(step.length - i, [&](int64_t j, auto lanes) FBGEMM_INLINE_LAMBDA {
          mix_tile<kGroups, 1>(step, item, group * step.depth, i + j, lanes, to);
        });
      }
    }
  });
}

// Four dot products side by side, each still spread over the lanes of its register.
FBGEMM_INLINE void four_dots(const float* row, const int64_t* a, const int64_t* b, int64_t length,
                             Floats* sums) {
  const auto add = [&](auto is_shared) FBGEMM_INLINE_LAMBDA {
    for_each_vector(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
      _Pragma("GCC unroll 4") for (int k = 0; k < 4; ++k) {
        const Floats x = load(row + a[is_shared ? 0 : k] + i, lanes);
        sums[k] = multiply_add(x, load(row + b[k] + i, lanes), sums[k]);
      }
    });
  };
  const bool is_shared = ((a[0] ^ a[1]) | (a[0] ^ a[2]) | (a[0] ^ a[3])) == 0;
  is_shared ? add(std::true_type()) : add(std::false_type());
}

// `Length` is the vectors', or 0 for any.
template <int Length>
void dots(const Step& step, const Rows& rows) {
  const int64_t length = Length ? Length : step.length, count = step.a.size();
  const int64_t *a = step.a.data(), *b = step.b.data();
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    int64_t done = 0;
    for (; done + kLanes <= count; done += kLanes) {
      Floats sums[kLanes] = {};
      _Pragma("GCC unroll 4") for (int k = 0; k < kLanes; k += 4) {
        four_dots(item.row, a + done + k, b + done + k, length, sums + k);
      }
      store(out + done, reduce_each(sums, [](Floats x, Floats y) { return x + y; }));
    }
    for (; done < count; ++done) {
      Floats sum = {};
      for_each_vector(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
        const float *x = item.row + a[done] + i, *y = item.row + b[done] + i;
        sum = multiply_add(load(x, lanes), load(y, lanes), sum);
      });
      out[done] = sum_of(sum);
    }
  });
}

// Writes (x - shift) * factor.
FBGEMM_INLINE void rescale(const float* x, int64_t length, float shift, float factor, float* out) {
  for_each_vector(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
    store(out + i, (load(x + i, lanes) - shift) * factor, lanes);
  });
}

void softmax(const Step& step, const Rows& rows) {
  const int64_t length = step.length;
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (const int64_t a : step.a) {
      const float* x = item.at(a);
      const float largest = combine<Map::maximum>(length, elements_of(x));
      const float sum = combine<Map::add>(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
        const Floats powers = functions::exp(load(x + i, lanes) - largest);
        store(out + i, powers, lanes);
        return powers;
      });
      rescale(out, length, 0, 1 / sum, out);
      out += length;
    }
  });
}

void normalize(const Step& step, const Rows& rows) {
  const int64_t length = step.length;
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (const int64_t a : step.a) {
      const float* x = item.at(a);
      const float mean = combine<Map::add>(length, elements_of(x)) / length;
      const float sum = combine<Map::add>(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
        const Floats deviation = load(x + i, lanes) - mean;
        return deviation * deviation;
      });
      rescale(x, length, mean, 1 / std::sqrt(sum / length + *item.at(step.b[0])), out);
      out += length;
    }
  });
}

void copy(const Step& step, const Rows& rows) {
  for_each_item(step, rows, [&](Item item, float* out) FBGEMM_INLINE_LAMBDA {
    for (size_t run = 0; run < step.a.size(); ++run) {
      const float* from = item.at(step.a[run]);
      const int64_t length = step.b[run];
      if (length == 1) {
        *out = *from;
      } else {
        for_each_vector(length, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
          store(out + i, load(from + i, lanes), lanes);
        });
      }
      out += length;
    }
  });
}

using Kernel = void (*)(const Step&, const Rows&);

template <int... Op>
Kernel map_kernel(int64_t op, std::integer_sequence<int, Op...>) {
  static constexpr Kernel kKernels[] = {map<Map(Op)>...};
  return kKernels[op];
}

Kernel kernel_for(const Step& step) {
  using enum Map;
  static constexpr Kernel kReducers[] = {reduce_vectors<add>, reduce_vectors<multiply>,
                                         reduce_vectors<minimum>, reduce_vectors<maximum>};
  static constexpr Kernel kFolders[] = {fold<add>, fold<multiply>, fold<minimum>, fold<maximum>};
  const int64_t n = step.length;
  switch (step.kind) {
    case Kind::map:
      return map_kernel(step.op, std::make_integer_sequence<int, int(end)>());
    case Kind::reduce:
      return kReducers[step.op];
    case Kind::fold:
      return kFolders[step.op];
    case Kind::mix:
      return step.sharing ? mix_matrices : fold<add, true>;
    case Kind::dots:
      return n == 16 ? dots<16> : n == 32 ? dots<32> : n == 64 ? dots<64> : dots<0>;
    case Kind::softmax:
      return softmax;
    case Kind::normalize:
      return normalize;
    default:
      return copy;
  }
}

}  // namespace

void run_vector_step(const Step& step, const Rows& rows) { kernel_for(step)(step, rows); }

void multiply_vectors(const float* a, const float* b, int64_t length, float* out) {
  for_each_vector(length, [=](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
    store(out + i, load(a + i, lanes) * load(b + i, lanes), lanes);
  });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA
