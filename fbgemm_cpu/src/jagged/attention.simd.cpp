// Scores are kept for one block of queries at a time, and the backward pass computes them again.
// They have a row for each key, so that a softmax runs down the columns, and never across lanes.
#include "jagged/attention.h"

#include <cmath>
#include <functional>

#include "simd/functions.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// FP64 takes the same code, one number at a time.
template <class T>
using Vector = std::conditional_t<std::is_same_v<T, float>, Floats, double>;
template <class T>
constexpr int kStep = sizeof(Vector<T>) / sizeof(T);

template <class T>
FBGEMM_INLINE Vector<T> get(const T* from) {
  return read<Vector<T>>(from);
}

using functions::exp, functions::sigmoid;
FBGEMM_INLINE double exp(double x) { return std::exp(x); }
FBGEMM_INLINE double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Scratch whose rows are whole vectors, which spares the products all masked stores.
template <class T>
class Padded : public View {
 public:
  // Uses the memory at `borrowed`, if there is any.
  Padded(int64_t height, int64_t width, void* borrowed = nullptr)
      : View{borrowed, kType, height, divide_up(width, kStep<T>) * kStep<T>},
        memory_(borrowed ? 0 : rows * columns) {
    if (!borrowed) data = memory_.data();
  }

  // `source` itself if it is laid out so, and else a copy.
  explicit Padded(const View& source) : Padded(source.rows, source.columns, memory_of(source)) {
    if (data != source.data) fill(source, 1);
  }

  // Null unless `view` is laid out so.
  static void* memory_of(const View& view) {
    const bool is_dense = !view.strided && view.row_stride == view.columns;
    return view.type == kType && is_dense && view.columns % kStep<T> == 0 ? view.data : nullptr;
  }

  // `source` times `scale`, and zeros around it.
  Padded(const View& source, T scale, int64_t height) : Padded(height, source.columns) {
    fill(source, scale);
  }

  void fill(const View& given, T scale) {
    const Staged source(given, true);
    with_elements(source.load(), [&](const auto* from) {
      for (int64_t i = 0; i < source.rows; ++i, from += source.row_stride) {
        T* to = row(i);
        if constexpr (sizeof(T) == 8) {
          for (int64_t j = 0; j < source.columns; ++j) to[j] = from[j] * scale;
        } else {
          for_each_vector(source.columns, [=](int64_t j, auto lanes) FBGEMM_INLINE_LAMBDA {
            store(to + j, load(from + j, lanes) * scale);
          });
        }
      }
    });
    std::fill(row(source.rows), row(rows), 0);
  }

  // Writes row i times factor(i) to each row of `target`.
  template <class Factor>
  void copy_to(const View& target, Factor factor) const {
    with_elements(target, [&](auto* to) {
      for (int64_t i = 0; i < target.rows; ++i, to += target.row_stride) {
        const T *from = row(i), scale = factor(i);
        if constexpr (sizeof(T) == 8) {
          for (int64_t j = 0; j < target.columns; ++j) to[j] = from[j] * scale;
        } else {
          for_each_vector(target.columns, [=](int64_t j, auto lanes) FBGEMM_INLINE_LAMBDA {
            store(to + j, load(from + j) * scale, lanes);
          });
        }
      }
    });
  }

  T* row(int64_t i) const { return static_cast<T*>(data) + i * row_stride; }

  // Calls body(position, column) for each vector.
  template <class Body>
  FBGEMM_INLINE void each(Body body) const {
    const int64_t width = columns, size = rows * width;
    for (int64_t start = 0; start < size; start += width) {
      for (int64_t column = 0; column < width; column += kStep<T>) body(start + column, column);
    }
  }

  // Combines each column's term(position, column), by `op`, into `totals`. Taking a few rows at a
  // time keeps those in a register, and the rounding error of a long sum small.
  template <class Op, class Term>
  FBGEMM_INLINE void fold(T* totals, T neutral, Op op, Term term) const {
    const int64_t width = columns, size = rows * width;
    std::fill_n(totals, width, neutral);
    for (int64_t start = 0; start < size; start += 16 * width) {
      const int64_t end = std::min(size, start + 16 * width);
      for (int64_t column = 0; column < width; column += kStep<T>) {
        Vector<T> part = neutral - Vector<T>{};
        for (int64_t at = start + column; at < end; at += width) part = op(part, term(at, column));
        write(totals + column, op(get(totals + column), part));
      }
    }
  }

 private:
  static constexpr NumberType kType = sizeof(T) == 4 ? NumberType::fp32 : NumberType::fp64;

  template <class Body>
  FBGEMM_INLINE static void with_elements(const View& view, Body body) {
    if constexpr (sizeof(T) == 8) {
      body(static_cast<double*>(view.data));
    } else {
      visit(static_cast<FloatType>(view.type), view.data, body);
    }
  }

  Scratch<T> memory_;
};

// The queries [first, first + count), and the keys [0, keys) that they may see.
struct Block {
  Block(const Sequence& sequence, int64_t begin) : first(begin) {
    // A narrow block wastes less beyond the diagonal, and a wide one reads the keys less often.
    const bool is_causal = sequence.attention.mask == AttentionMask::causal;
    const int64_t most = is_causal && first < 4 * kBlockQueries ? kBlockQueries / 2 : kBlockQueries;
    count = std::min(most, sequence.queries() - first);
    keys = is_causal ? first + count : sequence.length;
  }

  int64_t first, count, keys;
};

// The bias of one head and sequence, and the sums of its gradient.
template <class T>
class Bias {
 public:
  explicit Bias(const Sequence& sequence)
      : sequence_(sequence),
        positions_(sequence.attention.bias.by_position.columns),
        times_(sequence.attention.bias.by_time.columns),
        distances_(positions_ ? 2 * sequence.length - 1 : 0),
        by_distance_(distances_) {
    const T* by_position = own_row(sequence.attention.bias.by_position);
    for (int64_t d = 0; d < distances_; ++d) by_distance_[d] = by_position[position_of(d)];
  }

  int64_t room_for_buckets(const Block& block) const {
    return times_ ? block.keys * block.count : 0;
  }

  void add_to(const Padded<T>& scores, const Block& block, uint32_t* __restrict buckets) const {
    const Attention& attention = sequence_.attention;
    const int64_t count = block.count;
    if (attention.pools) {
      const View all = sequence_.by_query(attention.bias.by_pair).column_range(block.first, count);
      const int64_t keys = std::min(block.keys, all.rows);
      const Padded<T> terms(all.row_range(0, keys));
      return terms.each([x = scores.row(0), y = terms.row(0)](int64_t at, int64_t) {
        write(x + at, get(x + at) + get(y + at));
      });
    }
    for (int64_t key = 0; key < block.keys && positions_; ++key) {
      T* __restrict row = scores.row(key);
      const T* terms = &by_distance_[distance_of(block, key)];
      for (int64_t i = 0; i < count; ++i) row[i] += terms[i];
    }
    if (!times_) return;
    const T* by_time = own_row(attention.bias.by_time);
    const int64_t* query_times = attention.query_times + sequence_.start + block.first;
    for (int64_t key = 0; key < block.keys; ++key, buckets += count) {
      T* __restrict row = scores.row(key);
      const int64_t key_time = attention.key_times[sequence_.start + key];
      for (int64_t i = 0; i < count; ++i) {
        row[i] += by_time[buckets[i] = sequence_.buckets(query_times[i], key_time)];
      }
    }
  }

  void add_gradients(const Padded<T>& grads, const Block& block, const uint32_t* buckets,
                     double* sums) const {
    const int64_t count = block.count;
    if (positions_) {
      const int64_t nearest = distance_of(block, block.keys - 1), size = block.keys + count - 1;
      const Scratch<T> diagonals(size);
      std::fill_n(diagonals.data(), size, 0);
      // Rows that are a block apart do not wait for each other's stores.
      for (int64_t start = 0; start < kBlockQueries; ++start) {
        for (int64_t key = start; key < block.keys; key += kBlockQueries) {
          T* __restrict to = &diagonals[block.keys - 1 - key];
          for (int64_t i = 0; i < count; ++i) to[i] += grads.row(key)[i];
        }
      }
      for (int64_t d = 0; d < size; ++d) sums[position_of(nearest + d)] += diagonals[d];
    }
    for (int64_t key = 0; key < block.keys && times_; ++key, buckets += count) {
      const T* row = grads.row(key);
      for (int64_t i = 0; i < count; ++i) sums[positions_ + buckets[i]] += row[i];
    }
  }

 private:
  const T* own_row(const View& bias) const {
    return static_cast<const T*>(bias.data) + sequence_.head * bias.columns;
  }

  // How far the block's first query is past a key, counted from the least possible.
  int64_t distance_of(const Block& block, int64_t key) const {
    return block.first - key + sequence_.length - 1;
  }

  int64_t position_of(int64_t distance) const {
    return std::clamp<int64_t>(positions_ / 2 + sequence_.length - 1 - distance, 0, positions_ - 1);
  }

  const Sequence& sequence_;
  const int64_t positions_, times_, distances_;
  Scratch<T> by_distance_;
};

// Overwrites the entries of the keys that a query does not see.
template <class T>
void mask(const Padded<T>& scores, const Block& block, AttentionMask kind, T value) {
  if (kind == AttentionMask::none) return;
  const bool is_causal = kind == AttentionMask::causal;
  Vector<T> lanes = {};
  if constexpr (sizeof(T) == 4) lanes = to_floats(Ints(lane_numbers()));
  for (int64_t key = is_causal ? block.first + 1 : 0; key < block.keys; ++key) {
    T *row = scores.row(key), own = key - block.first;
    for (int64_t i = 0; i < scores.columns; i += kStep<T>) {
      const Vector<T> query = lanes + T(i);
      write(row + i, (is_causal ? query < own : query > own) ? value - Vector<T>{} : get(row + i));
    }
  }
}

// A row for each key, and a column for each query. A lone query would leave most lanes idle.
void multiply_by_queries(const View& keys, const View& queries, const Block& block,
                         const View& to) {
  if (block.count > 1) return multiply(keys, queries.transposed(), to);
  zero(to);
  multiply(keys, queries.row_range(0, 1).transposed(), to.column_range(0, 1));
}

// What both passes share: a block's scaled queries, and its scores before the activation.
template <class T>
struct Scores : Padded<T> {
  Scores(const Sequence& sequence, const Block& block, const View& keys, const Bias<T>& bias)
      : Padded<T>(block.keys, block.count),
        queries(sequence.by_query(sequence.inputs.queries).row_range(block.first, block.count),
                sequence.attention.scale, this->columns),
        buckets(bias.room_for_buckets(block)) {
    multiply_by_queries(keys.row_range(0, block.keys), queries, block, *this);
    bias.add_to(*this, block, buckets.data());
    if (sequence.attention.mask != AttentionMask::causal) return;
    // Both activations, and their slopes, are 0 there.
    mask<T>(*this, block, AttentionMask::causal, sequence.attention.is_silu ? -1e30 : -INFINITY);
  }

  // Leaves the powers of a softmax, and writes what turns each column into its weights.
  void exponentiate(T* __restrict shares) const {
    alignas(64) T tops[kBlockQueries];
    T* x = this->row(0);
    // A NaN may escape the maximum, but reaches every result through the sum.
    this->fold(
        tops, -INFINITY, [](Vector<T> a, Vector<T> b) { return a > b ? a : b; },
        [=](int64_t at, int64_t) { return get(x + at); });
    this->fold(shares, 0, std::plus(), [&](int64_t at, int64_t i) FBGEMM_INLINE_LAMBDA {
      const Vector<T> power = exp(get(x + at) - get(tops + i));
      write(x + at, power);
      return power;
    });
    for (int64_t i = 0; i < this->columns; ++i) shares[i] = 1 / shares[i];
  }

  const Padded<T> queries;
  const Scratch<uint32_t> buckets;
};

template <class T>
void forward(const Sequence& sequence, int64_t first, int64_t count, const View& output) {
  const Attention& attention = sequence.attention;
  const int64_t seen = attention.mask == AttentionMask::causal ? first + count : sequence.length;
  const Padded<T> keys(sequence.of(sequence.inputs.keys).row_range(0, seen));
  const Padded<T> values(sequence.of(sequence.inputs.values).row_range(0, seen));
  const Bias<T> bias(sequence);
  for (Block block(sequence, first); block.first < first + count;
       block = {sequence, block.first + block.count}) {
    const Scores<T> weights(sequence, block, keys, bias);
    alignas(64) T shares[kBlockQueries];
    if (attention.is_silu) {
      std::fill_n(shares, block.count, 1);
      weights.each([x = weights.row(0)](int64_t at, int64_t)
                       FBGEMM_INLINE_LAMBDA { write(x + at, get(x + at) * sigmoid(get(x + at))); });
    } else {
      weights.exponentiate(shares);
    }
    if (attention.mask == AttentionMask::later_only) mask<T>(weights, block, attention.mask, 0);
    const Padded<T> sums(block.count, values.columns);
    multiply(weights.column_range(0, block.count).transposed(), values.row_range(0, block.keys),
             sums);
    sums.copy_to(output.row_range(block.first, block.count),
                 [&](int64_t i) { return shares[i] * T(attention.factor); });
  }
}

// Turns scores into weights, and the weights' gradients into those of the scores.
template <class T>
void differentiate(const Scores<T>& scores, const Padded<T>& grads, bool is_silu) {
  T *x = scores.row(0), *g = grads.row(0);
  if (is_silu) {
    return scores.each([=](int64_t at, int64_t) FBGEMM_INLINE_LAMBDA {
      const Vector<T> gate = sigmoid(get(x + at)), weight = get(x + at) * gate;
      write(x + at, weight);
      write(g + at, get(g + at) * (gate + weight * (1 - gate)));
    });
  }
  alignas(64) T shares[kBlockQueries], means[kBlockQueries];
  scores.exponentiate(shares);
  scores.fold(means, 0, std::plus(),
              [=](int64_t at, int64_t) { return get(x + at) * get(g + at); });
  for (int64_t i = 0; i < scores.columns; ++i) means[i] *= shares[i];
  scores.each([&](int64_t at, int64_t i) FBGEMM_INLINE_LAMBDA {
    const Vector<T> weight = get(x + at) * get(shares + i);
    write(x + at, weight);
    write(g + at, weight * (get(g + at) - get(means + i)));
  });
}

template <class T>
void backward(const Sequence& sequence, const View& grad_output, const AttentionOperands& results,
              double* bias_sums, const View& pair_grads) {
  const Attention& attention = sequence.attention;
  const bool masks_late = attention.mask == AttentionMask::later_only;
  const int64_t length = sequence.length;
  const Padded<T> keys(sequence.of(sequence.inputs.keys));
  const Padded<T> values(sequence.of(sequence.inputs.values));
  const View to_keys = sequence.of(results.keys), to_values = sequence.of(results.values);
  const Padded<T> grad_keys(length, keys.columns, Padded<T>::memory_of(to_keys));
  const Padded<T> grad_values(length, values.columns, Padded<T>::memory_of(to_values));
  // Otherwise the first block reaches every key, and starts the sums.
  const bool starts_at_zero = attention.mask == AttentionMask::causal || sequence.queries() == 0;
  if (starts_at_zero) zero(grad_keys), zero(grad_values);
  const Bias<T> bias(sequence);
  const auto one = [](int64_t) { return T(1); };
  for (Block block(sequence, 0); block.first < sequence.queries();
       block = {sequence, block.first + block.count}) {
    const int64_t first = block.first, count = block.count, seen = block.keys;
    const Scores<T> weights(sequence, block, keys, bias);
    const Padded<T> grad(grad_output.row_range(first, count), attention.factor, weights.columns);
    const Padded<T> grad_scores(seen, count), grad_queries(count, keys.columns);
    multiply_by_queries(values.row_range(0, seen), grad, block, grad_scores);
    if (masks_late) mask<T>(grad_scores, block, attention.mask, 0);
    differentiate(weights, grad_scores, attention.is_silu);
    if (masks_late) mask<T>(weights, block, attention.mask, 0);
    bias.add_gradients(grad_scores, block, weights.buckets.data(), bias_sums);
    if (attention.pools) grad_scores.copy_to(pair_grads.column_range(first, count), one);

    const Update adding = {1, starts_at_zero || first > 0};
    const View changes = grad_scores.column_range(0, count);
    multiply(weights.column_range(0, count), grad.row_range(0, count),
             grad_values.row_range(0, seen), adding);
    multiply(changes, weights.queries.row_range(0, count), grad_keys.row_range(0, seen), adding);
    multiply(changes.transposed(), keys.row_range(0, seen), grad_queries);
    grad_queries.copy_to(sequence.by_query(results.queries).row_range(first, count),
                         [&](int64_t) { return T(attention.scale); });
  }
  if (grad_keys.data != to_keys.data) grad_keys.copy_to(to_keys, one);
  if (grad_values.data != to_values.data) grad_values.copy_to(to_values, one);
}

}  // namespace

void attend_sequence(const Sequence& sequence, int64_t first, int64_t count, View output) {
  (output.type == NumberType::fp64 ? forward<double> : forward<float>)(sequence, first, count,
                                                                       output);
}

void attend_sequence_backward(const Sequence& sequence, View grad_output,
                              const AttentionOperands& grads, double* bias_sums, View pair_grads) {
  (grad_output.type == NumberType::fp64 ? backward<double> : backward<float>)(sequence, grad_output,
                                                                              grads, bias_sums,
                                                                              pair_grads);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA
