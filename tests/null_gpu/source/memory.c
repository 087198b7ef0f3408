// Memory, and copies.
#include "null_gpu.h"

static const size_t SPACE = 1ull << 38;
static const size_t SMALL = 128;  // Copies up to this size really happen, since they may carry shapes.

static char *device, *shadow;  // The host cannot read a device address, as on a GPU. Its bytes are in `shadow`.
static size_t used;

__attribute__((constructor)) static void map_memory(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  device = mmap(0, SPACE, PROT_NONE, flags, -1, 0);
  shadow = mmap(0, SPACE, PROT_READ | PROT_WRITE, flags, -1, 0);
}

int on_device(const void *p) { return (char *)p >= device && (char *)p < device + SPACE; }
static void *bytes(const void *p) { return on_device(p) ? shadow + ((char *)p - device) : (void *)p; }

// A block's size is kept in the page before it.
int allocate(void **out, size_t n) {
  static size_t top;
  if (used + n > capacity) return CUDA_ERROR_OUT_OF_MEMORY;
  char *block = device + __atomic_fetch_add(&top, (n + 8191) & ~4095ull, __ATOMIC_RELAXED);
  *(size_t *)bytes(block) = n;
  __atomic_fetch_add(&used, n, __ATOMIC_RELAXED);
  *out = block + 4096;
  return 0;
}
int do_cuMemAlloc_v2(void **out, size_t n) { return allocate(out, n); }
int do_cuMemFree_v2(char *p) {
  if (p) __atomic_fetch_sub(&used, *(size_t *)bytes(p - 4096), __ATOMIC_RELAXED);
  return 0;
}
SAME(cudaMalloc, cuMemAlloc_v2)
SAME(cuMemAddressReserve, cuMemAlloc_v2)
SAME(cuMemAddressFree, cuMemFree_v2)
HANDLE(cuMemCreate)
HANDLE(cuMemRetainAllocationHandle)
int do_cuMemGetAllocationGranularity(size_t *out) { *out = 4096; return 0; }
int do_cuMemGetInfo_v2(size_t *free, size_t *total) { *free = capacity - used; *total = capacity; return 0; }
SAME(cudaMemGetInfo, cuMemGetInfo_v2)
int do_cuMemHostAlloc(void **out, size_t n) { return posix_memalign(out, 4096, n); }
SAME(cudaHostAlloc, cuMemHostAlloc)
int do_cuMemFreeHost(void *p) { free(p); return 0; }

int do_cuPointerGetAttribute(void *out, int which, void *p) {
  if (!on_device(p)) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(void **)out = primary_context;
  else *(int *)out = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  return 0;
}
int do_cuPointerGetAttributes(unsigned count, int *which, void **out, void *p) {
  for (unsigned i = 0; i < count; i++) do_cuPointerGetAttribute(out[i], which[i], p);
  return 0;
}

void copy_bytes(void *to, const void *from, size_t n) {
  if (n <= SMALL) memmove(bytes(to), bytes(from), n);
  else if (!on_device(to)) memset(to, 0, n);
}

int do_cuMemcpyAsync(void *to, const void *from, size_t n, struct stream *stream) {
  copy_bytes(to, from, n);
  struct work work = {"copy"};
  if (!on_device(to)) work = (struct work){"download"};
  add_addresses(&work, (const void *[]){to, from}, 2 * sizeof to);
  queue(stream, &work);
  return 0;
}
SAME(cuMemcpyHtoDAsync_v2, cuMemcpyAsync)
SAME(cuMemcpyDtoHAsync_v2, cuMemcpyAsync)
SAME(cuMemcpyDtoDAsync_v2, cuMemcpyAsync)
int do_cudaMemcpyAsync(void *to, const void *from, size_t n, int direction, struct stream *stream) {
  return do_cuMemcpyAsync(to, from, n, stream);
}

int do_cudaMemcpy(void *to, const void *from, size_t n) {
  do_cuMemcpyAsync(to, from, n, 0);
  trace("synchronize 0");
  return 0;
}
SAME(cuMemcpyHtoD_v2, cudaMemcpy)
SAME(cuMemcpyDtoH_v2, cudaMemcpy)
SAME(cuMemcpyDtoD_v2, cudaMemcpy)

static int queue_fill(void *to, struct stream *stream) {
  queue(stream, &(struct work){"fill", .count = 1, .addresses = {to}});
  return 0;
}
int do_cuMemsetD8Async(void *to, int value, size_t n, struct stream *stream) {
  if (n <= SMALL) memset(bytes(to), value, n);
  return queue_fill(to, stream);
}
SAME(cudaMemsetAsync, cuMemsetD8Async)
int do_cuMemsetD32Async(void *to, int value, size_t n, struct stream *stream) {
  for (size_t i = 0; n * 4 <= SMALL && i < n; i++) ((int *)bytes(to))[i] = value;
  return queue_fill(to, stream);
}
