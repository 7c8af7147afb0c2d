/* The CUDA runtime, as far as torch needs one to own tensors on a GPU that is not there.
 *
 * It is loaded before the real one, so the dynamic linker prefers its symbols. Device memory is
 * host memory, and each call has finished when it returns. Whatever would run machine code, or
 * read a GPU's clock, fails and is counted.
 *
 * Only NVIDIA's types are included, not its prototypes, so that a function can leave out the
 * trailing arguments that it ignores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <driver_types.h>

static struct cudaDeviceProp gpu;
static int device_count, cuda_version;
static atomic_long refusals;
static _Thread_local int current_device, last_error;

/* For runtime.py */

void virtual_gpu_describe(const char *name, int major, int minor, int multiprocessors,
                          size_t shared_bytes, size_t memory_bytes, int l2_bytes, int devices,
                          int version) {
    strncpy(gpu.name, name, sizeof gpu.name - 1);
    gpu.major = major;
    gpu.minor = minor;
    gpu.multiProcessorCount = multiprocessors;
    gpu.totalGlobalMem = memory_bytes;
    gpu.l2CacheSize = l2_bytes;
    gpu.sharedMemPerBlock = 48 * 1024;
    gpu.sharedMemPerBlockOptin = shared_bytes;
    gpu.sharedMemPerMultiprocessor = shared_bytes + 1024;
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = 64 * 1024;
    gpu.warpSize = 32;
    gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
    gpu.maxThreadsDim[2] = 64;
    gpu.maxThreadsPerMultiProcessor = minor == 0 && major <= 10 ? 2048 : 1536;
    gpu.maxGridSize[0] = INT32_MAX;
    gpu.maxGridSize[1] = gpu.maxGridSize[2] = UINT16_MAX;
    device_count = devices;
    cuda_version = version;
}

long virtual_gpu_refusals(void) { return refusals; }

int virtual_gpu_refuse(void) {
    refusals++;
    return cudaErrorNotSupported; /* the driver's CUDA_ERROR_NOT_SUPPORTED is the same number */
}

/* Errors */

static int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

#define REFUSED(function) \
    int function(void) { return fail(virtual_gpu_refuse()); }

REFUSED(cudaLaunchKernel)
REFUSED(cudaLaunchKernel_ptsz)
REFUSED(__cudaLaunchKernel)
REFUSED(__cudaLaunchKernel_ptsz)
REFUSED(cudaLaunchKernelExC)
REFUSED(cudaLaunchCooperativeKernel)
REFUSED(cudaFuncGetAttributes)
REFUSED(cudaFuncSetAttribute)
REFUSED(cudaLibraryLoadData)
REFUSED(cudaStreamBeginCapture)
REFUSED(cudaEventElapsedTime)
REFUSED(cuCtxGetCurrent) /* the first step of cuBLAS, and of NVRTC kernels */
REFUSED(cuLaunchKernel)
REFUSED(cuLaunchKernelEx)
REFUSED(cuLibraryLoadData)
REFUSED(cuModuleLoad)
REFUSED(cuModuleLoadData)
REFUSED(cuModuleLoadDataEx)
REFUSED(cuGetProcAddress_v2) /* an extension that names one of these loads only if it exists */
REFUSED(cuPointerGetAttribute)
REFUSED(cuTensorMapEncodeTiled)

/* Devices */

static int answer(int *out, int value) {
    *out = value;
    return cudaSuccess;
}

static int is_device(int device) { return 0 <= device && device < device_count; }

int cudaGetDeviceCount(int *out) { return answer(out, device_count); }
int cudaGetDevice(int *out) { return answer(out, current_device); }
int cudaDriverGetVersion(int *out) { return answer(out, cuda_version); }
int cudaDeviceCanAccessPeer(int *out) { return answer(out, 0); }

int cudaSetDevice(int device) {
    return is_device(device) ? answer(&current_device, device) : fail(cudaErrorInvalidDevice);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    if (!is_device(device)) return fail(cudaErrorInvalidDevice);
    *out = gpu;
    out->uuid.bytes[0] = out->pciBusID = device + 1;
    return cudaSuccess;
}

int cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(out, gpu.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(out, gpu.minor);
    case cudaDevAttrMultiProcessorCount: return answer(out, gpu.multiProcessorCount);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(out, gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(out, gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
        return answer(out, gpu.sharedMemPerMultiprocessor);
    case cudaDevAttrWarpSize: return answer(out, gpu.warpSize);
    /* torch's device properties hold these. No speed may be derived from them. */
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return answer(out, 0);
    default: return fail(virtual_gpu_refuse());
    }
}

/* Memory */

int cudaMalloc(void **out, size_t bytes) {
    /* torch hands out multiples of 512 bytes from a block, and kernels count on that alignment. */
    return posix_memalign(out, 512, bytes) ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}

int cudaFree(void *block) {
    free(block);
    return cudaSuccess;
}

int cudaHostAlloc(void **out, size_t bytes) { return cudaMalloc(out, bytes); }
int cudaFreeHost(void *block) { return cudaFree(block); }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = gpu.totalGlobalMem;
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out) {
    memset(out, 0, sizeof *out); /* not pinned */
    return cudaSuccess;
}

int cudaMemcpy(void *target, const void *source, size_t bytes) {
    memmove(target, source, bytes);
    return cudaSuccess;
}

int cudaMemset(void *target, int value, size_t bytes) {
    memset(target, value, bytes);
    return cudaSuccess;
}

/* Streams and events. No work is ever queued, so there is nothing to order or to wait for. */

#define DONE(function) \
    int function(void) { return cudaSuccess; }

DONE(cudaDeviceSynchronize)
DONE(cudaStreamSynchronize)
DONE(cudaStreamQuery)
DONE(cudaStreamWaitEvent)
DONE(cudaStreamDestroy)
DONE(cudaEventRecord)
DONE(cudaEventRecordWithFlags)
DONE(cudaEventQuery)
DONE(cudaEventSynchronize)
DONE(cudaEventDestroy)
DONE(cudaThreadExchangeStreamCaptureMode)

int cudaStreamCreate(uintptr_t *out) {
    static atomic_uintptr_t next = 0x100; /* 0, 1 and 2 name the default streams */
    *out = next++;
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -5);
}

int cudaStreamGetPriority(void *stream, int *priority) { return answer(priority, 0); }

int cudaStreamIsCapturing(void *stream, int *status) {
    return answer(status, cudaStreamCaptureStatusNone);
}

/* The driver. This library takes its name, libcuda.so.1, so that a real one is never opened. */

int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) {
    *flags = 0;
    return answer(is_active, 1);
}

int cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (status) *status = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                     unsigned long long flags, int *status) {
    return cudaGetDriverEntryPoint(name, out, flags, status);
}

/* Functions that differ from one above only in what it ignores, and CUDA 12's spellings. */

#define SAME_AS(original, function) \
    extern __typeof__(original) function __attribute__((alias(#original)));

SAME_AS(cudaMemcpy, cudaMemcpyAsync)
SAME_AS(cudaMemset, cudaMemsetAsync)
SAME_AS(cudaStreamCreate, cudaStreamCreateWithFlags)
SAME_AS(cudaStreamCreate, cudaStreamCreateWithPriority)
SAME_AS(cudaStreamCreate, cudaEventCreate)
SAME_AS(cudaStreamCreate, cudaEventCreateWithFlags)
SAME_AS(cudaStreamIsCapturing, cudaStreamGetCaptureInfo)
SAME_AS(cudaStreamIsCapturing, cudaStreamGetCaptureInfo_v2)
SAME_AS(cudaGetDeviceProperties, cudaGetDeviceProperties_v2)
