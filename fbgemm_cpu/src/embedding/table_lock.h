// Keeps lookups and forks from seeing half of what another thread writes.
#pragma once

namespace fbgemm_cpu {

// Holds the weights that start at `weights`: beside other readers, or as the only writer.
// Within one lock another does nothing, so no two can wait for each other.
class TableLock {
 public:
  enum Role { reader, writer };
  TableLock(const void* weights, Role role);
  ~TableLock();
  TableLock(const TableLock&) = delete;
  TableLock& operator=(const TableLock&) = delete;

  struct Stripe;

 private:
  Stripe& stripe_;
  Role role_;
  bool is_inner_;
};

}  // namespace fbgemm_cpu
