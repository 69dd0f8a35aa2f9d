// Shares the heads and sequences among threads.
#include "jagged/attention.h"

#include "jagged/segments.h"
#include "sparse/segments.h"

namespace fbgemm_cpu {
namespace {

class Sequences : public Segments {
 public:
  Sequences(const Attention& attention, const AttentionOperands& inputs)
      : Segments(attention.offsets, attention.limit, inputs.keys.first.rows, "k"),
        attention_(attention),
        inputs_(inputs),
        buckets_(attention) {}

  Sequence at(int64_t i, int64_t head) const {
    return {attention_, inputs_, buckets_, i, head, start(i), length(i)};
  }

  double bytes(int64_t i) const {
    const int64_t columns = inputs_.queries.first.columns + inputs_.values.first.columns;
    return product_bytes(at(i, 0).queries(), columns + 16, length(i));
  }

  // An output's heads lie side by side.
  void zero_uncovered(const PerHead& output) const {
    View rows = output.first;
    rows.columns *= attention_.heads;
    zero_the_rest(rows);
  }

 private:
  const Attention& attention_;
  const AttentionOperands& inputs_;
  const TimeBuckets buckets_;
};

// Adds up the groups' sums for each head, which start `stride` apart.
void store_bias_sums(const double* sums, int64_t groups, int64_t stride, const View& grad) {
  for (int64_t i = 0; i < grad.rows * grad.columns; ++i) {
    const double* first = sums + i / grad.columns * stride + i % grad.columns;
    double total = 0;
    for (int64_t group = 0; group < groups; ++group) total += first[group * grad.rows * stride];
    if (grad.type == NumberType::fp64) {
      static_cast<double*>(grad.data)[i] = total;
    } else {
      static_cast<float*>(grad.data)[i] = total;
    }
  }
}

}  // namespace

TimeBuckets::TimeBuckets(const Attention& attention) : boundaries_(attention.bias.by_time.columns) {
  const int64_t count = attention.bias.by_time.columns - 1;
  if (count < 0) return;
  require(count < INT32_MAX, "there are ", count, " time_boundaries, but may be ", INT32_MAX - 1);
  if (count > 0) require_rising({attention.time_boundaries, count}, "time_boundaries");
  *std::copy_n(attention.time_boundaries, count, boundaries_.data()) = UINT64_MAX;
  uint32_t bucket = 0;
  for (uint64_t slot = 0; slot < kSlots; ++slot) {
    const uint64_t nearest = std::bit_cast<double>((slot + kSlotOfOne) << kDroppedBits) - 1;
    while (nearest >= boundaries_[bucket]) ++bucket;
    least_[slot] = bucket;
  }
}

void attend(const Attention& attention, const AttentionOperands& inputs, PerHead output) {
  const Sequences sequences(attention, inputs);
  const int64_t heads = attention.heads;
  if (output.first.rows == 0 || output.first.columns == 0 || heads == 0) return;
  if (!attention.pools) sequences.zero_uncovered(output);
  const auto measure = [&](int64_t i) {
    return Work{sequences.at(i / heads, 0).queries(), sequences.bytes(i / heads)};
  };
  const auto body = [&](int64_t i, int64_t first, int64_t count) {
    const Sequence sequence = sequences.at(i / heads, i % heads);
    if (sequence.length == 0) return zero(sequence.by_query(output).row_range(first, count));
    FBGEMM_DISPATCH(attend_sequence)(sequence, first, count, sequence.by_query(output));
  };
  parallel_segments(sequences.count() * heads, kBlockQueries, measure, body);
}

void attend_backward(const Attention& attention, const AttentionOperands& inputs,
                     PerHead grad_output, const AttentionOperands& grads,
                     AttentionBias bias_grads) {
  const Sequences sequences(attention, inputs);
  const int64_t heads = attention.heads, count = sequences.count();
  const bool is_empty =
      grad_output.first.rows == 0 || grad_output.first.columns + grads.keys.first.columns == 0;
  if (is_empty && !attention.pools) {
    return zero(bias_grads.by_position), zero(bias_grads.by_time);
  }
  if (heads == 0) return;
  if (!attention.pools) sequences.zero_uncovered(grads.queries);
  sequences.zero_uncovered(grads.keys), sequences.zero_uncovered(grads.values);

  // Every query adds to every key's gradient, so one thread takes a whole sequence. The sequences
  // form groups of equal work, each with its own sums for the bias, whatever the threads.
  constexpr int64_t kTasks = 256;
  Scratch<double> before(count + 1);
  double total = before[0] = 0;
  for (int64_t i = 0; i < count; ++i) before[i + 1] = total += sequences.bytes(i) + 1;
  const int64_t groups = std::min(divide_up(kTasks, heads), count);
  const auto start_of = [&](int64_t group) {
    const double done = group < groups ? total * group / groups : total;
    return std::lower_bound(&before[0], &before[count], done) - &before[0];
  };
  const int64_t positions = bias_grads.by_position.columns;
  const int64_t width = positions + bias_grads.by_time.columns;
  Scratch<double> sums(groups * heads * width);
  parallel_tasks(
      groups * heads, total * heads < kTaskBytes ? 1 : thread_count(), [&](int64_t task) {
        std::fill_n(&sums[task * width], width, 0.0);
        for (int64_t i = start_of(task / heads), end = start_of(task / heads + 1); i < end; ++i) {
          const Sequence sequence = sequences.at(i, task % heads);
          const View pairs = attention.pools ? sequence.by_query(bias_grads.by_pair) : View{};
          const int64_t reached = std::min(sequence.length, pairs.rows);
          zero(pairs.row_range(reached, pairs.rows - reached));
          if (sequence.length == 0) {
            zero(sequence.by_query(grads.queries));
            continue;
          }
          FBGEMM_DISPATCH(attend_sequence_backward)
          (sequence, sequence.by_query(grad_output), grads, &sums[task * width],
           pairs.row_range(0, reached));
        }
      });
  store_bias_sums(sums.data(), groups, width, bias_grads.by_position);
  store_bias_sums(sums.data() + positions, groups, width, bias_grads.by_time);
}

}  // namespace fbgemm_cpu
