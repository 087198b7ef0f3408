// Modules, and launching their kernels.
#include "null_gpu.h"

// XLA's small constants are initialised variables in a module's ELF image, and the host may read them back.
HANDLE(cuModuleLoadDataEx)
int do_cuModuleLoadData(void **out, const Elf64_Ehdr *elf) {
  if (memcmp(elf, ELFMAG, SELFMAG)) {  // A fat binary of TensorFlow's own, which stays in memory.
    *out = (void *)elf;
    return 0;
  }
  size_t size = elf->e_shoff + elf->e_shnum * sizeof(Elf64_Shdr);
  *out = memcpy(malloc(size), elf, size);
  return 0;
}
SAME(cuModuleLoadFatBinary, cuModuleLoadData)

int do_cuModuleGetGlobal_v2(void **out, size_t *size, char *image, const char *name) {
  if (memcmp(image, ELFMAG, SELFMAG)) return CUDA_ERROR_NOT_FOUND;
  Elf64_Ehdr *elf = (Elf64_Ehdr *)image;
  Elf64_Shdr *sections = (Elf64_Shdr *)(image + elf->e_shoff);
  for (Elf64_Shdr *table = sections; table < sections + elf->e_shnum; table++) {
    Elf64_Sym *symbols = (Elf64_Sym *)(image + table->sh_offset);
    for (size_t i = 0; table->sh_type == SHT_SYMTAB && i < table->sh_size / sizeof *symbols; i++) {
      if (strcmp(image + sections[table->sh_link].sh_offset + symbols[i].st_name, name)) continue;
      Elf64_Shdr *home = sections + symbols[i].st_shndx;
      int status = allocate(out, symbols[i].st_size);
      if (size) *size = symbols[i].st_size;
      if (!status && home->sh_type != SHT_NOBITS)
        copy_bytes(*out, image + home->sh_offset + symbols[i].st_value, symbols[i].st_size);
      return status;
    }
  }
  return CUDA_ERROR_NOT_FOUND;
}

int do_cuFuncGetAttribute(int *out, int which) {
  *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return 0;
}
int do_cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = major * 10};
  return 0;
}
NUMBER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
NUMBER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
NUMBER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)

int do_cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **arguments) {
  struct work work;
  describe_kernel(&work, function, arguments);
  queue(stream, &work);
  return 0;
}
int do_cuLaunchKernelEx(const CUlaunchConfig *config, void *function, void **arguments) {
  return do_cuLaunchKernel(function, 0, 0, 0, 0, 0, 0, 0, config->hStream, arguments);
}

// TensorFlow's own kernels go through the runtime, which knows each by the address of a function on the host.
int do_cudaGetFuncBySymbol(void **out, const void *symbol);
int do_cudaLaunchKernel(const void *symbol, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
  void *function = 0;
  if (tracing) do_cudaGetFuncBySymbol(&function, symbol);
  return do_cuLaunchKernel(function, 0, 0, 0, 0, 0, 0, 0, stream, arguments);
}

static __thread void *configured_stream;
int do___cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  configured_stream = stream;
  return 0;
}
int do___cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *stream = configured_stream;
  return 0;
}
