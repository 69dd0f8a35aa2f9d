// zlib's CRC-32, which Python computes for the same stored bytes.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

namespace fbgemm_cpu {

inline uint32_t crc32_of(std::span<const uint8_t> bytes) {
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
        table[byte] = crc;
      }
    }
    return tables;
  }();
  uint32_t crc = UINT32_MAX;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    uint64_t word;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= kTables[7 - i][word >> 8 * i & 255];
  }
  for (const uint8_t byte : bytes) crc = crc >> 8 ^ kTables[0][uint8_t(crc ^ byte)];
  return ~crc;
}

}  // namespace fbgemm_cpu
