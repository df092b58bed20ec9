// What the entry points of the driver API have in common: result codes, the current context,
// counting, and failure on request.
#pragma once

#include <atomic>

#include "streams.h"
#include "support.h"

namespace emu {

enum Result : int {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  NOT_SUPPORTED = 801,
  UNKNOWN = 999,
};

// A device is also its own primary context.
struct Device {
  int ordinal;
  // Once set, every call in the context fails with it.
  std::atomic<Result> error;
  Stream* default_stream;
};

int device_count();
u64 device_capacity();
// Null if there is no such device.
Device* find_device(int ordinal);
Result device_error(int ordinal);
// Why the current context cannot be used, if it cannot.
Result context_error();
extern thread_local Device* current_device;

// The stream that a handle means in the current context, or null.
Stream* resolve(Stream* handle);

// Takes as long as HSCAN_EMULATOR_START_MS says, as a real driver does to start or to compile.
void take_time_to_start();

// One entry point. They form a list, newest first.
struct Call {
  explicit Call(const char* function);

  // Counts a call, and returns the failure that was asked for, if any.
  Result enter();

  char name[48];
  std::atomic<u64> count{0};
  Call* next;
  static std::atomic<Call*> newest;
};

}  // namespace emu

// The first statement of an entry point that needs neither a context nor the lock.
#define ENTER()                   \
  static emu::Call call(__func__); \
  if (emu::Result failure = call.enter()) return failure

// The first statement of any other. It looks under the lock, so that no call queues work on a
// device, or reports its loss, while that is being lost.
#define ENTER_CONTEXT()                   \
  ENTER();                                \
  std::lock_guard held(emu::driver_lock); \
  if (emu::Result failure = emu::context_error()) return failure

// The same, and turns the handle `stream` into the stream that it means.
#define ENTER_STREAM(stream) \
  ENTER_CONTEXT();           \
  if (!(stream = emu::resolve(stream))) return emu::INVALID_HANDLE
