#include "stats.h"

#include <cstdio>
#include <cstdlib>

#include "driver.h"
#include "modules.h"

namespace emu {

Totals totals;

namespace {

void write_calls(FILE* file) {
  const char* comma = "";
  for (const Call* call = Call::newest; call; call = call->next, comma = ",") {
    fprintf(file, "%s\n    \"%s\": %llu", comma, call->name, call->count.load());
  }
}

void write_kernels(FILE* file) {
  const char* comma = "";
  for (const Kernel* kernel : found_kernels()) {
    const KernelStats& stats = kernel->stats;
    if (!stats.launches) continue;
    double utilisation = stats.warp_steps ? stats.thread_steps / (32.0 * stats.warp_steps) : 1;
    fprintf(file,
            "%s\n    \"%s\": {\"launches\": %llu, \"warps\": %llu, \"work\": %llu, "
            "\"lane_utilisation\": %.4f, \"longest_thread\": %llu}",
            comma, kernel->name.c_str(), stats.launches, stats.warps, stats.thread_steps,
            utilisation, stats.longest_thread);
    comma = ",";
  }
}

__attribute__((destructor)) void write_stats() {
  const char* path = getenv("HSCAN_EMULATOR_STATS");
  if (!path || !*path) return;
  std::lock_guard held(driver_lock);
  FILE* file = fopen(path, "w");
  if (!file) fault("cannot write %s", path);
  fprintf(file,
          "{\n  \"checks\": %s,\n"
          "  \"device_allocations\": %llu,\n  \"pinned_allocations\": %llu,\n"
          "  \"peak_device_bytes\": %llu,\n  \"peak_pinned_bytes\": %llu,\n"
          "  \"bytes_to_device\": %llu,\n  \"bytes_to_host\": %llu,\n"
          "  \"peak_starting_threads\": %llu,\n  \"calls\": {",
          CHECKS ? "true" : "false", totals.device_allocations, totals.pinned_allocations,
          totals.peak_device_bytes, totals.peak_pinned_bytes, totals.bytes_to_device,
          totals.bytes_to_host, totals.peak_starting_threads);
  write_calls(file);
  fputs("\n  },\n  \"kernels\": {", file);
  write_kernels(file);
  fputs("\n  }\n}\n", file);
  fclose(file);
}

}  // namespace
}  // namespace emu
