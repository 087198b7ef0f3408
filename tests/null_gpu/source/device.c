// The device. A process sees one, with an A100's limits whatever its name.
#include "null_gpu.h"

static int visible(void) {
  const char *listed = getenv("CUDA_VISIBLE_DEVICES");
  return !listed || (*listed && *listed != '-');
}

int do_cuInit(void) { return visible() ? 0 : CUDA_ERROR_NO_DEVICE; }
NUMBER(cuDeviceGetCount, visible())
NUMBER(cudaGetDeviceCount, visible())
NUMBER(cuDeviceGet, 0)
NUMBER(cuCtxGetDevice, 0)
NUMBER(cudaGetDevice, 0)
NUMBER(cuDriverGetVersion, driver_version)
NUMBER(cudaDriverGetVersion, driver_version)
NUMBER(cudaRuntimeGetVersion, CUDA_VERSION)
int do_cuDeviceGetName(char *name, int n) { snprintf(name, n, "%s", gpu_name); return 0; }
int do_cuDeviceGetPCIBusId(char *name, int n) { snprintf(name, n, "0000:00:00.0"); return 0; }
int do_cuDeviceTotalMem_v2(size_t *n) { *n = capacity; return 0; }

int do_cuDeviceGetAttribute(int *out, unsigned which) {  // By the numbers of CUdevice_attribute.
  static const int table[200] = {
      [1] = 1024, [2] = 1024, [3] = 1024, [4] = 64, [5] = 2147483647, [6] = 65535, [7] = 65535, [8] = 49152,
      [9] = 65536, [10] = 32, [12] = 65536, [13] = 1410000, [16] = 108, [36] = 1215000, [37] = 5120,
      [38] = 40 << 20, [39] = 2048, [41] = 1, [81] = 167936, [82] = 65536, [97] = 166912, [102] = 1, [106] = 32};
  *out = which == 75 ? major : which == 76 ? minor : which < 200 ? table[which] : 0;
  return 0;
}
SAME(cudaDeviceGetAttribute, cuDeviceGetAttribute)

int do_cudaGetDeviceProperties_v2(struct cudaDeviceProp *p) {
  *p = (struct cudaDeviceProp){
      .totalGlobalMem = capacity, .sharedMemPerBlock = 49152, .regsPerBlock = 65536,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}, .major = major, .minor = minor, .multiProcessorCount = 108,
      .l2CacheSize = 40 << 20, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerMultiprocessor = 167936,
      .regsPerMultiprocessor = 65536, .sharedMemPerBlockOptin = 166912};
  do_cuDeviceGetName(p->name, sizeof p->name);
  return 0;
}

int do_nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "580.95.05"); return 0; }
int do_nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **out) { *out = primary_context; return 0; }
PROPERTY(nvmlDeviceGetCurrPcieLinkGeneration, 4)
PROPERTY(nvmlDeviceGetCurrPcieLinkWidth, 16)

// Errors, and finding functions by name.
const char *do_cudaGetErrorString(void) { return "refused by the null GPU"; }
SAME(nvmlErrorString, cudaGetErrorString)
int do_cuGetErrorName(int error, const char **out) { *out = do_cudaGetErrorString(); return 0; }
SAME(cuGetErrorString, cuGetErrorName)

int do_cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
  void *self = dlopen("libcuda.so.1", RTLD_NOW);
  char versioned[256];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  *out = dlsym(self, versioned) ?: dlsym(self, name);
  if (status) *status = !*out;
  return 0;
}
