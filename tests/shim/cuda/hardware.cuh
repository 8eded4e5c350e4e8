// Takes the place of csrc/cuda/hardware.cuh, which documents these functions.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "fibres.h"

#define BNEXT_DEVICE inline
#define BNEXT_NO_UNROLL
#define BNEXT_KERNEL(threads)
#define BNEXT_KERNEL_PARAMETER const

// The parameters of a function that a test can take out of one line of the kernels.
#define BNEXT_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

namespace bnext::cuda {

using shim::block_index, shim::commit_copies, shim::let_others_run, shim::thread_index,
    shim::in_block;

inline char* shared_memory(uint32_t offset) { return shim::shared_memory() + offset; }

// Hides the library's, whose loads and stores the compiler does not report to the race checker.
template <class To, class From>
void memcpy(To* to, const From* from, size_t bytes) {
  struct alignas(std::min(alignof(To), alignof(From))) Bytes {
    char of[std::min(sizeof(To), sizeof(From))];
  };
  if (bytes != sizeof(Bytes)) __builtin_trap();
  *reinterpret_cast<Bytes*>(to) = *reinterpret_cast<const Bytes*>(from);
}

inline void wait_for_previous_kernel(BNEXT_CALLER) {
  if (!shim::is_omitted(file, line)) shim::wait_for_previous_kernel();
}

inline void block_barrier(BNEXT_CALLER) {
  if (shim::is_omitted(file, line)) return;
  shim::arrive(shim::Scope::block);
  shim::wait(shim::Scope::block);
}

// As on a GPU, both halves are also block barriers.
inline uint32_t grid_arrive() {
  block_barrier();
  shim::arrive(shim::Scope::grid);
  return 0;
}
inline void grid_wait(uint32_t) {
  shim::wait(shim::Scope::grid);
  block_barrier();
}

// An omitted arrival loses its fence if it has one, and otherwise does not happen.
template <bool after_writes>
void cluster_arrive(BNEXT_CALLER) {
  const bool kept = !shim::is_omitted(file, line);
  if (kept || after_writes) shim::arrive(shim::Scope::cluster, kept && after_writes);
}
inline void cluster_wait(BNEXT_CALLER) {
  if (!shim::is_omitted(file, line)) shim::wait(shim::Scope::cluster);
}

template <int count>
void swap_in_warp(uint32_t (&words)[count], uint32_t difference) {
  shim::swap_in_warp(words, sizeof words, difference);
}

inline void store_for_others(void* to, const uint64_t (&halves)[2]) {
  shim::send(to, halves, sizeof halves);
}
inline void load_from_others(const void* from, uint64_t (&halves)[2]) {
  shim::poll(halves, from, sizeof halves);
}

inline void add_one(int64_t* counter) { *counter = uint64_t(*counter) + 1; }

inline void prefetch_to_l2(const void* from) { shim::prefetch(from); }

inline void copy_pack_async(void* to, const void* from) { shim::copy_async(to, from, 16); }
inline void copy_word_async(void* to, const void* from) { shim::copy_async(to, from, 4); }

template <int newest_groups_to_leave>
void wait_for_copies(BNEXT_CALLER) {
  if (!shim::is_omitted(file, line)) shim::wait_for_copies(newest_groups_to_leave);
}

inline void store_pack(void* to, const uint32_t (&words)[4], bool) {
  shim::check_aligned(to, sizeof words);
  memcpy(static_cast<uint32_t (*)[4]>(to), &words, sizeof words);
}

inline float half_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                    : std::ldexp(float(fraction), -24);
  return bits >> 15 ? -size : size;
}

// Rounds to a 16-bit format with this many bits of fraction.
template <int fraction_bits>
uint32_t to_16_bits(float value) {
  constexpr int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  const uint32_t sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int significand = std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + significand, infinity);
}

inline uint32_t to_half_pair(float low, float high) {
  return to_16_bits<10>(low) | to_16_bits<10>(high) << 16;
}

inline uint32_t to_bfloat_pair(float low, float high) {
  return to_16_bits<7>(low) | to_16_bits<7>(high) << 16;
}

}  // namespace bnext::cuda
