// cuBLAS and cuDNN.
#include "null_gpu.h"

HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
HANDLE(cudnnCreate)
HANDLE(cublasLtMatmulDescCreate)
HANDLE(cublasLtMatrixLayoutCreate)
HANDLE(cublasLtMatmulPreferenceCreate)
PROPERTY(cublasGetVersion_v2, 120900)
int do_cublasLtMatmulAlgoGetHeuristic(void *library, void *product, void *a, void *b, void *c, void *d,
                                      void *preference, int most, void *results, int *found) {
  memset(results, 0, 96);
  *found = 1;
  return 0;
}
size_t do_cudnnGetVersion(void) { return 99900; }
int do_cudnnGetProperty(int which, int *out) { *out = which == 0 ? 9 : which == 1 ? 99 : 0; return 0; }
