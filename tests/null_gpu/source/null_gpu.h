// CUDA, cuBLAS, cuDNN, NVML and NCCL for a GPU whose kernels do nothing. See ../README.md.
// A function do_X implements X. build.py generates the entry points, and those without a do_X return success.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// `name` behaves as `other`, which is in the same file.
#define SAME(name, other) int do_##name() __attribute__((alias("do_" #other)));
// `name` returns a new handle through its first argument.
#define HANDLE(name) int do_##name(void **out) { return handle(out); }
// `name` returns `value` through its first argument.
#define NUMBER(name, value) int do_##name(int *out) { *out = value; return 0; }
// `name` returns `value` through its second argument. The first is `of`.
#define PROPERTY(name, value) int do_##name(void *of, int *out) { *out = value; return 0; }

// The machine, from the environment.
extern const char *gpu_name;
extern int major, minor, driver_version;
extern size_t capacity, communicator_bytes;

extern char primary_context[256];

int handle(void **out);
int on_device(const void *address);
int allocate(void **out, size_t size);
void copy_bytes(void *to, const void *from, size_t size);

// A kernel, copy or fill, with the device addresses among its arguments. Those are known only while tracing.
enum { MOST_ADDRESSES = 256 };
struct work {
  const char *name;
  int is_kernel, count;
  const void *addresses[MOST_ADDRESSES];
};
void add_addresses(struct work *work, const void *arguments, size_t size);

struct stream {
  struct node *recording;  // The graph that captures its work, if any.
  int has_transfers;
};
void queue(struct stream *stream, const struct work *work);
void trace_work(const struct stream *stream, const struct work *work);

struct node *add_node(struct node *graph, const struct work *work);
void describe_kernel(struct work *work, const void *function, void **arguments);

// Writes a line of the trace, which ../ordering.py describes.
extern int tracing;
void trace(const char *format, ...);
