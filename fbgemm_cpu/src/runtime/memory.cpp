#include <algorithm>
#include <cstdlib>
#include <memory>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/runtime.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kArenaBytes = 0;  // separate blocks let the sanitizer see overruns
#else
constexpr size_t kArenaBytes = 32 << 20;  // address space: only the part in use takes memory
#endif

struct Arena {
  std::unique_ptr<char, decltype(&std::free)> base{nullptr, &std::free};
  size_t used = 0;
};
thread_local Arena arena;

void* allocate(size_t bytes) {
  void* data = nullptr;
  const int error = posix_memalign(&data, bytes >= kHugePage ? kHugePage : kCacheLine, bytes);
  require(error == 0, "out of memory: ", bytes, " bytes of scratch could not be allocated");
  advise_huge_pages(data, bytes);
  return data;
}

}  // namespace

ScratchBytes::ScratchBytes(int64_t count, size_t item_bytes) {
  require(count >= 0 && static_cast<size_t>(count) < PTRDIFF_MAX / item_bytes,
          "out of memory: scratch for ", count, " items could not be allocated");
  const size_t bytes = (count * item_bytes + kCacheLine) & -kCacheLine;
  Arena& own = arena;
  if (bytes > kArenaBytes - own.used) {
    data_ = allocate(std::max<size_t>(count * item_bytes, 1));
    arena_bytes_ = 0;
    return;
  }
  if (!own.base) own.base.reset(static_cast<char*>(allocate(kArenaBytes)));
  data_ = own.base.get() + own.used;
  own.used += arena_bytes_ = bytes;
}

ScratchBytes::~ScratchBytes() {
  if (arena_bytes_ == 0) std::free(data_);
  arena.used -= arena_bytes_;
}

}  // namespace fbgemm_cpu
