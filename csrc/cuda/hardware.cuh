// The GPU's own operations. The tests' shim replaces this file to run the kernels on a CPU.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#define BNEXT_DEVICE __device__ __forceinline__
#define BNEXT_NO_UNROLL _Pragma("unroll 1")
#define BNEXT_KERNEL(threads) __global__ __launch_bounds__(threads, 1)
#define BNEXT_KERNEL_PARAMETER const __grid_constant__

namespace bnext::cuda {

BNEXT_DEVICE uint32_t thread_index() { return threadIdx.x; }
BNEXT_DEVICE uint32_t block_index() { return blockIdx.x; }

BNEXT_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Each barrier also makes earlier writes, to shared or global memory, visible to those it joins.
BNEXT_DEVICE void block_barrier() { __syncthreads(); }
BNEXT_DEVICE void grid_barrier() { cooperative_groups::this_grid().sync(); }
BNEXT_DEVICE void cluster_barrier() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#else
  __trap();
#endif
}

// Unlike a load and a store, this does not wait for memory.
BNEXT_DEVICE void add_one(int64_t* counter) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
}

BNEXT_DEVICE void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Copies from global to shared memory. Copies are committed in groups, and are complete, for the
// thread that asked, once it has waited for their group. Before sm_80 they are ordinary loads.
BNEXT_DEVICE void copy_pack_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from)
      : "memory");
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

BNEXT_DEVICE void copy_word_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(uint32_t(__cvta_generic_to_shared(to))),
      "l"(from)
      : "memory");
#else
  *static_cast<uint32_t*>(to) = *static_cast<const uint32_t*>(from);
#endif
}

BNEXT_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  asm volatile("" ::: "memory");
#endif
}

template <int newest_groups_to_leave>
BNEXT_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(newest_groups_to_leave) : "memory");
#else
  asm volatile("" ::: "memory");  // a slot is written and read as different types
#endif
}

// A `passing` store leaves L2 first, and so spares the lines that are about to be read again.
BNEXT_DEVICE void store_pack(void* to, const uint32_t (&words)[4], bool passing) {
  const uint4 pack{words[0], words[1], words[2], words[3]};
  if (passing)
    __stcs(static_cast<uint4*>(to), pack);
  else
    *static_cast<uint4*>(to) = pack;
}

BNEXT_DEVICE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// Two values rounded to nearest even, the first in the low bits.
BNEXT_DEVICE uint32_t to_half_pair(float low, float high) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

BNEXT_DEVICE uint32_t to_bfloat_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

}  // namespace bnext::cuda
