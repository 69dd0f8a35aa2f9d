// Keeps the readers of a map from seeing half of a change.
#pragma once

#include <pthread.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <shared_mutex>

namespace fbgemm_cpu {

// It is held around kernels that take a TableLock, so it cannot share their stripes.
class MapLock {
 public:
  enum Role { reader, writer };

  MapLock(const void* map, Role role)
      : stripe_(stripes[uint64_t{reinterpret_cast<uintptr_t>(map)} * 0x9e3779b97f4a7c15 >> 58]),
        role_(role) {
    if (depth++) return;
    const std::lock_guard turn(stripe_.gate);
    role == writer ? stripe_.rows.lock() : stripe_.rows.lock_shared();
  }

  ~MapLock() {
    if (--depth == 0) role_ == writer ? stripe_.rows.unlock() : stripe_.rows.unlock_shared();
  }

 private:
  struct alignas(64) Stripe {
    std::mutex gate;
    std::shared_mutex rows;
  };
  static inline Stripe stripes[64];
  static inline thread_local int depth = 0;
  static inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
    for (auto& stripe : stripes) std::construct_at(&stripe);
  });

  Stripe& stripe_;
  Role role_;
};

}  // namespace fbgemm_cpu
