// The driver API: modules and launches. The PTX is read only for which kernels it declares.
#include <cstdio>
#include <cstring>
#include <list>
#include <string>

#include "driver.h"
#include "grid.h"
#include "memory.h"
#include "modules.h"

using namespace emu;

namespace {

struct Function {
  Kernel* kernel;
  int device;
};

struct LoadedPtx {
  std::string text;
  int device;
  std::list<Function> functions;
};

constexpr int FUNCTION_MAX_THREADS_PER_BLOCK = 0;

}  // namespace

EMU_EXPORT Result cuModuleLoadData(LoadedPtx** module, const char* text) {
  take_time_to_start();
  ENTER_CONTEXT();
  if (!strstr(text, ".version ")) return INVALID_PTX;
  *module = new LoadedPtx{text, current_device->ordinal, {}};
  return SUCCESS;
}

EMU_EXPORT Result cuModuleUnload(LoadedPtx* module) {
  ENTER_CONTEXT();
  delete module;
  return SUCCESS;
}

EMU_EXPORT Result cuModuleGetFunction(Function** function, LoadedPtx* module, const char* name) {
  ENTER_CONTEXT();
  const char* entry = strstr(module->text.c_str(), (".entry " + std::string(name) + "(").c_str());
  if (!entry) return NOT_FOUND;
  Kernel* kernel = find_kernel(name);
  if (!kernel) fault("the PTX has a kernel named %s, but no source that was built has", name);
  u32 declared, actual = kernel->entry->args_size;
  if (sscanf(entry, "%*[^[)][%u]", &declared) == 1 && declared != actual) {
    fault("%s takes %u bytes, but %u in its PTX; run scripts/build-ptx", name, actual, declared);
  }
  if (actual > MAX_ARGS_SIZE) return INVALID_PTX;
  *function = &module->functions.emplace_back(Function{kernel, module->device});
  return SUCCESS;
}

EMU_EXPORT Result cuFuncGetAttribute(int* value, int attribute, Function* function) {
  ENTER_CONTEXT();
  // Registers and the like are known only to ptxas.
  *value = attribute == FUNCTION_MAX_THREADS_PER_BLOCK ? function->kernel->entry->max_threads : 0;
  return SUCCESS;
}

EMU_EXPORT Result cuFuncSetAttribute(Function*, int, int) {
  ENTER_CONTEXT();
  return SUCCESS;
}

EMU_EXPORT Result cuFuncSetCacheConfig(Function*, int) {
  ENTER_CONTEXT();
  return SUCCESS;
}

EMU_EXPORT Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads,
                                                              size_t) {
  ENTER_CONTEXT();
  if (threads <= 0) return INVALID_VALUE;
  *blocks = std::min(32, 2048 / threads);
  return SUCCESS;
}

EMU_EXPORT Result cuLaunchKernel(Function* function, u32 blocks, u32 grid_y, u32 grid_z,
                                 u32 threads, u32 block_y, u32 block_z, u32 dynamic_shared,
                                 Stream* stream, void** parameters, void** extra) {
  ENTER_STREAM(stream);
  Kernel* kernel = function->kernel;
  if (function->device != stream->device) return INVALID_HANDLE;
  if (!blocks || blocks >> 31 || !threads || !parameters ||
      threads > std::min(MAX_THREADS, kernel->entry->max_threads)) {
    return INVALID_VALUE;
  }
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || dynamic_shared || extra) {
    return NOT_SUPPORTED;
  }

  auto* bytes = static_cast<const u8*>(parameters[0]);
  std::vector<u8> args(bytes, bytes + kernel->entry->args_size);
  std::vector<Range> uses;
  for (const Buffer* buffer : buffers_named_in({u64(args.data()), args.size()})) {
    if (buffer->device != HOST && buffer->device != stream->device) {
      fault("kernel %s runs on device %d, but was given memory of device %d", kernel->name.c_str(),
            stream->device, buffer->device);
    }
    uses.push_back(*buffer);
  }
  stream->push({kernel->name.c_str(), std::move(uses),
                [=] { run_grid(*kernel, blocks, threads, args.data()); }});
  return SUCCESS;
}
