// Cuts a request into blocks of items, and takes each block through all of the steps.
#include "serve/request.h"

#include <chrono>

#include "runtime/one_thread.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu::serve {
namespace {

// Less work than this does not pay for waking a second thread.
constexpr double kSharedNanoseconds = 20000;
// Weights up to this size stay in a core's own cache from one block to the next.
constexpr double kNearWeightBytes = 1 << 20;
// A block's rows stay there too, unless more of them are needed to pay for fetching the weights.
constexpr int64_t kBlockBytes = 384 << 10, kMostBlockBytes = 8 << 20;
constexpr int64_t kFarBlockItems = 96, kFewestFarItems = 24;
// A run of vector steps goes through a few items at a time, so that its results stay in L1.
constexpr int64_t kChainFloats = 2048;

bool is_vector_step(const Step& step) {
  return step.kind >= Kind::copy && step.kind <= Kind::normalize;
}

void run_chain(std::span<const Step> chain, const Rows& rows) {
  const auto run = FBGEMM_DISPATCH(run_vector_step);
  int64_t widest = 1;
  for (const Step& step : chain) widest = std::max(widest, std::ssize(step.a) * step.length);
  const int64_t together = chain.size() == 1 ? rows.count : divide_up(kChainFloats, widest);
  Rows few = rows;
  for (int64_t item = 0; item < rows.count; item += together) {
    few.floats = rows.floats + item * rows.float_stride;
    few.count = std::min(together, rows.count - item);
    for (const Step& step : chain) run(step, few);
  }
}

void run_block(Request& request, int64_t first, int64_t count) {
  using Clock = std::chrono::steady_clock;
  const Plan& plan = request.plan;
  // An odd number of cache lines, so that the items' rows do not evict each other.
  const int64_t stride = (divide_up(plan.float_width, 16) | 1) * 16;
  const Scratch<float> floats(count * stride);
  const Scratch<int64_t> integers(count * plan.integer_width);
  const Rows rows = {floats.data(),
                     integers.data(),
                     stride,
                     plan.integer_width,
                     first,
                     count,
                     plan.constants.data(),
                     plan.integer_constants.data()};
  const bool is_timed = !request.seconds.empty();
  for (size_t i = 0, end = 1; i < plan.steps.size(); i = end++) {
    const Step& step = plan.steps[i];
    const Clock::time_point start = is_timed ? Clock::now() : Clock::time_point();
    if (step.kind == Kind::linear) {
      run_layer(plan.layers[step.op], step, rows);
    } else if (step.kind == Kind::lookup) {
      run_lookups(request, std::span(plan.lookups).subspan(step.op, step.length), rows);
    } else if (is_vector_step(step)) {
      while (!is_timed && end < plan.steps.size() && is_vector_step(plan.steps[end])) ++end;
      run_chain({&step, end - i}, rows);
    } else {
      run_scalar_step(request, step, rows);
    }
    if (is_timed) {
      const std::chrono::duration<double> taken = Clock::now() - start;
      const std::lock_guard lock(request.mutex);
      request.seconds[i] += taken.count();
    }
  }
}

void run_blocks(Request& request, double ids) {
  const Plan& plan = request.plan;
  const int64_t items = request.items;
  // Weights arrive at about 64 bytes a nanosecond, however few items there are.
  const double nanoseconds =
      items * plan.nanoseconds_per_item + ids * plan.nanoseconds_per_id + plan.weight_bytes / 128;
  const int threads = nanoseconds < kSharedNanoseconds ? 1 : thread_count();
  const bool are_near = plan.weight_bytes <= kNearWeightBytes;
  const int64_t item_bytes = 4 * plan.float_width + 8 * plan.integer_width + 1;
  const int64_t most = std::min(std::max(kBlockBytes / item_bytes, are_near ? 24 : kFarBlockItems),
                                divide_up(kMostBlockBytes, item_bytes));
  // With few items and far weights, the threads share each layer, so each fetches only its part.
  const bool by_layer = !are_near && items < kFewestFarItems * threads;
  const int64_t sharers =
      by_layer ? 1 : std::clamp<double>(2 * nanoseconds / kSharedNanoseconds, 1, threads);
  const int64_t blocks = std::min(items, divide_up(divide_up(items, most), sharers) * sharers);
  const int64_t size = items / blocks, longer = items % blocks;
  std::optional<OneThread> alone;
  if (threads == 1 || !by_layer) alone.emplace();
  parallel_tasks(blocks, sharers > 1 ? threads : 1, [&](int64_t block) {
    run_block(request, block * size + std::min(block, longer), size + (block < longer));
  });
}

}  // namespace

void run_request(Request& request) {
  const std::vector<Bags>& all = request.plan.bags;
  int64_t entries = 0;
  double ids = 0;
  for (const Bags& bags : all) {
    entries += bags.features * request.items + 1;
    ids += request.inputs[bags.ids].size;
  }
  const Scratch<int64_t> offsets(entries);
  const Scratch<const int64_t*> starts(all.size());
  int64_t* next = offsets.data();
  for (size_t i = 0; i < all.size(); next += all[i++].features * request.items + 1) {
    find_offsets(request, all[i], next);
    starts[i] = next;
  }
  request.offsets = starts.data();
  if (request.items > 0) run_blocks(request, ids);
}

}  // namespace fbgemm_cpu::serve
