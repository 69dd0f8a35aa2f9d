// A model's file, version 1. All numbers are little-endian and take 8 bytes.
//
//   header      magic, version, a checksum of all from here to the body, parts, the body's bytes
//   directory   the size of each part
//   checksums   one for each 64 KiB of the body
//   body        the parts in order, each at a multiple of 64 bytes
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace fbgemm_cpu::serve {

using Bytes = std::span<const uint8_t>;

class MappedFile {
 public:
  // Throws Error unless the header, the directory and, in a small file, the body are sound.
  explicit MappedFile(const std::string& path);

  // Throws Error unless these bytes of the body are as they were written. Each is read only once.
  void verify(Bytes bytes) const;
  void verify_all() const { verify(body_); }
  bool is_verified() const { return unverified_.load(std::memory_order_relaxed) == 0; }

  // The mapping is private: what is written to it stays in this process.
  std::vector<Bytes> parts;

 private:
  void read_directory(Bytes file);

  std::string path_;
  std::shared_ptr<void> mapping_;
  Bytes body_;
  const uint64_t* checksums_ = nullptr;
  mutable std::vector<std::atomic<bool>> verified_;
  mutable std::atomic<int64_t> unverified_ = 0;
};

void write_file(const std::string& path, std::span<const Bytes> parts);

}  // namespace fbgemm_cpu::serve
