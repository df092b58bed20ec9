// The driver API: devices, contexts and errors.
#include <cstdio>
#include <cstring>

#include "driver.h"

using namespace emu;

namespace {

struct Attribute {
  int id, value;
};

// An H100's, but for the multiprocessors: a host that sizes its grids by them would otherwise
// start thousands of idle threads for every small test.
constexpr Attribute ATTRIBUTES[] = {
    {1, 1024},        // MAX_THREADS_PER_BLOCK
    {2, 1024},        // MAX_BLOCK_DIM_X
    {5, 0x7fffffff},  // MAX_GRID_DIM_X
    {8, 48 << 10},    // MAX_SHARED_MEMORY_PER_BLOCK
    {9, 64 << 10},    // TOTAL_CONSTANT_MEMORY
    {10, 32},         // WARP_SIZE
    {12, 64 << 10},   // MAX_REGISTERS_PER_BLOCK
    {13, 1980000},    // CLOCK_RATE
    {16, 4},          // MULTIPROCESSOR_COUNT
    {19, 1},          // CAN_MAP_HOST_MEMORY
    {31, 1},          // CONCURRENT_KERNELS
    {36, 2619000},    // MEMORY_CLOCK_RATE
    {37, 5120},       // GLOBAL_MEMORY_BUS_WIDTH
    {38, 50 << 20},   // L2_CACHE_SIZE
    {39, 2048},       // MAX_THREADS_PER_MULTIPROCESSOR
    {40, 3},          // ASYNC_ENGINE_COUNT
    {41, 1},          // UNIFIED_ADDRESSING
    {75, 9},          // COMPUTE_CAPABILITY_MAJOR
    {81, 228 << 10},  // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    {115, 1},         // MEMORY_POOLS_SUPPORTED
};

struct ErrorText {
  int code;
  const char *name, *description;
};

constexpr ErrorText ERRORS[] = {
    {0, "CUDA_SUCCESS", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {100, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {214, "CUDA_ERROR_ECC_UNCORRECTABLE", "uncorrectable ECC error encountered"},
    {218, "CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"},
    {222, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "unsupported PTX version"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"},
    {500, "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {600, "CUDA_ERROR_NOT_READY", "device not ready"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {719, "CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {999, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

ErrorText error_text(int code) {
  for (const ErrorText& text : ERRORS) {
    if (text.code == code) return text;
  }
  return {code, nullptr, nullptr};
}

}  // namespace

#define ENTER_DEVICE(ordinal) \
  ENTER();                    \
  if (!find_device(ordinal)) return INVALID_DEVICE

EMU_EXPORT Result cuGetErrorName(int code, const char** name) {
  *name = error_text(code).name;
  return *name ? SUCCESS : INVALID_VALUE;
}

EMU_EXPORT Result cuGetErrorString(int code, const char** description) {
  *description = error_text(code).description;
  return *description ? SUCCESS : INVALID_VALUE;
}

EMU_EXPORT Result cuInit(u32) {
  ENTER();
  take_time_to_start();
  return device_count() ? SUCCESS : NO_DEVICE;
}

EMU_EXPORT Result cuDriverGetVersion(int* version) {
  ENTER();
  *version = 12040;
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceGetCount(int* count) {
  ENTER();
  *count = device_count();
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceGet(int* device, int ordinal) {
  ENTER_DEVICE(ordinal);
  *device = ordinal;
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceGetName(char* name, int capacity, int device) {
  ENTER_DEVICE(device);
  snprintf(name, capacity, "hscan emulator %d", device);
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceGetUuid(char* uuid, int device) {
  ENTER_DEVICE(device);
  memcpy(uuid, "emulator....", 12);
  memcpy(uuid + 12, &device, 4);
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceTotalMem_v2(size_t* bytes, int device) {
  ENTER_DEVICE(device);
  *bytes = device_capacity();
  return SUCCESS;
}

EMU_EXPORT Result cuDeviceGetAttribute(int* value, int id, int device) {
  ENTER_DEVICE(device);
  *value = 0;
  for (const Attribute& attribute : ATTRIBUTES) {
    if (attribute.id == id) *value = attribute.value;
  }
  return SUCCESS;
}

EMU_EXPORT Result cuDevicePrimaryCtxRetain(Device** context, int device) {
  ENTER_DEVICE(device);
  *context = find_device(device);
  return SUCCESS;
}

EMU_EXPORT Result cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER_DEVICE(device);
  return SUCCESS;
}

EMU_EXPORT Result cuDevicePrimaryCtxSetFlags_v2(int device, u32) {
  ENTER_DEVICE(device);
  return SUCCESS;
}

EMU_EXPORT Result cuCtxGetCurrent(Device** context) {
  ENTER();
  *context = current_device;
  return SUCCESS;
}

EMU_EXPORT Result cuCtxSetCurrent(Device* context) {
  ENTER();
  current_device = context;
  return SUCCESS;
}

EMU_EXPORT Result cuCtxGetDevice(int* device) {
  ENTER_CONTEXT();
  *device = current_device->ordinal;
  return SUCCESS;
}

EMU_EXPORT Result cuCtxSetFlags(u32) {
  ENTER_CONTEXT();
  return SUCCESS;
}

EMU_EXPORT Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER_CONTEXT();
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}

EMU_EXPORT Result cuCtxSynchronize() {
  ENTER_CONTEXT();
  run_all_streams();
  return current_device->error;
}
