#include "embedding/table_lock.h"

#include <pthread.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>

namespace fbgemm_cpu {

struct alignas(64) TableLock::Stripe {
  // A waiting writer holds the gate, or else a stream of readers would keep it out for ever.
  std::mutex gate;
  std::shared_mutex rows;
};

namespace {

constexpr int kStripeBits = 6;
TableLock::Stripe stripes[1 << kStripeBits];
thread_local bool holds_one = false;

// A fork waits for the writers, so that the child gets whole tables.
void hold_writers() {
  for (auto& stripe : stripes) {
    stripe.gate.lock();
    stripe.rows.lock_shared();
  }
}

void admit_writers() {
  for (auto& stripe : stripes) {
    stripe.rows.unlock_shared();
    stripe.gate.unlock();
  }
}

// The threads that were reading at a fork do not exist in the child.
void renew_stripes() {
  for (auto& stripe : stripes) std::construct_at(&stripe);
}

[[maybe_unused]] const int fork_handler =
    pthread_atfork(hold_writers, admit_writers, renew_stripes);

}  // namespace

TableLock::TableLock(const void* weights, Role role)
    : stripe_(stripes[uint64_t{reinterpret_cast<uintptr_t>(weights)} * 0x9e3779b97f4a7c15 >>
                      (64 - kStripeBits)]),
      role_(role),
      is_inner_(std::exchange(holds_one, true)) {
  if (is_inner_) return;
  const std::lock_guard turn(stripe_.gate);
  role == writer ? stripe_.rows.lock() : stripe_.rows.lock_shared();
}

TableLock::~TableLock() {
  if (is_inner_) return;
  holds_one = false;
  role_ == writer ? stripe_.rows.unlock() : stripe_.rows.unlock_shared();
}

}  // namespace fbgemm_cpu
