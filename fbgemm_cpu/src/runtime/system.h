// What is asked of the operating system beyond POSIX. Other systems than Linux get safe answers.
#pragma once

#include <cstdint>
#include <span>

namespace fbgemm_cpu {

// Whether memory stands behind the page of `address` already. Always true outside Linux.
bool is_resident(const void* address);

// Hands back the whole pages within `bytes`, if it can, and returns them. They then read as zeros.
std::span<uint8_t> release_pages(std::span<uint8_t> bytes);

// Asks to use AMX's registers, for all threads and forks.
bool may_use_tiles();

// Whether this Arm processor has NEON's dot product.
bool has_arm_dot_product();

}  // namespace fbgemm_cpu
