#include "support.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace emu {

void fault(const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "emulator: %s\n", message);
  abort();
}

void print_source(const void* return_address) {
  Dl_info object;
  if (!return_address || !dladdr(return_address, &object)) return;
  char offset[32];
  snprintf(offset, sizeof offset, "%#llx", u64(return_address) - u64(object.dli_fbase) - 1);
  const char* command[] = {"addr2line", "-pie", object.dli_fname, offset, nullptr};

  posix_spawn_file_actions_t to_stderr;
  posix_spawn_file_actions_init(&to_stderr);
  posix_spawn_file_actions_adddup2(&to_stderr, STDERR_FILENO, STDOUT_FILENO);
  pid_t child;
  fputs("  at ", stderr);
  if (posix_spawnp(&child, command[0], &to_stderr, nullptr, const_cast<char**>(command), environ)) {
    fprintf(stderr, "%s+%s\n", object.dli_fname, offset);
  } else {
    waitpid(child, nullptr, 0);
  }
  posix_spawn_file_actions_destroy(&to_stderr);
}

u64 setting(const char* name, u64 otherwise) {
  const char* text = getenv(name);
  if (!text || !*text) return otherwise;
  char* end;
  u64 number = strtoull(text, &end, 10);
  if (*end || *text == '-') fault("%s must be a whole number, not \"%s\"", name, text);
  return number;
}

void* reserve(u64 size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) fault("cannot reserve %llu bytes of address space", size);
  // A core dump would walk all of it.
  madvise(start, size, MADV_DONTDUMP);
  return start;
}

}  // namespace emu
