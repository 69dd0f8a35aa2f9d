// Runs independent tasks on the OpenMP pool, which under PyTorch is PyTorch's own.
#pragma once

#include <algorithm>
#include <cstdint>

#include "fbgemm_cpu/runtime.h"
#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

// Hands out task numbers to one thread. The thread works through a contiguous share of its own,
// which keeps neighbouring tasks in one cache, and then helps with the other threads' shares.
class TaskQueue {
 public:
  struct Share;
  TaskQueue(Share* shares, int count, int own) : shares_(shares), count_(count), own_(own) {}

  // The next task, or -1 when none is left.
  int64_t claim();

  // This thread's number, which is below both the number of threads and that of tasks.
  int worker() const { return own_; }

 private:
  Share* shares_;
  int count_;
  int own_;
  int visited_ = 0;
};

void run_workers(int64_t tasks, int threads, void (*worker)(const void*, TaskQueue&),
                 const void* context);

// Calls worker(queue) once on each thread, for workers that keep state between tasks.
// An exception from a worker is rethrown once all have returned.
template <class Worker>
void parallel_workers(int64_t tasks, int threads, const Worker& worker) {
  const auto call = [](const void* self, TaskQueue& queue) {
    (*static_cast<const Worker*>(self))(queue);
  };
  run_workers(tasks, threads, call, &worker);
}

// Calls body(task) for each task in [0, tasks).
template <class Body>
void parallel_tasks(int64_t tasks, int threads, const Body& body) {
  parallel_workers(tasks, threads, [&](TaskQueue& queue) {
    for (int64_t task; (task = queue.claim()) >= 0;) body(task);
  });
}

// A task moves at least this many bytes: on less, waking a thread costs more than it saves.
constexpr int64_t kTaskBytes = 64 << 10;

// Calls body(begin, end) on ranges that cover [0, items), each item moving about `item_bytes`.
template <class Body>
void parallel_ranges(int64_t items, int64_t item_bytes, const Body& body) {
  const int64_t least = divide_up(kTaskBytes, std::max<int64_t>(item_bytes, 1));
  const int threads = items < 2 * least ? 1 : thread_count();
  if (threads == 1) {
    if (items > 0) body(int64_t{0}, items);
    return;
  }
  constexpr int kTasksPerThread = 16;
  const int64_t step = std::max(least, divide_up(items, threads * kTasksPerThread));
  parallel_tasks(divide_up(items, step), threads,
                 [&](int64_t task) { body(task * step, std::min(items, (task + 1) * step)); });
}

}  // namespace fbgemm_cpu
