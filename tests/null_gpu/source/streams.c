// Contexts, streams and events. All work is done as soon as it is queued, but the trace has its order.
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
int do_cuEventElapsedTime(float *ms) { *ms = 1; return 0; }
SAME(cuEventElapsedTime_v2, cuEventElapsedTime)
int do_cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }

// Work.
void add_addresses(struct work *work, const void *arguments, size_t size) {
  const void *const *words = arguments;
  for (size_t i = 0; tracing && i < size / sizeof *words && work->count < MOST_ADDRESSES; i++)
    if (on_device(words[i])) work->addresses[work->count++] = words[i];
}

void trace_work(const struct stream *stream, const struct work *work) {
  if (!tracing) return;
  char addresses[MOST_ADDRESSES * 16 + 1] = "", *end = addresses;
  for (int i = 0; i < work->count; i++) end += sprintf(end, " %lx", work->addresses[i]);
  trace("work %lx %.100s%s", stream, work->name, addresses);
}

// CUDA's default streams are small numbers.
static int is_created(const struct stream *stream) { return (uintptr_t)stream > 2; }

void queue(struct stream *stream, const struct work *work) {
  if (is_created(stream) && stream->recording) add_node(stream->recording, work);
  else trace_work(stream, work);
}

// Capturing a stream's work in a graph.
static int captures;

int do_cuStreamBeginCaptureToGraph(struct stream *stream, struct node *graph) {
  stream->recording = graph;
  __atomic_fetch_add(&captures, 1, __ATOMIC_SEQ_CST);
  return 0;
}
int do_cuStreamBeginCapture_v2(struct stream *stream) {
  return do_cuStreamBeginCaptureToGraph(stream, add_node(0, 0));
}
int do_cuStreamEndCapture(struct stream *stream, struct node **graph) {
  *graph = stream->recording;
  stream->recording = 0;
  __atomic_fetch_sub(&captures, 1, __ATOMIC_SEQ_CST);
  return 0;
}
int do_cuStreamIsCapturing(struct stream *stream, int *out) {
  *out = is_created(stream) && stream->recording;
  return 0;
}

// Events. One that follows a transfer is not reached at once, so that code which asks sees both answers.
enum { QUERIES_OF_A_TRANSFER = 3 };
struct event { int queries_left; };
static int transfers_hang;

void null_gpu_hang_transfers(int hang) { transfers_hang = hang; }

int do_cuEventRecord(struct event *event, struct stream *stream) {
  event->queries_left = is_created(stream) && stream->has_transfers ? QUERIES_OF_A_TRANSFER : 0;
  trace("record %lx %lx", stream, event);
  return 0;
}
SAME(cudaEventRecord, cuEventRecord)

int do_cuStreamWaitEvent(struct stream *stream, struct event *event) {
  trace("wait %lx %lx", stream, event);
  return 0;
}
SAME(cudaStreamWaitEvent, cuStreamWaitEvent)

static int context_event(const char *action, struct event *event) {
  if (driver_version < 12050) return CUDA_ERROR_NOT_SUPPORTED;
  if (captures) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  trace("%s all %lx", action, event);
  return 0;
}
int do_cuCtxRecordEvent(void *context, struct event *event) {
  event->queries_left = 0;
  return context_event("record", event);
}
int do_cuCtxWaitEvent(void *context, struct event *event) { return context_event("wait", event); }

int do_cuEventQuery(struct event *event) {
  if (event->queries_left > 0 && transfers_hang) return CUDA_ERROR_NOT_READY;
  if (event->queries_left > 0 && event->queries_left--) return CUDA_ERROR_NOT_READY;
  trace("wait host %lx", event);
  return 0;
}

// The host's waits. Calling the entry point `waitHoldingGil` counts one that stops all of Python's threads.
int waitHoldingGil(void);
int do_waitHoldingGil(void) { return 0; }

static void note_wait(void) {
  int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
  if (holds_gil && holds_gil()) waitHoldingGil();
}
int do_cuEventSynchronize(struct event *event) {
  note_wait();
  event->queries_left = 0;
  return do_cuEventQuery(event);
}
int do_cuStreamSynchronize(struct stream *stream) {
  note_wait();
  trace("synchronize %lx", stream);
  return 0;
}
SAME(cudaStreamSynchronize, cuStreamSynchronize)
int do_cuCtxSynchronize(void) {
  note_wait();
  trace("synchronize all");
  return 0;
}
SAME(cudaDeviceSynchronize, cuCtxSynchronize)
