// A write by the host shows as a changed byte. A read leaves no trace, so a destination's pages
// are made inaccessible. Pages that it shares with other data cannot be, and there an early read
// only gets poison.
#include "pinned.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "memory.h"

namespace emu {
namespace {

struct sigaction previous_handler;
// Where each stretch of inaccessible pages starts.
std::multiset<u64>& protected_starts = *new std::multiset<u64>;

void on_segfault(int signal, siginfo_t* info, void* context) {
  if (u64(info->si_addr) - u64(arena) < ARENA_SIZE) {
    static const char message[] =
        "emulator: missing sync: pinned memory was used while a copy into it was pending\n";
    [[maybe_unused]] ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
    raise(SIGABRT);
  }
  if (previous_handler.sa_flags & SA_SIGINFO) previous_handler.sa_sigaction(signal, info, context);
  else sigaction(SIGSEGV, &previous_handler, nullptr);
}

bool install_handler() {
  struct sigaction handler = {};
  handler.sa_sigaction = on_segfault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  return sigaction(SIGSEGV, &handler, &previous_handler) == 0;
}

// The pages that hold nothing but `range`.
Range own_pages(Range range) {
  static const u64 page = sysconf(_SC_PAGESIZE);
  bool last = range.end() == find_allocation(range.start)->end();
  u64 start = (range.start + page - 1) / page * page;
  u64 end = (range.end() + (last ? page - 1 : 0)) / page * page;
  return {start, end > start ? end - start : 0};
}

}  // namespace

PinnedWatch::PinnedWatch(Range range, Role role) : range(range), role(role) {
  if (role == DESTINATION) memset(range.bytes(), POISON, range.size);
  expected.assign(range.bytes(), range.bytes() + range.size);
  if (role == SOURCE) return;
  static const bool handled = install_handler();
  Range pages = own_pages(range);
  if (handled && pages.size && !mprotect(pages.bytes(), pages.size, PROT_NONE)) {
    protected_pages = pages;
    protected_starts.insert(pages.start);
  }
}

PinnedWatch::~PinnedWatch() { unprotect(); }

void PinnedWatch::unprotect() {
  if (!protected_pages.size) return;
  mprotect(protected_pages.bytes(), protected_pages.size, PROT_READ | PROT_WRITE);
  protected_starts.erase(protected_starts.find(protected_pages.start));
  protected_pages = {};
}

bool is_protected(Range range) {
  auto first = protected_starts.lower_bound(range.start);
  return first != protected_starts.end() && *first < range.end();
}

void PinnedWatch::finish() {
  unprotect();
  if (memcmp(range.bytes(), expected.data(), range.size) == 0) return;
  fault("missing sync: %llu pinned bytes at %#llx were changed while a copy %s them was pending",
        range.size, range.start, role == SOURCE ? "from" : "into");
}

}  // namespace emu
