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
int do_ncclAllGather(void *from, void *to) { return on_device(from) && on_device(to) ? 0 : INVALID_ARGUMENT; }
SAME(ncclReduceScatter, ncclAllGather)
SAME(ncclAllReduce, ncclAllGather)
SAME(ncclBroadcast, ncclAllGather)
int do_ncclSend(void *buffer) { return do_ncclAllGather(buffer, buffer); }
SAME(ncclRecv, ncclSend)

// The only CUDA error that NCCL meets here is a lack of memory.
static __thread int last_status;
const char *do_ncclGetErrorString(int status) {
  last_status = status;
  return status == UNHANDLED_CUDA_ERROR ? "unhandled cuda error" : "refused by the null GPU";
}
const char *do_ncclGetLastError(void) {
  return last_status == UNHANDLED_CUDA_ERROR ? "Cuda failure 2 'out of memory'" : "";
}
