// Contexts, streams and events. All work is done as soon as it is queued.
#include "null_gpu.h"

char primary_context[256];
static __thread void *current;

int do_cuDevicePrimaryCtxRetain(void **out) { *out = primary_context; return 0; }
int do_cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) { *flags = *active = 0; return 0; }
int do_cuCtxSetCurrent(void *context) { current = context; return 0; }
int do_cuCtxGetCurrent(void **out) { *out = current; return 0; }
int do_cuStreamGetCtx(void *stream, void **out) { *out = primary_context; return 0; }
int do_cuCtxGetStreamPriorityRange(int *low, int *high) { *low = 0; *high = -1; return 0; }
SAME(cudaDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange)
HANDLE(cuStreamCreate)
HANDLE(cuStreamCreateWithPriority)
HANDLE(cuEventCreate)
PROPERTY(cuStreamIsCapturing, 0)
int do_cuEventElapsedTime(float *ms) { *ms = 1; return 0; }
SAME(cuEventElapsedTime_v2, cuEventElapsedTime)
int do_cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
