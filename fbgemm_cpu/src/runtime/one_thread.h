// Keeps the kernels that a small job calls from waking other threads.
#pragma once

namespace fbgemm_cpu {

// While one exists, thread_count() is 1 on its thread.
class OneThread {
 public:
  OneThread();
  ~OneThread();
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;
};

}  // namespace fbgemm_cpu
