// One sample at a time, so that its vectors and their products never leave the first-level cache.
#include <vector>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/interaction.h"
#include "interaction/rows.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// Where a pair's product lies in the V × V matrix, and where its mirror image does.
struct Places {
  int32_t own, mirrored;
};

std::vector<Places> places_of(Integers pairs, int64_t count) {
  require(count < 1 << 15, "a sample has ", count, " vectors, but the limit is 32767");
  std::vector<Places> places(pairs.size);
  for (int64_t i = 0; i < pairs.size; ++i) {
    const int64_t pair = pairs[i];
    require(0 <= pair && pair < count * count, "pairs[", i, "] is ", pair, ", outside [0, ",
            count * count, ")");
    places[i] = {int32_t(pair), int32_t(pair % count * count + pair / count)};
  }
  return places;
}

class VectorReader {
 public:
  explicit VectorReader(const Vectors& vectors)
      : vectors_(vectors), dense_(vectors.dense), features_(vectors.features) {}

  // Also asks for the next sample, since the processor's prefetcher stops during the arithmetic.
  template <class Real>
  void read(int64_t sample, Real* to) {
    const View& all = vectors_.features;
    read_run(dense_(sample, 0, vectors_.dense.columns), to);
    read_run(features_(sample, 0, all.columns), to + vectors_.dense.columns);
    if (sample + 1 == all.rows || all.strided) return;
    const auto* next = static_cast<const char*>(all.row_range(sample + 1, 1).data);
    for (int64_t i = 0; i < all.columns * size_of(all.type); i += 64)
      __builtin_prefetch(next + i, 0, 2);
  }

 private:
  const Vectors& vectors_;
  RunReader dense_, features_;
};

int64_t cost_of(const Vectors& vectors) {
  return vectors.count * vectors.dim * (4 + vectors.count / 8);
}

}  // namespace

void dot_interaction(const Vectors& vectors, Integers pairs, View output) {
  const int64_t count = vectors.count, dim = vectors.dim, kept = vectors.dense.columns;
  const std::vector<Places> places = places_of(pairs, count);
  with_arithmetic_of(output.type, [&]<class Real>(Real) {
    parallel_ranges(output.rows, cost_of(vectors), [&](int64_t begin, int64_t end) {
      const Scratch<Real> stacked(count * dim), products(count * count), results(output.columns);
      const View all = {stacked.data(), kTypeOf<Real>, count, dim};
      VectorReader reader(vectors);
      for (int64_t sample = begin; sample < end; ++sample) {
        reader.read(sample, stacked.data());
        multiply(all, all.transposed(), {products.data(), kTypeOf<Real>, count, count});
        Real* next = std::copy_n(stacked.data(), kept, results.data());
        for (const Places pair : places) *next++ = products[pair.own];
        write_run(results.data(), output.row_range(sample, 1));
      }
    });
  });
}

void dot_interaction_backward(View grad_output, const Vectors& vectors, Integers pairs,
                              const Vectors& grads) {
  const int64_t count = vectors.count, dim = vectors.dim, kept = vectors.dense.columns;
  const std::vector<Places> places = places_of(pairs, count);
  with_arithmetic_of(grad_output.type, [&]<class Real>(Real) {
    parallel_ranges(grad_output.rows, cost_of(vectors), [&](int64_t begin, int64_t end) {
      const Scratch<Real> stacked(count * dim), sums(count * dim), factors(count * count);
      const Scratch<Real> spare(grad_output.columns);
      VectorReader reader(vectors);
      RunReader gradients(grad_output);
      for (int64_t sample = begin; sample < end; ++sample) {
        reader.read(sample, stacked.data());
        const Real* given = widened_run(gradients(sample, 0, grad_output.columns), spare.data());
        // A pair's gradient reaches both of its vectors, so one symmetric matrix serves for both.
        std::fill_n(factors.data(), count * count, Real{});
        const Real* next = given + kept;
        for (const Places pair : places) {
          const Real term = *next++;
          factors[pair.own] += term;
          factors[pair.mirrored] += term;
        }
        const View square = {factors.data(), kTypeOf<Real>, count, count};
        const View all = {stacked.data(), kTypeOf<Real>, count, dim};
        const View to_features = grads.features.row_range(sample, 1);
        const int64_t first = kept > 0, rest = count - first;
        multiply(square.row_range(0, first), all, {sums.data(), kTypeOf<Real>, first, dim});
        multiply(square.row_range(first, rest), all,
                 {place_of(to_features, sums.data() + kept), kTypeOf<Real>, rest, dim});
        for (int64_t i = 0; i < kept; ++i) sums[i] += given[i];
        write_run(sums.data(), grads.dense.row_range(sample, 1));
        narrow_run(sums.data() + kept, to_features);
      }
    });
  });
}

}  // namespace fbgemm_cpu
