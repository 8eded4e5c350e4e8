// A pretend GPU: each thread of a launch is a fibre that runs until it has to wait.
//
// It checks indexing, tails, barriers and waits. It says nothing about memory ordering or speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace bnext::shim {

enum class Scope { warp, block, cluster, grid };

struct Grid {
  int64_t blocks;
  int threads, shared_bytes;
  Scope widest_barrier;
  int blocks_together;  // the cluster's size, or the grid's
};

// Throws std::logic_error if threads wait for good, or end with a copy in flight.
void run(const Grid& grid, const std::function<void()>& kernel);

// For the running fibre.
uint32_t thread_index();
uint32_t block_index();
char* shared_memory();
const void* in_block(const void* shared, uint32_t member);
void arrive(Scope scope);
void wait(Scope scope);
void swap_in_warp(void* value, size_t bytes, uint32_t difference);
void let_others_run();
// After something that another fibre may be polling for.
void note_progress();
void check_aligned(const void* pointer, size_t alignment);

// The destination holds NaNs until the thread has waited for the copy's group.
void copy_async(void* to, const void* from, size_t bytes);
void commit_copies();
void wait_for_copies(int newest_groups_to_leave);

}  // namespace bnext::shim
