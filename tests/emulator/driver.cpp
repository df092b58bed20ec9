#include "driver.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>

#include "stats.h"

namespace emu {

thread_local Device* current_device;
std::atomic<Call*> Call::newest;

namespace {

// HSCAN_EMULATOR_FAIL, which is [NAME:]N[:CODE][:sticky].
struct Failure {
  char call[48] = "";
  u64 nth = 0;
  Result code = UNKNOWN;
  bool sticky = false;
};

Failure parse_failure(const char* text) {
  Failure failure;
  if (!text || !*text) return failure;
  std::vector<std::string> fields(1);
  for (const char* c = text; *c; c++) {
    if (*c == ':') fields.emplace_back();
    else fields.back() += *c;
  }
  auto field = fields.begin();
  auto is_number = [&] {
    return field != fields.end() && !field->empty() &&
           field->find_first_not_of("0123456789") == std::string::npos;
  };
  if (field->rfind("cu", 0) == 0) {
    snprintf(failure.call, sizeof failure.call, "%s", field->substr(0, field->find('_')).c_str());
    field++;
  }
  if (is_number()) failure.nth = strtoull(field++->c_str(), nullptr, 10);
  if (is_number()) failure.code = Result(atoi(field++->c_str()));
  if (field != fields.end() && *field == "sticky") failure.sticky = true, field++;
  if (!failure.nth || !failure.code || field != fields.end()) {
    fault("HSCAN_EMULATOR_FAIL must be [NAME:]N[:CODE][:sticky], not \"%s\"", text);
  }
  return failure;
}

const Failure failure = parse_failure(getenv("HSCAN_EMULATOR_FAIL"));
std::atomic<u64> candidates;

bool is_candidate(const char* name) {
  if (*failure.call) return strcmp(name, failure.call) == 0;
  // How often these two are called depends on which threads the host happens to use.
  return strcmp(name, "cuCtxGetCurrent") && strcmp(name, "cuCtxSetCurrent");
}

void lose_device(Result code) {
  for (int ordinal = 0; ordinal < device_count(); ordinal++) {
    Device* device = find_device(ordinal);
    if (!current_device || device == current_device) device->error = code;
  }
}

// Threads that are in take_time_to_start().
std::atomic<u64> starting;

// A real driver tears itself down at exit, under whichever threads are still inside it.
void check_exit() {
  if (starting) fault("the process exited while the driver was starting");
}

const int is_exit_checked = atexit(check_exit);

}  // namespace

void take_time_to_start() {
  static const u64 milliseconds = setting("HSCAN_EMULATOR_START_MS", 0);
  {
    std::lock_guard held(driver_lock);
    totals.peak_starting_threads = std::max(totals.peak_starting_threads, ++starting);
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  starting--;
}

// Lets a test wait until a thread is inside the driver's start.
EMU_EXPORT bool emuIsStarting() { return starting > 0; }

int device_count() {
  static const int count = setting("HSCAN_EMULATOR_DEVICES", 1);
  return count;
}

u64 device_capacity() {
  static const u64 bytes = setting("HSCAN_EMULATOR_MEMORY", 4ull << 30);
  return bytes;
}

Device* find_device(int ordinal) {
  static Device* const devices = [] {
    Device* all = new Device[device_count()]();
    for (int i = 0; i < device_count(); i++) all[i].ordinal = i;
    return all;
  }();
  return ordinal >= 0 && ordinal < device_count() ? devices + ordinal : nullptr;
}

Result device_error(int ordinal) { return find_device(ordinal)->error; }

Stream* resolve(Stream* handle) {
  // Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
  if (u64(handle) > 2) return is_live(handle) ? handle : nullptr;
  Stream*& stream = current_device->default_stream;
  if (!stream) stream = create_stream(current_device->ordinal);
  return stream;
}

Call::Call(const char* function) : next(newest) {
  // Without the _v2.
  snprintf(name, sizeof name, "%.*s", int(strcspn(function, "_")), function);
  while (!newest.compare_exchange_weak(next, this)) {
  }
}

Result Call::enter() {
  count++;
  if (!failure.nth || !is_candidate(name) || ++candidates != failure.nth) return SUCCESS;
  // Work does not outlive a lost device or a wait that failed, so the host may reuse its buffers.
  if (failure.sticky || strstr(name, "Synchronize")) {
    std::lock_guard held(driver_lock);
    if (failure.sticky) lose_device(failure.code);
    run_all_streams();
  }
  return failure.code;
}

Result context_error() { return current_device ? current_device->error.load() : INVALID_CONTEXT; }

}  // namespace emu
