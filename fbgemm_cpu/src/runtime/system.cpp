#include "runtime/system.h"

#include "fbgemm_cpu/runtime.h"

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace fbgemm_cpu {
namespace {

uintptr_t page_bytes() {
  static const uintptr_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

// None, unless they have at least `least` bytes.
std::span<uint8_t> whole_pages(std::span<uint8_t> bytes, size_t least) {
  const size_t skipped = -reinterpret_cast<uintptr_t>(bytes.data()) & (page_bytes() - 1);
  if (bytes.size() < skipped + least) return bytes.first(0);
  return bytes.subspan(skipped, (bytes.size() - skipped) & -page_bytes());
}

}  // namespace

void advise_huge_pages(void* data, size_t bytes) {
  const auto pages = whole_pages({static_cast<uint8_t*>(data), bytes}, 2 << 20);
  if (!pages.empty()) madvise(pages.data(), pages.size(), MADV_HUGEPAGE);  // it may be refused
}

bool is_resident(const void* address) {
  unsigned char flags = 1;
  mincore(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & -page_bytes()), 1, &flags);
  return flags & 1;
}

std::span<uint8_t> release_pages(std::span<uint8_t> bytes) {
  const auto pages = whole_pages(bytes, 16 * page_bytes());
  const bool is_done = !pages.empty() && madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
  return is_done ? pages : bytes.first(0);
}

#ifdef __x86_64__
// Linux keeps the registers' 8 KiB only for a process that asks. It refuses before 5.16, or if a
// thread's signal stack is too small for them.
bool may_use_tiles() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
bool has_arm_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

}  // namespace fbgemm_cpu

#else

namespace fbgemm_cpu {

void advise_huge_pages(void*, size_t) {}
bool is_resident(const void*) { return true; }
std::span<uint8_t> release_pages(std::span<uint8_t> bytes) { return bytes.first(0); }
bool may_use_tiles() { return false; }

#ifdef __ARM_FEATURE_DOTPROD
bool has_arm_dot_product() { return true; }
#else
bool has_arm_dot_product() { return false; }
#endif

}  // namespace fbgemm_cpu
#endif
