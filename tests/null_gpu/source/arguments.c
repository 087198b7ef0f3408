// The device addresses among a kernel's arguments, for the trace. Its ELF image has the arguments' sizes.
#include "null_gpu.h"

enum { MOST_ARGUMENTS = 1024, MOST_SYMBOLS = 1 << 17 };

struct function {
  const char *name;
  const char *image;  // ELF, or a fat binary.
  int count;
  uint16_t *sizes;
};

// A fat binary holds an image for each architecture, which all have the same arguments.
struct fat_binary { uint32_t magic; uint16_t version, header_size; uint64_t size; };
struct fat_entry {
  uint16_t kind, version;
  uint32_t header_size;
  uint64_t size;
  uint32_t compressed_size, unused[5];
  uint64_t flags, reserved, expanded_size;
};
enum { FAT_MAGIC = 0xba55ed50, KIND_ELF = 2, FLAG_LZ4 = 0x2000 };

static size_t lz4_length(size_t length, const uint8_t **in) {
  if (length == 15) do length += **in; while (*(*in)++ == 255);
  return length;
}

static void lz4_expand(const uint8_t *in, size_t size, uint8_t *out) {
  for (const uint8_t *end = in + size; in < end;) {
    uint8_t token = *in++;
    for (size_t literals = lz4_length(token >> 4, &in); literals; literals--) *out++ = *in++;
    if (in >= end) break;
    size_t distance = in[0] | in[1] << 8;
    in += 2;
    for (size_t repeated = lz4_length(token & 15, &in) + 4; repeated; repeated--, out++) *out = *(out - distance);
  }
}

// The section .nv.info.NAME is a list of attributes, with one for each argument.
struct attribute { uint8_t format, kind; uint16_t size; };
struct argument { uint32_t index; uint16_t ordinal, offset; uint32_t other : 18, size : 14; };
enum { FORMAT_WITH_DATA = 4, KIND_ARGUMENT = 0x17 };

static void read_attributes(struct function *function, const char *at, const char *end) {
  while (at < end) {
    const struct attribute *attribute = (void *)at;
    const struct argument *argument = (void *)(attribute + 1);
    if (attribute->kind == KIND_ARGUMENT && argument->ordinal < MOST_ARGUMENTS) {
      function->sizes[argument->ordinal] = argument->size;
      function->count++;
    }
    at += sizeof *attribute + (attribute->format == FORMAT_WITH_DATA ? attribute->size : 0);
  }
}

static void read_elf(struct function *function, const char *image) {
  const Elf64_Ehdr *elf = (void *)image;
  const Elf64_Shdr *sections = (void *)(image + elf->e_shoff);
  for (const Elf64_Shdr *section = sections; section < sections + elf->e_shnum; section++) {
    const char *name = image + sections[elf->e_shstrndx].sh_offset + section->sh_name;
    if (!strncmp(name, ".nv.info.", 9) && !strcmp(name + 9, function->name))
      read_attributes(function, image + section->sh_offset, image + section->sh_offset + section->sh_size);
  }
}

static void read_fat_binary(struct function *function, const struct fat_binary *fat) {
  const char *at = (char *)fat + fat->header_size, *end = at + fat->size;
  while (at < end && !function->count) {
    const struct fat_entry *entry = (void *)at;
    const char *content = at + entry->header_size;
    at = content + entry->size;
    if (entry->kind != KIND_ELF) continue;
    char *expanded = entry->flags & FLAG_LZ4 ? malloc(entry->expanded_size) : 0;
    if (expanded) lz4_expand(content, entry->compressed_size, expanded);
    if (!memcmp(expanded ?: content, ELFMAG, SELFMAG)) read_elf(function, expanded ?: content);
    free(expanded);
  }
}

static void read_sizes(struct function *function) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  if (!function->sizes) {
    function->sizes = calloc(MOST_ARGUMENTS, sizeof *function->sizes);
    if (!memcmp(function->image, ELFMAG, SELFMAG)) read_elf(function, function->image);
    else if (*(uint32_t *)function->image == FAT_MAGIC) read_fat_binary(function, (void *)function->image);
  }
  pthread_mutex_unlock(&lock);
}

void describe_kernel(struct work *work, const void *handle, void **arguments) {
  struct function *function = (void *)handle;
  work->name = "kernel";
  work->is_kernel = 1;
  work->count = 0;
  if (!tracing || !function) return;
  read_sizes(function);
  work->name = function->name;
  for (int i = 0; arguments && i < function->count; i++) add_addresses(work, arguments[i], function->sizes[i]);
}

int do_cuModuleGetFunction(struct function **out, const char *image, const char *name) {
  *out = calloc(1, sizeof **out);
  **out = (struct function){strdup(name), image};
  return 0;
}

// The kernels that libraries register as they load, in a hash table by their symbol on the host.
static struct registered { const void *symbol; struct function function; } registered[MOST_SYMBOLS];

static struct registered *place(const void *symbol) {
  size_t index = (uintptr_t)symbol / 8 % MOST_SYMBOLS;
  while (registered[index].symbol && registered[index].symbol != symbol) index = (index + 1) % MOST_SYMBOLS;
  return registered + index;
}

struct fat_wrapper { int magic, version; const char *image; };
void *do___cudaRegisterFatBinary(struct fat_wrapper *wrapper) { return wrapper; }
void do___cudaRegisterFunction(struct fat_wrapper *wrapper, const void *symbol, char *unused, const char *name) {
  if (tracing) *place(symbol) = (struct registered){symbol, {name, wrapper->image}};
}
int do_cudaGetFuncBySymbol(void **out, const void *symbol) {
  static struct function unknown = {"kernel", "none"};
  *out = place(symbol)->symbol ? &place(symbol)->function : &unknown;
  return 0;
}
