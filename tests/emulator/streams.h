// Queues of work. Nothing runs until the host waits for it, so a missing wait cannot go unnoticed.
// Everything here needs the driver's lock.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "support.h"

namespace emu {

// Guards all of the emulator's state, and is held while a kernel runs.
extern std::mutex driver_lock;

struct Work {
  // For messages.
  const char* name;
  // The memory that the host must leave alone until this has run.
  std::vector<Range> uses;
  std::function<void()> run;
  // Host code: it runs without the lock, and even after the device is lost.
  bool is_callback = false;
};

struct Stream : std::enable_shared_from_this<Stream> {
  int device = 0;
  std::deque<Work> pending;
  u64 queued = 0, finished = 0;
  // A thread is inside the first pending work, and may have let go of the lock.
  bool busy = false;
  // What `queued` was when the host was last told that the work is not ready.
  u64 polled = 0;

  void push(Work work);
  // Runs the first `count` works ever queued.
  void run_until(u64 count);
  void run_all() { run_until(queued); }
  // Says no the first time it is asked about some work, and runs that work the second time.
  bool poll(u64 count);
  bool has_callback() const;
};

Stream* create_stream(int device);
void destroy_stream(Stream* stream);
bool is_live(const Stream* stream);
void run_all_streams();
// Has another thread run what is now queued, for a host that waits outside the driver.
void run_soon(Stream* stream);
// The name of some pending work that uses `range`, or null.
const char* pending_use(Range range);

}  // namespace emu
