// Modules, kernels and graphs.
#include "null_gpu.h"

// XLA's small constants are initialised variables in a module's ELF image, and the host may read them back.
void *do___cudaRegisterFatBinary(void) { return primary_context; }
HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleGetFunction)
HANDLE(cudaGetFuncBySymbol)
int do_cuModuleLoadData(void **out, const Elf64_Ehdr *elf) {
  if (memcmp(elf, ELFMAG, SELFMAG)) return handle(out);
  size_t size = elf->e_shoff + elf->e_shnum * sizeof(Elf64_Shdr);
  *out = memcpy(malloc(size), elf, size);
  return 0;
}
SAME(cuModuleLoadFatBinary, cuModuleLoadData)

int do_cuModuleGetGlobal_v2(void **out, size_t *size, char *image, const char *name) {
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

// Graphs. A graph is the list of its copies.
struct node { struct node *next; CUDA_MEMCPY3D copy; };
HANDLE(cuGraphCreate)
HANDLE(cuGraphAddKernelNode_v2)
HANDLE(cuGraphAddMemsetNode)
HANDLE(cuGraphAddEmptyNode)
HANDLE(cuGraphAddChildGraphNode)
HANDLE(cuGraphAddNode_v2)
HANDLE(cuGraphAddNode)
int do_cuStreamEndCapture(void *stream, void **graph) { return handle(graph); }
int do_cuGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
SAME(cuGraphGetRootNodes, cuGraphGetNodes)
int do_cuGraphAddMemcpyNode(struct node **out, struct node *last, void *after, size_t count, CUDA_MEMCPY3D *copy) {
  while (last->next) last = last->next;
  *out = last->next = calloc(1, sizeof *last);
  last->next->copy = *copy;
  return 0;
}
int do_cuGraphExecMemcpyNodeSetParams(void *graph, struct node *n, CUDA_MEMCPY3D *copy) { n->copy = *copy; return 0; }
int do_cuGraphInstantiateWithFlags(void **out, void *graph) { *out = graph; return 0; }
int do_cuGraphLaunch(struct node *n) {
  while ((n = n->next)) copy_bytes((void *)n->copy.dstDevice, (void *)n->copy.srcDevice, n->copy.WidthInBytes);
  return 0;
}
