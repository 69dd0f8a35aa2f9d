// A growing table against std::map, through deltas.
#include <atomic>
#include <map>
#include <thread>

#include "check.h"
#include "fbgemm_cpu/rowmap.h"

using namespace fbgemm_cpu;

namespace {

using Ids = std::vector<int64_t>;

// Rows of one FP32 value.
std::vector<uint8_t> delta_bytes(int64_t since, const Ids& ids, const std::vector<float>& rows,
                                 const Ids& removed, int64_t version = 1) {
  std::vector<uint8_t> bytes = {'F', 'B', 'G', 'D', 'E', 'L', 'T', 'A'};
  const auto append = [&](const auto& values) {
    for (const std::byte byte : std::as_bytes(std::span(values))) bytes.push_back(uint8_t(byte));
  };
  append(Ids{version, 77, since, since + 1, 1, 0, 1, std::ssize(ids), std::ssize(removed)});
  append(ids), append(removed), append(rows);
  uint32_t crc = UINT32_MAX;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
  }
  append(std::vector{~crc});
  return bytes;
}

std::vector<float> rows_of(const GrowingTable& table, const Ids& ids) {
  const int64_t count = ids.size(), offsets[] = {0, count};
  std::vector<float> rows(count);
  table.lookup({{&table.feature(), 1}, {ids.data(), count}, {offsets, 2}, nullptr, Pooling::none},
               {rows.data(), count});
  return rows;
}

void follows_a_plain_map() {
  Ids all = {0, -1, INT64_MIN, INT64_MAX};
  while (all.size() < 30000) all.push_back(uint64_t{generator()} << 32 | generator());
  const auto some = [&](int count) {
    Ids ids(count);
    for (int64_t& id : ids) id = all[generator() % all.size()];
    return ids;
  };
  GrowingTable table(RowFormat::fp32, 1);
  std::map<int64_t, float> plain;
  for (int mark = 0; mark < 12; ++mark) {
    const Ids ids = some(generator() % 9000), removed = some(generator() % 5000);
    const auto rows = random_floats(ids.size());
    table.apply(Delta(delta_bytes(mark, ids, rows, removed)));
    for (const int64_t id : removed) plain.erase(id);
    for (size_t i = 0; i < ids.size(); ++i) plain[ids[i]] = rows[i];
    std::vector<float> expected;
    for (const int64_t id : all) expected.push_back(plain.count(id) ? plain[id] : 0);
    CHECK(table.rows() == std::ssize(plain));
    on_each_isa([&] { CHECK(rows_of(table, all) == expected); });
  }
}

void refuses_bad_deltas() {
  GrowingTable table(RowFormat::fp32, 1), other(RowFormat::int8, 64);
  const auto first = delta_bytes(0, {5}, {1}, {}), third = delta_bytes(2, {5}, {3}, {});
  CHECK(refuses("needs a whole one first", [&] { table.apply(Delta(third)); }));
  table.apply(Delta(first));
  CHECK(refuses("from mark 2 to 3, but the table is at 1", [&] { table.apply(Delta(third)); }));
  CHECK(refuses("out of order", [&] { table.apply(Delta(first)); }));
  CHECK(refuses("in 4 bytes, but those of table 0 have 64 INT8 values in 68 bytes",
                [&] { other.apply(Delta(first)); }));
  CHECK(refuses("has format 2", [&] { Delta(delta_bytes(0, {}, {}, {}, 2)); }));
  CHECK(refuses("damaged", [&] { Delta(delta_bytes(0, {5, 6}, {1}, {})); }));
  for (size_t size = 0; size < first.size(); ++size) {
    CHECK(refuses("delta", [&] { Delta(std::span(first).first(size)); }));
  }
  CHECK(rows_of(table, {5})[0] == 1 && table.position().mark == 1);
  const int32_t ids[] = {5, 6};
  int32_t slots[2];
  const auto* rows = reinterpret_cast<const float*>(table.locate({ids, 2, false}, slots).data());
  CHECK(rows[slots[0]] == 1 && rows[slots[1]] == 0);
}

void lookups_see_one_version() {
  GrowingTable table(RowFormat::fp32, 1);
  Ids ids;
  std::atomic<bool> is_done = false;
  std::thread reader([&] {
    while (!is_done) {
      const auto rows = rows_of(table, {0, 150, 299});
      CHECK(rows[0] == rows[1] && rows[1] == rows[2]);
    }
  });
  for (int mark = 0; mark < 40; ++mark) {
    while (std::ssize(ids) < 300 * (mark + 1)) ids.push_back(ids.size());
    table.apply(Delta(delta_bytes(mark, ids, std::vector<float>(ids.size(), mark + 1), {})));
  }
  is_done = true;
  reader.join();
}

}  // namespace

int main() {
  follows_a_plain_map();
  refuses_bad_deltas();
  lookups_see_one_version();
  report();
}
