// The header and checksum of packed weights, and the memory that they live in.
#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/runtime.h"
#include "gemm/layout.h"
#include "runtime/crc32.h"

namespace fbgemm_cpu {
namespace {

uint32_t checksum_of(std::span<const uint8_t> bytes) {
  return crc32_of(bytes.subspan(offsetof(Header, format)));
}

Header header_of(std::span<const uint8_t> bytes) {
  require(bytes.size() >= sizeof(Header), "packed weights are damaged: they have ", bytes.size(),
          " bytes, and the header alone takes ", sizeof(Header));
  Header header;
  std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

std::shared_ptr<uint8_t> allocate(size_t bytes) {
  void* data = std::aligned_alloc(kLineBytes, bytes);
  require(data, "out of memory: ", bytes, " bytes of packed weights could not be allocated");
  advise_huge_pages(data, bytes);
  return {static_cast<uint8_t*>(data), std::free};
}

bool is_valid_group_size(const WeightShape& shape) {
  if (shape.format != WeightFormat::int4) return shape.group_size == 0;
  return shape.group_size >= 8 && shape.group_size <= 1024 && shape.group_size % 8 == 0;
}

bool is_valid_size(int64_t size) { return size >= 0 && size <= INT32_MAX; }

const WeightShape& checked(const WeightShape& shape) {
  require(shape.format >= WeightFormat::int8 && shape.format <= WeightFormat::bf16,
          "format must be 0 to 3, not ", static_cast<int>(shape.format));
  require(is_valid_size(shape.outputs) && is_valid_size(shape.inputs), "weight has shape [",
          shape.outputs, ", ", shape.inputs, "], but each size must be below 2^31");
  require(is_valid_group_size(shape), "group_size is only for int4, and must be a multiple of 8 ",
          "up to 1024, not ", shape.group_size);
  return shape;
}

// A 16-bit sum takes two neighbouring codes from each of `group` lines. With inputs of up to 255,
// its positive codes may add up to 128, and its negative ones to -128.
bool has_headroom(const int8_t* panel, int64_t lines, int group) {
  for (int64_t first = 0; first < lines; first += group) {
    int16_t sums[kLineBytes / 2] = {}, sizes[kLineBytes / 2] = {}, largest = 0;
    for (int64_t line = first; line < std::min(first + group, lines); ++line, panel += kLineBytes) {
      for (int i = 0; i < kLineBytes / 2; ++i) {
        sums[i] += panel[2 * i] + panel[2 * i + 1];
        sizes[i] += std::abs(panel[2 * i]) + std::abs(panel[2 * i + 1]);
      }
    }
    for (int i = 0; i < kLineBytes / 2; ++i) {
      largest = std::max<int16_t>(largest, sizes[i] + std::max<int16_t>(sums[i], -sums[i]));
    }
    if (largest > 2 * 128) return false;
  }
  return true;
}

}  // namespace

WeightWriter::WeightWriter(const WeightShape& wanted)
    : shape(checked(wanted)), layout(shape), bytes_(allocate(layout.bytes())) {
  std::memset(bytes_.get(), 0, layout.bytes());
}

PackedWeights WeightWriter::finish(bool has_zero_points) const {
  const std::span bytes(bytes_.get(), layout.bytes());
  Header& header = *at<Header>(0);
  header = {Header::kMagic,
            Header::kVersion,
            0,
            static_cast<int64_t>(shape.format),
            shape.outputs,
            shape.inputs,
            shape.group_size,
            has_zero_points,
            0};
  header.checksum = checksum_of(bytes);
  PackedWeights weights = PackedWeights::view(bytes);
  weights.owner_ = bytes_;
  return weights;
}

PackedWeights PackedWeights::view(std::span<const uint8_t> bytes) {
  const Header header = header_of(bytes);
  require(header.magic == Header::kMagic,
          "packed weights are damaged: they do not begin with FBGEMMPW");
  require(header.version == Header::kVersion, "packed weights have version ", header.version,
          ", but this release reads only version ", Header::kVersion);
  const WeightShape shape = {static_cast<WeightFormat>(header.format), header.outputs,
                             header.inputs, header.group_size};
  require(header.format >= 0 && header.format <= 3 && is_valid_size(shape.outputs) &&
              is_valid_size(shape.inputs) && is_valid_group_size(shape) &&
              (header.has_zero_points == 0 ||
               (header.has_zero_points == 1 && shape.format == WeightFormat::int8)),
          "packed weights are damaged: the header is not valid");
  const uint64_t expected = Layout(shape).bytes();
  require(bytes.size() == expected, "packed weights are damaged: they have ", bytes.size(),
          " bytes, but their header calls for ", expected);
  PackedWeights weights;
  weights.bytes_ = bytes;
  weights.shape_ = shape;
  weights.has_zero_points_ = header.has_zero_points;
  return weights;
}

void PackedWeights::measure_headroom() {
  if (shape_.format != WeightFormat::int8) return;
  const Layout layout(shape_);
  const auto* panel = reinterpret_cast<const int8_t*>(bytes_.data() + layout.panels);
  headroom_ = 4;
  for (int64_t i = 0; i < layout.panel_count; ++i, panel += layout.panel_bytes) {
    while (headroom_ && !has_headroom(panel, layout.panel_bytes / kLineBytes, headroom_)) {
      headroom_ -= 2;
    }
  }
}

void PackedWeights::verify() const {
  const Header header = header_of(bytes_);
  require(header.checksum == checksum_of(bytes_),
          "packed weights are damaged: the checksum does not match");
}

PackedWeights PackedWeights::load(std::span<const uint8_t> bytes) {
  PackedWeights weights = view(bytes);
  weights.verify();
  const std::shared_ptr<uint8_t> copy = allocate(bytes.size());
  std::memcpy(copy.get(), bytes.data(), bytes.size());
  weights.bytes_ = {copy.get(), bytes.size()};
  weights.owner_ = copy;
  return weights;
}

}  // namespace fbgemm_cpu
