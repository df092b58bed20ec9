// Catches the host touching pinned memory that a queued copy has yet to use.
#pragma once

#include <vector>

#include "support.h"

namespace emu {

// Watches a range from construction, when the copy is queued, until just before it runs.
class PinnedWatch {
 public:
  enum Role { SOURCE, DESTINATION };

  PinnedWatch(Range range, Role role);
  PinnedWatch(const PinnedWatch&) = delete;
  ~PinnedWatch();

  // Faults if the host has written to the range.
  void finish();

 private:
  void unprotect();

  Range range;
  Role role;
  std::vector<u8> expected;
  Range protected_pages{};
};

// Whether part of a buffer is inaccessible, because a copy into it is pending.
bool is_protected(Range range);

}  // namespace emu
