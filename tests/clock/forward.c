/* Hands CUDA's calls about time, graphs and memory to a Python function: see cuda.py.
 *
 * This library is loaded before the virtual GPU's runtime, so the dynamic linker prefers its
 * symbols. Every argument that matters is a pointer, a handle or a size, and is among the first
 * four. */
#include <stdint.h>

typedef int (*Handler)(const char *function, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
static Handler handler;

void forward_to(Handler python) { handler = python; }

#define FORWARD_AS(function, name) \
    int function(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) { \
        return handler(#name, a, b, c, d); \
    }
#define FORWARD(function) FORWARD_AS(function, function)

FORWARD(cudaSetDevice)
FORWARD(cudaMalloc)
FORWARD(cudaFree)
FORWARD(cudaDeviceSynchronize)
FORWARD(cudaStreamSynchronize)
FORWARD(cudaStreamQuery)
FORWARD(cudaStreamWaitEvent)
FORWARD(cudaEventRecord)
FORWARD_AS(cudaEventRecordWithFlags, cudaEventRecord)
FORWARD(cudaEventQuery)
FORWARD(cudaEventSynchronize)
FORWARD(cudaEventElapsedTime)
FORWARD_AS(cudaEventElapsedTime_v2, cudaEventElapsedTime)
FORWARD(cudaStreamBeginCapture)
FORWARD(cudaStreamEndCapture)
FORWARD(cudaStreamIsCapturing)
FORWARD(cudaStreamGetCaptureInfo)
FORWARD_AS(cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo)
FORWARD(cudaGraphGetNodes)
FORWARD(cudaGraphInstantiateWithFlags)
FORWARD(cudaGraphLaunch)

/* Destructors call these, perhaps after Python has shut down. */
int cudaGraphDestroy(void) { return 0; }
int cudaGraphExecDestroy(void) { return 0; }
