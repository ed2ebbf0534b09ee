// What all kernels share. renderer.py puts the structs of the packed arrays and some constants before this.
//
// The kernels use no shared memory and no barrier, so the tests can also run them on a processor, thread by thread.

#define KERNEL extern "C" __global__ void

// A launch has the same number of blocks for each item, such as a source. This is a thread's item, and its place there.
struct Task {
    u32 item, number;
};

__device__ Task task_of(u32 blocks_per_item) {
    return {blockIdx.x / blocks_per_item, blockIdx.x % blocks_per_item * blockDim.x + threadIdx.x};
}

template <typename Number>
__device__ Number clamp(Number value, Number low, Number high) {
    return value < low ? low : value > high ? high : value;
}
