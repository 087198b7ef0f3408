// NCCL moves nothing, and refuses host memory. A communicator is its size and rank.
#include "null_gpu.h"

enum { UNHANDLED_CUDA_ERROR = 1, INVALID_ARGUMENT = 4 };

NUMBER(ncclGetVersion, 23000)
int do_ncclCommInitRankScalable(int **out, int size, int rank) {
  void *buffers;
  if (communicator_bytes && allocate(&buffers, communicator_bytes)) return UNHANDLED_CUDA_ERROR;
  handle((void **)out);
  (*out)[0] = size;
  (*out)[1] = rank;
  return 0;
}
int do_ncclCommInitRank(int **out, int size) { return do_ncclCommInitRankScalable(out, size, 0); }
SAME(ncclCommInitRankConfig, ncclCommInitRank)
PROPERTY(ncclCommCount, ((int *)of)[0])
PROPERTY(ncclCommUserRank, ((int *)of)[1])
PROPERTY(ncclCommCuDevice, 0)
PROPERTY(ncclCommGetAsyncError, 0)

// The calls between ncclGroupStart and ncclGroupEnd are one transfer.
static __thread int in_group;
static __thread struct stream *transfer_stream;
static __thread char ranges[4096];

static void end_transfer(const char *name) {
  trace("transfer %lx %s%s", transfer_stream, name, ranges);
  ranges[0] = 0;
}
int do_ncclGroupStart(void) { in_group = 1; return 0; }
int do_ncclGroupEnd(void) {
  in_group = 0;
  end_transfer("group");
  return 0;
}

static int transfer(const char *name, void *from, size_t read, void *to, size_t written, struct stream *stream) {
  if ((read && !on_device(from)) || (written && !on_device(to))) return INVALID_ARGUMENT;
  transfer_stream = stream;
  if (stream) stream->has_transfers = 1;
  size_t used = strlen(ranges);
  snprintf(ranges + used, sizeof ranges - used, " %lx:%lx %lx:%lx", from, read, to, written);
  if (!in_group) end_transfer(name);
  return 0;
}

static size_t size(size_t count, int type) {
  static const int bytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // By the numbers of ncclDataType_t.
  return count * bytes[type];
}
int do_ncclAllGather(void *from, void *to, size_t count, int type, int *group, void *stream) {
  return transfer("all-gather", from, size(count, type), to, size(count, type) * group[0], stream);
}
int do_ncclReduceScatter(void *from, void *to, size_t count, int type, int sum, int *group, void *stream) {
  return transfer("reduce-scatter", from, size(count, type) * group[0], to, size(count, type), stream);
}
int do_ncclAllReduce(void *from, void *to, size_t count, int type, int sum_or_root, int *group, void *stream) {
  return transfer("all-reduce", from, size(count, type), to, size(count, type), stream);
}
SAME(ncclBroadcast, ncclAllReduce)
int do_ncclSend(void *from, size_t count, int type, int peer, int *group, void *stream) {
  return transfer("send", from, size(count, type), 0, 0, stream);
}
int do_ncclRecv(void *to, size_t count, int type, int peer, int *group, void *stream) {
  return transfer("receive", 0, 0, to, size(count, type), stream);
}

// The only CUDA error that NCCL meets here is a lack of memory.
static __thread int last_status;
const char *do_ncclGetErrorString(int status) {
  last_status = status;
  return status == UNHANDLED_CUDA_ERROR ? "unhandled cuda error" : "refused by the null GPU";
}
const char *do_ncclGetLastError(void) {
  return last_status == UNHANDLED_CUDA_ERROR ? "Cuda failure 2 'out of memory'" : "";
}
