// A pretend GPU: each thread of a launch is a fibre that runs until it has to wait.
//
// It checks indexing, tails, barriers and waits, and through races.h the order of memory accesses.
// It says nothing about speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "races.h"

namespace bnext::shim {

enum class Scope { warp, block, cluster, grid };

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;
  Scope widest_barrier;
  int blocks_together;  // the cluster's size, or the grid's
};

// Throws std::logic_error if threads race, wait for good, or end with a copy in flight.
void run(const Grid& grid, const std::function<void()>& kernel);

// For the running fibre.
uint32_t thread_index();
uint32_t block_index();
char* shared_memory();
const void* in_block(const void* shared, uint32_t member);
// Until then, the thread may touch no global memory.
void wait_for_previous_kernel();
// Without a fence, a barrier orders the reads before it, but not the writes.
void arrive(Scope scope, bool fences = true);
void wait(Scope scope);
void swap_in_warp(void* value, size_t bytes, uint32_t difference);
void let_others_run();
void check_aligned(const void* pointer, size_t alignment);

// Tells the race checker of a load or a store. Outside a launch it does nothing.
void touch(Access access, const void* address, size_t bytes);
void send(void* to, const void* from, size_t bytes);
void poll(void* to, const void* from, size_t bytes);
// A real read, so that ASan checks the address. It races with nothing.
void prefetch(const void* from);

// The destination holds NaNs until the thread has waited for the copy's group.
void copy_async(void* to, const void* from, size_t bytes);
void commit_copies();
void wait_for_copies(int newest_groups_to_leave);

// Whether a test has taken out the barrier or wait on this line of the kernels' source.
bool is_omitted(const char* file, int line);

}  // namespace bnext::shim
