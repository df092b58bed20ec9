// The driver API: allocations, copies and fills. Also the two calls that a buffer pool makes.
#include <algorithm>
#include <cstring>

#include "driver.h"
#include "memory.h"
#include "pinned.h"
#include "stats.h"

using namespace emu;

namespace {

Result allocate_on_device(u64* address, u64 size) {
  int device = current_device->ordinal;
  auto fits = [&] { return size <= device_capacity() - bytes_allocated(device); };
  // Queued frees may make room.
  if (!fits()) run_all_streams();
  if (!fits() || !(*address = allocate(size, device))) return OUT_OF_MEMORY;
  totals.device_allocations++;
  totals.peak_device_bytes = std::max(totals.peak_device_bytes, bytes_allocated(device));
  return SUCCESS;
}

bool is_allocation(u64 address, bool pinned) {
  const Buffer* allocation = find_allocation(address);
  return allocation && allocation->start == address && (allocation->device == HOST) == pinned;
}

// Freeing waits for the device, as it does in the real driver.
Result free_now(u64 address, bool pinned) {
  if (!address) return SUCCESS;
  run_all_streams();
  if (!is_allocation(address, pinned)) return INVALID_VALUE;
  release(address);
  return SUCCESS;
}

// Whether a range on the device is valid, as the real driver sees it. That knows nothing of pools.
bool on_device(Range range) {
  const Buffer* allocation = find_allocation(range.start);
  return allocation && allocation->device != HOST && allocation->covers(range);
}

// Null where earlier work may rightly touch the range first.
std::shared_ptr<PinnedWatch> watch(Range range, PinnedWatch::Role role, const Stream* stream) {
  if (!CHECKS || pending_use(range) || stream->has_callback()) return nullptr;
  return std::make_shared<PinnedWatch>(range, role);
}

Result upload(Range to, const void* source, Stream* stream) {
  if (!to.size) return SUCCESS;
  if (!on_device(to)) return INVALID_VALUE;
  check_bounds(to, "upload");
  totals.bytes_to_device += to.size;
  auto copy_from = [to](const u8* bytes) {
    check_bounds(to, "upload");
    memcpy(to.bytes(), bytes, to.size);
    mark_written(to);
  };
  Range from{u64(source), to.size};
  if (!find_allocation(from.start)) {
    // The driver has read pageable memory by the time it returns.
    std::vector<u8> staged(from.bytes(), from.bytes() + from.size);
    stream->push({"an upload", {to}, [=, bytes = std::move(staged)] { copy_from(bytes.data()); }});
    return SUCCESS;
  }
  check_bounds(from, "upload from pinned memory");
  auto watched = watch(from, PinnedWatch::SOURCE, stream);
  stream->push({"an upload", {to, from}, [=] {
                  if (watched) watched->finish();
                  copy_from(from.bytes());
                }});
  return SUCCESS;
}

Result download(void* target, Range from, Stream* stream) {
  if (!from.size) return SUCCESS;
  if (!on_device(from)) return INVALID_VALUE;
  check_bounds(from, "download");
  totals.bytes_to_host += from.size;
  Range to{u64(target), from.size};
  bool pinned = find_allocation(to.start);
  if (pinned) check_bounds(to, "download to pinned memory");
  auto watched = pinned ? watch(to, PinnedWatch::DESTINATION, stream) : nullptr;
  stream->push({"a download", {to, from}, [=] {
                  check_bounds(from, "download");
                  if (watched) watched->finish();
                  memcpy(to.bytes(), from.bytes(), to.size);
                }});
  // A copy to pageable memory has finished by the time the driver returns.
  if (!pinned) stream->run_all();
  return current_device->error;
}

Result copy_on_device(Range to, u64 source, Stream* stream) {
  if (!to.size) return SUCCESS;
  Range from{source, to.size};
  if (!on_device(to) || !on_device(from)) return INVALID_VALUE;
  stream->push({"a copy", {to, from}, [=] {
                  check_bounds(from, "copy");
                  check_bounds(to, "copy");
                  memmove(to.bytes(), from.bytes(), to.size);
                  copy_written(to, from.start);
                }});
  return SUCCESS;
}

template <class T> Result fill(u64 start, T value, u64 count, Stream* stream) {
  if (!count) return SUCCESS;
  Range range{start, count * sizeof(T)};
  if (start % sizeof(T) || !on_device(range)) return INVALID_VALUE;
  stream->push({"a memset", {range}, [=] {
                  check_bounds(range, "memset");
                  std::fill_n(reinterpret_cast<T*>(start), count, value);
                  mark_written(range);
                }});
  return SUCCESS;
}

Result then_wait(Result queued) {
  if (queued) return queued;
  resolve(nullptr)->run_all();
  return current_device->error;
}

}  // namespace

EMU_EXPORT void emuBufferTake(u64 start, size_t size) {
  std::lock_guard held(driver_lock);
  if (size) take_buffer({start, size});
}

EMU_EXPORT void emuBufferReturn(u64 start, size_t size) {
  std::lock_guard held(driver_lock);
  if (!size) return;
  if (const char* user = pending_use({start, size})) {
    fault("missing sync: the %zu-byte buffer at %#llx was returned while pending work uses it: %s",
          size, start, user);
  }
  return_buffer({start, size});
}

EMU_EXPORT Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER_CONTEXT();
  *total = device_capacity();
  *free = *total - bytes_allocated(current_device->ordinal);
  return SUCCESS;
}

EMU_EXPORT Result cuMemAlloc_v2(u64* address, size_t size) {
  ENTER_CONTEXT();
  return size ? allocate_on_device(address, size) : INVALID_VALUE;
}

EMU_EXPORT Result cuMemAllocAsync(u64* address, size_t size, Stream* stream) {
  ENTER_STREAM(stream);
  *address = 0;
  return size ? allocate_on_device(address, size) : SUCCESS;
}

EMU_EXPORT Result cuMemHostAlloc(u64* address, size_t size, u32) {
  ENTER_CONTEXT();
  *address = 0;
  if (!size) return SUCCESS;
  if (!(*address = allocate(size, HOST))) return OUT_OF_MEMORY;
  totals.pinned_allocations++;
  totals.peak_pinned_bytes = std::max(totals.peak_pinned_bytes, bytes_allocated(HOST));
  return SUCCESS;
}

EMU_EXPORT Result cuMemHostGetDevicePointer_v2(u64* on_device, u64 on_host, u32) {
  ENTER_CONTEXT();
  *on_device = on_host;
  return find_allocation(on_host) ? SUCCESS : INVALID_VALUE;
}

EMU_EXPORT Result cuMemFree_v2(u64 address) {
  ENTER_CONTEXT();
  return free_now(address, false);
}

EMU_EXPORT Result cuMemFreeHost(u64 address) {
  ENTER_CONTEXT();
  return free_now(address, true);
}

EMU_EXPORT Result cuMemFreeAsync(u64 address, Stream* stream) {
  ENTER_STREAM(stream);
  if (!address) return SUCCESS;
  if (!is_allocation(address, false)) return INVALID_VALUE;
  stream->push({"a free", {}, [=] {
                  if (!is_allocation(address, false)) fault("%#llx was freed twice", address);
                  release(address);
                }});
  return SUCCESS;
}

EMU_EXPORT Result cuMemcpyHtoDAsync_v2(u64 to, const void* from, size_t size, Stream* stream) {
  ENTER_STREAM(stream);
  return upload({to, size}, from, stream);
}

EMU_EXPORT Result cuMemcpyDtoHAsync_v2(void* to, u64 from, size_t size, Stream* stream) {
  ENTER_STREAM(stream);
  return download(to, {from, size}, stream);
}

EMU_EXPORT Result cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t size, Stream* stream) {
  ENTER_STREAM(stream);
  return copy_on_device({to, size}, from, stream);
}

EMU_EXPORT Result cuMemsetD8Async(u64 to, u8 value, size_t count, Stream* stream) {
  ENTER_STREAM(stream);
  return fill(to, value, count, stream);
}

EMU_EXPORT Result cuMemsetD32Async(u64 to, u32 value, size_t count, Stream* stream) {
  ENTER_STREAM(stream);
  return fill(to, value, count, stream);
}

EMU_EXPORT Result cuMemcpyHtoD_v2(u64 to, const void* from, size_t size) {
  ENTER_CONTEXT();
  return then_wait(upload({to, size}, from, resolve(nullptr)));
}

EMU_EXPORT Result cuMemcpyDtoH_v2(void* to, u64 from, size_t size) {
  ENTER_CONTEXT();
  return then_wait(download(to, {from, size}, resolve(nullptr)));
}

// These two do not wait, despite their names.

EMU_EXPORT Result cuMemcpyDtoD_v2(u64 to, u64 from, size_t size) {
  ENTER_CONTEXT();
  return copy_on_device({to, size}, from, resolve(nullptr));
}

EMU_EXPORT Result cuMemsetD8_v2(u64 to, u8 value, size_t count) {
  ENTER_CONTEXT();
  return fill(to, value, count, resolve(nullptr));
}
