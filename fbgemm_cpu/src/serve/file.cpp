#include "serve/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <utility>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu::serve {
namespace {

constexpr uint64_t kFileMagic = 0x4c4d4d4d45474246;  // "FBGEMMML"
constexpr uint64_t kFileVersion = 1;
constexpr uint64_t kChunkBytes = 64 << 10;
// Checking this much takes a few milliseconds.
constexpr uint64_t kEagerBytes = 64 << 20;

enum HeaderWord { kMagicAt, kVersionAt, kChecksumAt, kPartsAt, kBodyBytesAt, kHeaderWords };

constexpr uint64_t whole_lines(uint64_t bytes) { return (bytes + 63) / 64 * 64; }
constexpr uint64_t chunks_in(uint64_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

constexpr uint64_t body_start(uint64_t parts, uint64_t body_bytes) {
  return whole_lines(8 * (kHeaderWords + parts + chunks_in(body_bytes)));
}

// Of whole words. Every step can be undone, so a change to any one word always shows. Eight
// independent lanes make it as fast as memory, which a CRC by tables is not.
uint64_t checksum(Bytes bytes) {
  const auto mix = [](uint64_t state, uint64_t word) {
    return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29) * 0xbf58476d1ce4e5b9;
  };
  uint64_t lanes[8] = {1, 2, 3, 4, 5, 6, 7, 8}, total = bytes.size();
  const auto* words = reinterpret_cast<const uint64_t*>(bytes.data());
  size_t i = 0;
  for (; i + 8 <= bytes.size() / 8; i += 8) {
    for (int lane = 0; lane < 8; ++lane) lanes[lane] = mix(lanes[lane], words[i + lane]);
  }
  for (; i < bytes.size() / 8; ++i) total = mix(total, words[i]);
  for (const uint64_t lane : lanes) total = mix(total, lane);
  return total;
}

Bytes bytes_of(const std::vector<uint64_t>& words) {
  return {reinterpret_cast<const uint8_t*>(words.data()), 8 * words.size()};
}

class Descriptor {
 public:
  Descriptor(const std::string& path, int flags)
      : number(::open(path.c_str(), flags | O_CLOEXEC, 0666)), path_(path) {
    check(number >= 0, "open");
  }
  ~Descriptor() { ::close(number); }
  Descriptor(const Descriptor&) = delete;

  void check(bool succeeded, const char* action) const {
    if (!succeeded) fail("could not ", action, " ", path_, ": ", std::strerror(errno));
  }

  void write_at(uint64_t position, Bytes bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = ::pwrite(number, bytes.data(), bytes.size(), position);
      if (written < 0 && errno == EINTR) continue;
      check(written > 0, "write");
      bytes = bytes.subspan(written);
      position += written;
    }
  }

  const int number;

 private:
  const std::string path_;
};

void write_parts(const Descriptor& file, std::span<const Bytes> parts) {
  std::vector<uint64_t> head = {kFileMagic, kFileVersion, 0, parts.size(), 0};
  for (const Bytes part : parts) {
    head.push_back(part.size());
    head[kBodyBytesAt] += whole_lines(part.size());
  }
  const uint64_t start = body_start(parts.size(), head[kBodyBytesAt]);
  std::vector<uint64_t> chunk(kChunkBytes / 8);
  uint64_t filled = 0, position = start;
  const auto flush = [&] {
    const Bytes bytes = bytes_of(chunk).first(filled);
    head.push_back(checksum(bytes));
    file.write_at(position, bytes);
    std::ranges::fill(chunk, 0);
    position += std::exchange(filled, 0);
  };
  for (Bytes rest : parts) {
    while (!rest.empty()) {
      const uint64_t count = std::min<uint64_t>(rest.size(), kChunkBytes - filled);
      std::memcpy(reinterpret_cast<char*>(chunk.data()) + filled, rest.data(), count);
      rest = rest.subspan(count);
      filled += whole_lines(count);
      if (filled == kChunkBytes) flush();
    }
  }
  if (filled > 0) flush();
  head.resize(start / 8);
  head[kChecksumAt] = checksum(bytes_of(head).subspan(8 * kPartsAt));
  file.write_at(0, bytes_of(head));
  file.check(::fsync(file.number) == 0, "sync");
}

}  // namespace

MappedFile::MappedFile(const std::string& path) : path_(path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK);
  struct stat status;
  file.check(::fstat(file.number, &status) == 0, "read");
  require(S_ISREG(status.st_mode), path_, " is not a file");
  const size_t size = status.st_size;
  require(size >= 8 * kHeaderWords, path_, " is cut short: it has only ", size, " bytes");
  void* data =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number, 0);
  file.check(data != MAP_FAILED, "map");
  mapping_ = {data, [size](void* first) { ::munmap(first, size); }};
  read_directory({static_cast<const uint8_t*>(data), size});
  if (size <= kEagerBytes) verify_all();
}

void MappedFile::read_directory(Bytes file) {
  const auto* words = reinterpret_cast<const uint64_t*>(file.data());
  require(words[kMagicAt] == kFileMagic, path_.c_str(),
          " is damaged or is not a saved model: it does not begin with FBGEMMML");
  require(words[kVersionAt] == kFileVersion, path_.c_str(), " has version ", words[kVersionAt],
          ", but this release reads only version ", kFileVersion,
          ": it is from a newer release, or damaged");
  const uint64_t count = words[kPartsAt], body_bytes = words[kBodyBytesAt];
  require(count < 1ull << 32 && body_bytes < 1ull << 60 && body_bytes % 64 == 0, path_.c_str(),
          " is damaged: its header is not valid");
  const uint64_t start = body_start(count, body_bytes);
  require(start + body_bytes == file.size(), path_.c_str(), " is cut short or damaged: it has ",
          file.size(), " bytes, but its header calls for ", start + body_bytes);
  require(words[kChecksumAt] == checksum(file.first(start).subspan(8 * kPartsAt)), path_.c_str(),
          " is damaged: the checksum of its header does not match");
  body_ = file.subspan(start);
  Bytes rest = body_;
  for (const uint64_t size : std::span(words + kHeaderWords, count)) {
    require(size <= rest.size(), path_.c_str(), " is damaged: a part lies outside it");
    parts.push_back(rest.first(size));
    rest = rest.subspan(whole_lines(size));
  }
  checksums_ = words + kHeaderWords + count;
  verified_ = std::vector<std::atomic<bool>>(chunks_in(body_bytes));
  unverified_ = verified_.size();
}

void MappedFile::verify(Bytes bytes) const {
  const uint64_t begin = bytes.data() - body_.data(), end = begin + bytes.size();
  for (uint64_t chunk = begin / kChunkBytes; chunk < chunks_in(end); ++chunk) {
    if (verified_[chunk].load(std::memory_order_relaxed)) continue;
    const Bytes rest = body_.subspan(chunk * kChunkBytes);
    require(checksum(rest.first(std::min<uint64_t>(rest.size(), kChunkBytes))) == checksums_[chunk],
            path_.c_str(), " is damaged: a checksum does not match, from byte ",
            rest.data() - static_cast<const uint8_t*>(mapping_.get()), " on");
    if (!verified_[chunk].exchange(true)) --unverified_;
  }
}

void write_file(const std::string& path, std::span<const Bytes> parts) {
  const std::string temporary = path + ".partial-" + std::to_string(std::random_device()());
  const Descriptor file(temporary, O_WRONLY | O_CREAT | O_EXCL);
  try {
    // A file that only its owner could read stays so.
    if (struct stat old; ::stat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode)) {
      file.check(::fchmod(file.number, old.st_mode & 0777) == 0, "set the mode of");
    }
    write_parts(file, parts);
    file.check(::rename(temporary.c_str(), path.c_str()) == 0, "rename");
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
  const Descriptor folder(path.substr(0, path.rfind('/') + 1) + ".", O_RDONLY);
  folder.check(::fsync(folder.number) == 0, "sync");
}

}  // namespace fbgemm_cpu::serve
