// The driver API: streams, events and callbacks.
#include <chrono>

#include "driver.h"

using namespace emu;

namespace {

using Clock = std::chrono::steady_clock;

// A point in a stream. Recording again makes a new one, and leaves earlier waits with the old.
struct Event {
  bool timed;
  std::shared_ptr<Stream> stream;
  u64 position;
  std::shared_ptr<Clock::time_point> time;

  bool reached() const { return !stream || stream->finished >= position; }
  void wait() const {
    if (stream) stream->run_until(position);
  }
};

constexpr u32 EVENT_DISABLE_TIMING = 2;

void add_callback(Stream* stream, std::function<void()> callback) {
  stream->push({"a callback", {}, std::move(callback), true});
  run_soon(stream);
}

}  // namespace

EMU_EXPORT Result cuStreamCreate(Stream** stream, u32) {
  ENTER_CONTEXT();
  *stream = create_stream(current_device->ordinal);
  return SUCCESS;
}

EMU_EXPORT Result cuStreamCreateWithPriority(Stream** stream, u32, int) {
  ENTER_CONTEXT();
  *stream = create_stream(current_device->ordinal);
  return SUCCESS;
}

EMU_EXPORT Result cuStreamDestroy_v2(Stream* stream) {
  ENTER_CONTEXT();
  if (!is_live(stream)) return INVALID_HANDLE;
  destroy_stream(stream);
  return SUCCESS;
}

EMU_EXPORT Result cuStreamSynchronize(Stream* stream) {
  ENTER_STREAM(stream);
  stream->run_all();
  return current_device->error;
}

EMU_EXPORT Result cuStreamQuery(Stream* stream) {
  ENTER_STREAM(stream);
  return stream->poll(stream->queued) ? current_device->error.load() : NOT_READY;
}

EMU_EXPORT Result cuStreamWaitEvent(Stream* stream, Event* event, u32) {
  ENTER_STREAM(stream);
  stream->push({"a wait", {}, [event = *event] { event.wait(); }});
  return SUCCESS;
}

EMU_EXPORT Result cuStreamAddCallback(Stream* stream, void (*callback)(Stream*, Result, void*),
                                      void* data, u32) {
  Stream* handle = stream;
  ENTER_STREAM(stream);
  int device = stream->device;
  add_callback(stream, [=] { callback(handle, device_error(device), data); });
  return SUCCESS;
}

EMU_EXPORT Result cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  ENTER_STREAM(stream);
  int device = stream->device;
  // Unlike a callback, a host function is skipped after an error.
  add_callback(stream, [=] {
    if (!device_error(device)) function(data);
  });
  return SUCCESS;
}

EMU_EXPORT Result cuEventCreate(Event** event, u32 flags) {
  ENTER_CONTEXT();
  *event = new Event{!(flags & EVENT_DISABLE_TIMING), nullptr, 0, nullptr};
  return SUCCESS;
}

EMU_EXPORT Result cuEventDestroy_v2(Event* event) {
  ENTER_CONTEXT();
  delete event;
  return SUCCESS;
}

EMU_EXPORT Result cuEventRecord(Event* event, Stream* stream) {
  ENTER_STREAM(stream);
  auto time = std::make_shared<Clock::time_point>();
  stream->push({"an event", {}, [time] { *time = Clock::now(); }});
  *event = {event->timed, stream->shared_from_this(), stream->queued, time};
  return SUCCESS;
}

EMU_EXPORT Result cuEventSynchronize(Event* event) {
  ENTER_CONTEXT();
  event->wait();
  return current_device->error;
}

EMU_EXPORT Result cuEventQuery(Event* event) {
  ENTER_CONTEXT();
  if (!event->reached() && !event->stream->poll(event->position)) return NOT_READY;
  return current_device->error;
}

EMU_EXPORT Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  ENTER_CONTEXT();
  if (!start->timed || !end->timed || !start->stream || !end->stream) return INVALID_HANDLE;
  if (!start->reached() || !end->reached()) return NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return SUCCESS;
}
