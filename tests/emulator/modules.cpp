#include "modules.h"

#include <cxxabi.h>
#include <dirent.h>
#include <dlfcn.h>
#include <elf.h>
#include <link.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "memory.h"

namespace emu {
namespace {

struct Object {
  void* handle;
  Module module;
};

std::vector<Kernel*>& kernels = *new std::vector<Kernel*>;

std::vector<char> read_file(const std::string& path) {
  FILE* file = fopen(path.c_str(), "rb");
  if (!file) fault("cannot open %s", path.c_str());
  fseek(file, 0, SEEK_END);
  std::vector<char> bytes(ftell(file));
  rewind(file);
  if (fread(bytes.data(), bytes.size(), 1, file) != 1) fault("cannot read %s", path.c_str());
  fclose(file);
  return bytes;
}

// The symbol table gives the exact extent of each __shared__ variable.
Module map_module(const std::string& path, u64 base) {
  std::vector<char> image = read_file(path);
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image.data());
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(&image[header->e_shoff]);
  auto* variables = new std::vector<SharedVariable>;
  Module module{};
  module.variables = variables;

  for (const Elf64_Shdr* section = sections; section != sections + header->e_shnum; section++) {
    if (section->sh_type == SHT_NOBITS) {
      module.constants = {base, section->sh_addr};
      module.shared = {base + section->sh_addr, section->sh_size};
    }
    if (section->sh_type != SHT_SYMTAB) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(&image[section->sh_offset]);
    const char* names = &image[sections[section->sh_link].sh_offset];
    for (u64 i = 0; i < section->sh_size / sizeof *symbols; i++) {
      const Elf64_Sym& symbol = symbols[i];
      if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT && symbol.st_shndx < header->e_shnum &&
          sections[symbol.st_shndx].sh_type == SHT_NOBITS) {
        variables->push_back({{base + symbol.st_value, symbol.st_size}, names + symbol.st_name});
      }
    }
  }

  // A wide access may start at the last byte.
  u64 padded = module.shared.size + 16;
  module.shared_state = static_cast<u8*>(reserve(padded));
  module.shared_history = static_cast<History*>(reserve(padded * sizeof(History)));
  for (const Range& variable : *variables) {
    memset(module.shared_state + (variable.start - module.shared.start), 1, variable.size);
  }
  return module;
}

// Opens every shared object in the `kernels` directory beside this library.
std::vector<Object>* open_objects() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&open_objects), &self);
  std::string directory = self.dli_fname;
  directory.replace(directory.rfind('/') + 1, std::string::npos, "kernels/");
  DIR* listing = opendir(directory.c_str());
  if (!listing) fault("cannot list %s", directory.c_str());

  auto* objects = new std::vector<Object>;
  while (const dirent* file = readdir(listing)) {
    const char* extension = strrchr(file->d_name, '.');
    if (!extension || strcmp(extension, ".so")) continue;
    std::string path = directory + file->d_name;
    void* handle = dlopen(path.c_str(), RTLD_NOW);
    link_map* loaded;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &loaded)) fault("%s", dlerror());
    objects->push_back({handle, map_module(path, loaded->l_addr)});
  }
  closedir(listing);
  return objects;
}

}  // namespace

Kernel* find_kernel(const std::string& name) {
  for (Kernel* kernel : kernels) {
    if (kernel->name == name) return kernel;
  }
  static const std::vector<Object>* objects = open_objects();
  Kernel* found = nullptr;
  for (const Object& object : *objects) {
    void* entry = dlsym(object.handle, ("emu_kernel_" + name).c_str());
    if (!entry) continue;
    if (found) fault("two sources define a kernel named %s", name.c_str());
    found = new Kernel{name, static_cast<const Entry*>(entry), &object.module, {}};
    kernels.push_back(found);
  }
  return found;
}

const std::vector<Kernel*>& found_kernels() { return kernels; }

void describe_shared(const Module& module, u64 address, char* text, size_t capacity) {
  auto offset = [=](const Range& range) { return static_cast<long long>(address - range.start); };
  auto distance = [=](const Range& range) { return llabs(offset(range) - range.size / 2); };
  const SharedVariable* nearest = &module.variables->front();
  for (const SharedVariable& variable : *module.variables) {
    if (distance(variable) < distance(*nearest)) nearest = &variable;
  }
  char* readable = abi::__cxa_demangle(nearest->name.c_str(), nullptr, nullptr, nullptr);
  snprintf(text, capacity, "offset %lld of the %llu-byte shared variable %s", offset(*nearest),
           nearest->size, readable ? readable : nearest->name.c_str());
  free(readable);
}

}  // namespace emu
