// What a process learns of the machine as it loads this library, and its counts, failures and trace.
#include "null_gpu.h"

extern const int function_count;  // Generated, like the next.
extern const char function_names[];  // One after another, each ended by a zero.

const char *gpu_name;
int major, minor, driver_version;
size_t capacity, communicator_bytes;

uint64_t *counts;  // One for each function, in a file that outlives the process.
uint64_t *failing_count, failing_call;  // The call that brings this count to this value goes to `fail`.
static int failing_status, failing_always;
static char failure_path[4096];

int tracing;
static int trace_file;

int handle(void **out) {
  *out = calloc(1, 256);
  return 0;
}

// Makes a function return `status` at its call number `call`, counting from now.
void null_gpu_fail(const char *function, int call, int status) {
  const char *name = function_names;
  for (int i = 0; i < function_count; i++, name += strlen(name) + 1) {
    if (strcmp(name, function)) continue;
    failing_status = status;
    failing_call = counts[i] + call;
    failing_count = counts + i;
    return;
  }
  abort();
}

int fail(void) {
  if (!failing_always) unlink(failure_path);  // So the process that replaces this one is spared.
  return failing_status;
}

static void read_failure(const char *folder, const char *rank) {
  snprintf(failure_path, sizeof failure_path, "%s/failure-%s", folder, rank);
  FILE *file = fopen(failure_path, "r");
  char function[256];
  int call, status;
  if (!file) return;
  if (fscanf(file, "%255s %d %d %d", function, &call, &status, &failing_always) != 4) abort();
  fclose(file);
  null_gpu_fail(function, call, status);
}

static void map_counts(const char *folder, const char *rank) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.%s.counts", folder, getpid(), rank);
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, function_count * sizeof *counts)) abort();
  counts = mmap(0, function_count * sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

void trace(const char *format, ...) {
  if (!tracing) return;
  char line[8192];
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(line, sizeof line - 1, format, arguments);
  va_end(arguments);
  if (length >= sizeof line - 1) abort();
  line[length] = '\n';
  write(trace_file, line, length + 1);
}

void null_gpu_mark(const char *text) { trace("mark %s", text); }

static void open_trace(const char *folder, const char *rank) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%d.%s.trace", folder, getpid(), rank);
  trace_file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

__attribute__((constructor)) static void start(void) {
  const char *folder = getenv("NULL_GPU_FOLDER");
  const char *rank = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK") ?: "none";
  gpu_name = strdup(getenv("NULL_GPU_NAME"));
  sscanf(getenv("NULL_GPU_CAPABILITY"), "%d.%d", &major, &minor);
  driver_version = atoi(getenv("NULL_GPU_CUDA"));
  capacity = (size_t)atol(getenv("NULL_GPU_MIB")) << 20;
  communicator_bytes = (size_t)atol(getenv("NULL_GPU_COMMUNICATOR_MIB")) << 20;
  map_counts(folder, rank);
  read_failure(folder, rank);
  tracing = atoi(getenv("NULL_GPU_TRACE") ?: "0");
  if (tracing) open_trace(folder, rank);
}
