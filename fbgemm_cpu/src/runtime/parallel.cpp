#include "runtime/parallel.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <memory>

#include "runtime/one_thread.h"
#include "runtime/scratch.h"

// OpenMP's binary interface, which GCC's and LLVM's runtimes share. Through it, a build by any
// compiler joins the threads that PyTorch has. Where a process has no runtime, these are null.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(void (*body)(void*), void* context,
                                                             unsigned threads, unsigned flags);
[[gnu::weak, gnu::visibility("default")]] int omp_get_max_threads();
[[gnu::weak, gnu::visibility("default")]] int omp_get_thread_num();
[[gnu::weak, gnu::visibility("default")]] int omp_in_parallel();
}

namespace fbgemm_cpu {
namespace {

std::atomic<int (*)()> count_source = nullptr;

thread_local int one_thread_scopes = 0;

// A forked child inherits OpenMP's record of its pool but not the threads, and would wait forever.
// So the forking thread ends its pool first, and each process starts a new one when it needs it.
// Under a runtime that is too old for that, the child keeps to one thread.
const auto pause_threads =
    reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
thread_local bool has_no_pool = false;
bool has_lost_threads = false;

void before_fork() {
  constexpr int kSoftPause = 1;
  has_no_pool = pause_threads && pause_threads(kSoftPause) == 0;
}

[[maybe_unused]] const int fork_handler =
    pthread_atfork(before_fork, nullptr, [] { has_lost_threads |= !has_no_pool; });

}  // namespace

struct alignas(64) TaskQueue::Share {
  std::atomic<int64_t> next = 0;
  int64_t end = 0;
};

int64_t TaskQueue::claim() {
  for (; visited_ < count_; ++visited_) {
    Share& share = shares_[(own_ + visited_) % count_];
    const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
    if (task < share.end) return task;
  }
  return -1;
}

OneThread::OneThread() { ++one_thread_scopes; }
OneThread::~OneThread() { --one_thread_scopes; }

int thread_count() {
  if (!GOMP_parallel || has_lost_threads || one_thread_scopes || omp_in_parallel()) return 1;
  const auto source = count_source.load(std::memory_order_relaxed);
  return std::max(1, source ? source() : omp_get_max_threads());
}

void set_thread_count_source(int (*source)()) { count_source = source; }

void run_workers(int64_t tasks, int threads, void (*worker)(const void*, TaskQueue&),
                 const void* context) {
  if (tasks <= 0) return;
  if (GOMP_parallel && threads > 1 && tasks > 1) {
    const int busy = static_cast<int>(std::min<int64_t>(threads, tasks));
    const Scratch<char> memory(busy * sizeof(TaskQueue::Share));
    auto* shares = reinterpret_cast<TaskQueue::Share*>(memory.data());
    std::uninitialized_default_construct_n(shares, busy);
    for (int i = 0; i < busy; ++i) {
      shares[i].next = tasks * i / busy;
      shares[i].end = tasks * (i + 1) / busy;
    }
    std::exception_ptr failure;
    std::atomic<bool> has_failed = false;
    auto body = [&] {
      const int own = omp_get_thread_num();
      if (own >= busy) return;
      try {
        TaskQueue queue(shares, busy, own);
        worker(context, queue);
      } catch (...) {
        if (!has_failed.exchange(true)) failure = std::current_exception();
      }
    };
    // The whole team starts even if some threads idle: libgomp ends those that a team leaves out.
    GOMP_parallel([](void* own) { (*static_cast<decltype(body)*>(own))(); }, &body, threads, 0);
    if (failure) std::rethrow_exception(failure);
    return;
  }
  TaskQueue::Share all;
  all.end = tasks;
  TaskQueue queue(&all, 1, 0);
  worker(context, queue);
}

}  // namespace fbgemm_cpu
