#include "streams.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "driver.h"

namespace emu {

std::mutex driver_lock;

namespace {

// Long enough for a host that does not wait for its callback to get ahead of the work.
constexpr u32 CALLBACK_DELAY_MICROSECONDS = 100;

struct Errand {
  std::shared_ptr<Stream> stream;
  u64 count;
};

// Never destroyed, because other threads may outlive main.
auto& streams = *new std::vector<std::shared_ptr<Stream>>;
auto& errands = *new std::deque<Errand>;
auto& work_finished = *new std::condition_variable_any;
auto& errand_added = *new std::condition_variable_any;

void run_errands() {
  std::lock_guard held(driver_lock);
  for (;;) {
    while (errands.empty()) errand_added.wait(driver_lock);
    Errand errand = std::move(errands.front());
    errands.pop_front();
    driver_lock.unlock();
    usleep(CALLBACK_DELAY_MICROSECONDS);
    driver_lock.lock();
    errand.stream->run_until(errand.count);
  }
}

}  // namespace

void Stream::push(Work work) {
  pending.push_back(std::move(work));
  queued++;
}

void Stream::run_until(u64 count) {
  std::shared_ptr<Stream> alive = shared_from_this();
  while (finished < count) {
    if (busy) {
      work_finished.wait(driver_lock);
      continue;
    }
    busy = true;
    Work& work = pending.front();
    if (work.is_callback) {
      driver_lock.unlock();
      work.run();
      driver_lock.lock();
    } else if (!device_error(device)) {
      work.run();
    }
    pending.pop_front();
    finished++;
    busy = false;
    work_finished.notify_all();
  }
}

bool Stream::poll(u64 count) {
  if (finished < count && polled < count) {
    polled = count;
    return false;
  }
  run_until(count);
  return true;
}

bool Stream::has_callback() const {
  return std::any_of(pending.begin(), pending.end(), [](auto& work) { return work.is_callback; });
}

Stream* create_stream(int device) {
  streams.push_back(std::make_shared<Stream>());
  streams.back()->device = device;
  return streams.back().get();
}

void destroy_stream(Stream* stream) {
  stream->run_all();
  streams.erase(std::find(streams.begin(), streams.end(), stream->shared_from_this()));
}

bool is_live(const Stream* stream) {
  return std::any_of(streams.begin(), streams.end(), [=](auto& s) { return s.get() == stream; });
}

void run_all_streams() {
  // A copy, since the list can change while a callback runs.
  for (auto& stream : std::vector(streams)) stream->run_all();
}

void run_soon(Stream* stream) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(run_errands).detach(); });
  errands.push_back({stream->shared_from_this(), stream->queued});
  errand_added.notify_one();
}

const char* pending_use(Range range) {
  for (auto& stream : streams) {
    for (const Work& work : stream->pending) {
      for (Range used : work.uses) {
        if (used.overlaps(range)) return work.name;
      }
    }
  }
  return nullptr;
}

}  // namespace emu
