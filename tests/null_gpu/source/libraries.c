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

// A handle of cuBLAS is its stream.
int do_cublasSetStream_v2(void **library, void *stream) { *library = stream; return 0; }

static int product(void *stream, void *a, void *b, void *c) {
  queue(stream, &(struct work){"product", .is_kernel = 1, .count = 3, .addresses = {a, b, c}});
  return 0;
}
int do_cublasLtMatmul(void *library, void *description, void *alpha, void *a, void *a_layout, void *b,
                      void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                      void *algorithm, void *scratch, size_t size, void *stream) {
  return product(stream, a, b, d);
}
#define PRODUCT_HEAD void **library, int a_transposed, int b_transposed, int m, int n, int k, void *alpha
int do_cublasSgemm_v2(PRODUCT_HEAD, void *a, int a_stride, void *b, int b_stride, void *beta, void *c) {
  return product(*library, a, b, c);
}
SAME(cublasDgemm_v2, cublasSgemm_v2)
int do_cublasGemmEx(PRODUCT_HEAD, void *a, int a_type, int a_stride, void *b, int b_type, int b_stride,
                    void *beta, void *c) {
  return product(*library, a, b, c);
}
SAME(cublasSgemmEx, cublasGemmEx)
int do_cublasGemmStridedBatchedEx(PRODUCT_HEAD, void *a, int a_type, int a_stride, long a_step, void *b,
                                  int b_type, int b_stride, long b_step, void *beta, void *c) {
  return product(*library, a, b, c);
}
int do_cublasSgemmStridedBatched(PRODUCT_HEAD, void *a, int a_stride, long a_step, void *b, int b_stride,
                                 long b_step, void *beta, void *c) {
  return product(*library, a, b, c);
}

size_t do_cudnnGetVersion(void) { return 99900; }
int do_cudnnGetProperty(int which, int *out) { *out = which == 0 ? 9 : which == 1 ? 99 : 0; return 0; }
