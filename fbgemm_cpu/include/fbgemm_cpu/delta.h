/// \file
/// The changes that training made to some tables, as they are sent to serving.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fbgemm_cpu/embedding.h"

namespace fbgemm_cpu {

/// The rows that changed and the ids that were removed between two marks of one stream.
///
/// Its bytes are little-endian int64: "FBGDELTA", the format's version, `stream`, `since`, `until`
/// and the number of tables; each table's format, dimension, number of rows and number of removed
/// ids; and each table's ids and removed ids. Then come each table's rows, unpadded, and four bytes
/// with the CRC-32 of all that went before.
struct Delta {
  /// How far a served table has got.
  struct Position {
    int64_t stream = 0;  ///< The stream that it follows, or 0 before its first delta.
    int64_t mark = 0;    ///< The `until` of its last delta.
  };

  /// The changes to one table.
  struct Table {
    Feature layout;                 ///< Of `rows`, which are as many as `ids`.
    std::vector<int64_t> ids;       ///< The ids, or row numbers, of the rows that changed.
    std::vector<int64_t> removed;   ///< The ids that have lost their rows.
    std::span<const uint8_t> rows;  ///< A part of the bytes that the delta was read from.
  };

  /// Reads `bytes`, which must outlive it. Throws Error if they are damaged or of a newer format.
  [[gnu::visibility("default")]] explicit Delta(std::span<const uint8_t> bytes);

  /// Whether it holds whole tables, which replace all that went before.
  bool is_whole() const { return since == 0; }

  /// Throws Error unless a table at `position` may apply it: if changes would be missed or undone.
  void require_follows(Position position) const;

  /// Throws Error, naming both, unless table `number` has the format and dimension of `served`.
  void require_layout(int64_t number, const Feature& served) const;

  int64_t stream;             ///< Names one run of one trainer.
  int64_t since;              ///< The mark that it starts from.
  int64_t until;              ///< The mark that it leads to.
  std::vector<Table> tables;  ///< At least one.
};

}  // namespace fbgemm_cpu
