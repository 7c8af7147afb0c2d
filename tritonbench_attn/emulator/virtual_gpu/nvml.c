/* NVML, as far as a library needs it to find the GPUs of runtime.c and to tell their kind.
 *
 * It takes the name libnvidia-ml.so.1, so that a real one is never opened. It has no clocks and no
 * driver version: NVML's bindings report a function that is absent as an error of NVML's own. */
#include <stdint.h>
#include <stdio.h>

#include <driver_types.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2 };

typedef uintptr_t Handle; /* a device's index plus one, as a null handle means none */
struct Memory {
    unsigned long long total, free, used;
};

int cudaGetDeviceCount(int *out);
int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device);

static struct cudaDeviceProp properties(Handle handle) {
    struct cudaDeviceProp gpu = {0};
    cudaGetDeviceProperties(&gpu, handle - 1);
    return gpu;
}

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(int *out) { return cudaGetDeviceCount(out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) {
    int count;
    cudaGetDeviceCount(&count);
    if (index >= (unsigned)count) return INVALID_ARGUMENT;
    *out = index + 1;
    return SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char *out, unsigned size) {
    struct cudaDeviceProp gpu = properties(handle);
    snprintf(out, size, "%s", gpu.name);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    struct cudaDeviceProp gpu = properties(handle);
    *major = gpu.major;
    *minor = gpu.minor;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, struct Memory *out) {
    size_t bytes = properties(handle).totalGlobalMem;
    *out = (struct Memory){.total = bytes, .free = bytes};
    return SUCCESS;
}
