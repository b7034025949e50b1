/* A CUDA driver, runtime and cuBLAS that report one device, allocate host memory and run no kernel.
 * That is enough for ONNX Runtime's CUDA provider to start and to assign a graph's nodes. */
#include <stdlib.h>
#include <string.h>

#define RETURN_SUCCESS(name) int name() { return 0; }
#include "no_op_functions.h"

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { *value = 8; return 0; }
int cudaMalloc(void **pointer, size_t size) { *pointer = malloc(size); return 0; }
int cudaMallocHost(void **pointer, size_t size) { *pointer = malloc(size); return 0; }
int cudaMemcpy(void *target, const void *source, size_t size) { memmove(target, source, size); return 0; }
int cudaMemcpyAsync(void *target, const void *source, size_t size) { return cudaMemcpy(target, source, size); }

/* Sets the leading fields of cudaDeviceProp, which include the compute capability, to 8. */
int cudaGetDeviceProperties(int *fields, int device) {
    for (int index = 0; index < 128; index++) fields[index] = 8;
    return 0;
}
