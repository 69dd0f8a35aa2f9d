// Process-wide settings, which fbgemm_gpu/_native.py reaches through ctypes.
#include "fbgemm_cpu/runtime.h"

#include "binding.h"

#define FBGEMM_EXPORT extern "C" [[gnu::visibility("default")]]

namespace {

// OpenMP's own count is per thread, and knows nothing of torch.set_num_threads on a new one.
int torch_thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return static_cast<int>(count);
}

}  // namespace

// Returns null, or the reason why the library cannot run.
FBGEMM_EXPORT const char* fbgemm_initialize() {
  fbgemm_cpu::set_thread_count_source(torch_thread_count);
  try {
    fbgemm_cpu::active_isa();
    return nullptr;
  } catch (const fbgemm_cpu::Error& error) {
    static const std::string reason = error.what();
    return reason.c_str();
  }
}

FBGEMM_EXPORT int fbgemm_active_isa() { return static_cast<int>(fbgemm_cpu::active_isa()); }

// Null past the best instruction set of this machine.
FBGEMM_EXPORT const char* fbgemm_isa_name(int isa) {
  const bool usable = isa >= 0 && isa <= static_cast<int>(fbgemm_cpu::best_isa());
  return usable ? fbgemm_cpu::name_of(static_cast<fbgemm_cpu::Isa>(isa)) : nullptr;
}

FBGEMM_EXPORT void fbgemm_limit_isa(int isa) {
  fbgemm_cpu::limit_isa(static_cast<fbgemm_cpu::Isa>(isa));
}

FBGEMM_EXPORT void fbgemm_advise_huge_pages(void* data, size_t bytes) {
  fbgemm_cpu::advise_huge_pages(data, bytes);
}
