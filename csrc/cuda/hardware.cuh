// The GPU's own operations. The tests' shim replaces this file to run the kernels on a CPU.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <utility>

#define BNEXT_DEVICE __device__ __forceinline__
#define BNEXT_NO_UNROLL _Pragma("unroll 1")
#define BNEXT_KERNEL(threads) __global__ __launch_bounds__(threads, 1)
#define BNEXT_KERNEL_PARAMETER const __grid_constant__

namespace bnext::cuda {

// The read is volatile so that the compiler cannot hoist everything that derives from the index out
// of the loop over slabs, which would take too many registers. Inner loops keep a copy of it.
BNEXT_DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}
BNEXT_DEVICE uint32_t block_index() { return blockIdx.x; }

// The empty asm hides where the address came from, so that a loop keeps it in a register rather
// than work it out at every step.
BNEXT_DEVICE char* shared_memory(uint32_t offset) {
  extern __shared__ __align__(128) char memory[];
  uint32_t address = __cvta_generic_to_shared(memory) + offset;
  asm volatile("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// A launch may start before the stream's previous kernel has ended. It must call this before it
// touches global memory.
BNEXT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Each barrier also makes earlier writes, to shared or global memory, visible to those it joins.
BNEXT_DEVICE void block_barrier() { __syncthreads(); }

// The two halves of a barrier across a cooperative launch. CUDA before 12.2 cannot split it, so
// there the first half waits too.
#if CUDART_VERSION >= 12020
BNEXT_DEVICE uint32_t grid_arrive() { return cooperative_groups::this_grid().barrier_arrive(); }
BNEXT_DEVICE void grid_wait(uint32_t arrival) {
  cooperative_groups::this_grid().barrier_wait(std::move(arrival));
}
#else
BNEXT_DEVICE uint32_t grid_arrive() {
  cooperative_groups::this_grid().sync();
  return 0;
}
BNEXT_DEVICE void grid_wait(uint32_t) {}
#endif

// The same for a cluster, which only plans for sm_90 and later have.
template <bool after_writes>
BNEXT_DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  if constexpr (after_writes)
    __cluster_barrier_arrive();
  else
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  __trap();
#endif
}

BNEXT_DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}

// The same place in the shared memory of another block of the cluster.
BNEXT_DEVICE const void* in_block(const void* shared, uint32_t member) {
#if __CUDA_ARCH__ >= 900
  return __cluster_map_shared_rank(shared, member);
#else
  return shared;
#endif
}

// Swaps with the thread whose index differs by exclusive or. The whole warp must call it together.
template <int count>
BNEXT_DEVICE void swap_in_warp(uint32_t (&words)[count], uint32_t difference) {
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(~0u, word, difference);
}

// For memory that other blocks use at the same time. Each half is one atomic access.
BNEXT_DEVICE void store_for_others(void* to, const uint64_t (&halves)[2]) {
  asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(to), "l"(halves[0]),
               "l"(halves[1])
               : "memory");
}

BNEXT_DEVICE void load_from_others(const void* from, uint64_t (&halves)[2]) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(halves[0]), "=l"(halves[1])
               : "l"(from)
               : "memory");
}

// Between two polls. A GPU's other threads go on anyway.
BNEXT_DEVICE void let_others_run() {}

// Unlike a load and a store, this does not wait for memory.
BNEXT_DEVICE void add_one(int64_t* counter) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
}

BNEXT_DEVICE void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// Copies from global to shared memory. Copies are committed in groups, and are complete, for the
// thread that asked, once it has waited for their group. Before sm_80 they are ordinary loads.
// They take no hint for L2: with one, ptxas 13.1 to 13.3 can emit an illegal instruction.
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

// L2 evicts a `passing` store's line first, which keeps the lines that are about to be read again.
BNEXT_DEVICE void store_pack(void* to, const uint32_t (&words)[4], bool passing) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};"
      "@!p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(to),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(uint32_t(passing)));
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
