#include "fibres.h"

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace bnext::shim {
namespace {

constexpr size_t stack_bytes = 128 << 10;
constexpr int poison = 0xff;  // NaN in every floating-point format

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int group;
};

struct Barrier {
  int size, arrived = 0;
  uint32_t openings = 0;
};

constexpr int warp_threads = 32, scopes = 4;

struct Block {
  std::vector<char> shared;  // an allocation of its own, so that ASan sees an overrun
  std::vector<Barrier> warps;
  Barrier barrier;
  int alive;
};

struct Fibre {
  std::unique_ptr<char[]> stack{new char[stack_bytes]};
  ucontext_t context;
  Thread thread;
  Block* block;
  Barrier* barriers[scopes];
  Clock in_warp;
  Scope waits_in;
  bool fences;  // at its last arrival at the team's barrier
  bool waited_for_previous_kernel, ended;
  char offers[2][32];  // to its warp; the next swap may begin before all have finished this one
  std::vector<Copy> copies;
  int committed;

  Clock& clock(Scope scope) {
    return scope == Scope::warp    ? in_warp
           : scope == Scope::block ? thread.in_block
                                   : thread.in_team;
  }
  bool can_run() { return !ended && barriers[int(waits_in)]->openings >= clock(waits_in).waits; }
};

std::vector<std::unique_ptr<Fibre>> pool;
std::vector<Block> blocks;
Fibre* running;
ucontext_t scheduler;
const std::function<void()>* body;
std::string fault;  // the first
bool progressed;

// A poll that comes too early shows only in one order of the blocks, so the order keeps changing.
bool reversed;

void fail(const std::string& reason) {
  if (fault.empty()) fault = reason;
}

bool is_within(const void* address, const void* first, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(first) < bytes;
}

void run_body() {
  (*body)();
  Fibre& fibre = *running;
  if (!fibre.copies.empty()) fail("a thread ended with a copy in flight");
  if (fibre.thread.in_team.arrivals != fibre.thread.in_team.waits)
    fail("a thread ended between the halves of a barrier");
  if (--fibre.block->alive == 0) {
    std::vector<char>& shared = fibre.block->shared;
    if (const auto race = release(fibre.thread, shared.data(), shared.size())) fail(*race);
    std::fill(shared.begin(), shared.end(), poison);
  }
  fibre.ended = progressed = true;
}

void start(Fibre& fibre) {
  fibre.in_warp = {};
  fibre.waits_in = Scope::warp;
  fibre.committed = 0;
  fibre.waited_for_previous_kernel = fibre.ended = false;
  fibre.copies.clear();
  getcontext(&fibre.context);
  fibre.context.uc_stack = {fibre.stack.get(), 0, stack_bytes};
  fibre.context.uc_link = &scheduler;
  makecontext(&fibre.context, run_body, 0);
}

// Runs each of `count` members in turn as far ahead of the others as it can get, until none can go
// on. Returns whether any did.
template <class Advance>
bool exhaust(int count, bool backwards, Advance advance) {
  for (bool any = false;; any = true) {
    bool again = false;
    for (int i = 0; i < count; ++i) again |= advance(backwards ? count - 1 - i : i);
    if (!again) return any;
  }
}

bool advance_block(int first_fibre, int threads) {
  const bool backwards = reversed = !reversed;
  return exhaust(threads / warp_threads, backwards, [&](int warp) {
    return exhaust(warp_threads, backwards, [&](int lane) {
      running = pool[first_fibre + warp * warp_threads + lane].get();
      progressed = false;
      if (running->can_run()) swapcontext(&scheduler, &running->context);
      running = nullptr;
      if (!fault.empty()) throw std::logic_error(std::exchange(fault, {}));
      return progressed;
    });
  });
}

}  // namespace

void run(const Grid& grid, const std::function<void()>& kernel) {
  body = &kernel;
  const int together = grid.blocks_together, fibres = together * grid.threads;
  while (int(pool.size()) < fibres) pool.push_back(std::make_unique<Fibre>());
  blocks.resize(together);
  begin_launch(together);
  for (int64_t first = 0; first < grid.blocks; first += together) {
    // A scope that the launch lacks has a barrier that never opens.
    Barrier cluster{grid.widest_barrier == Scope::cluster ? fibres : -1};
    Barrier whole{grid.widest_barrier == Scope::grid ? fibres : -1};
    for (Block& block : blocks) {
      block = {std::vector<char>(grid.shared_bytes, char(poison)),
               std::vector<Barrier>(grid.threads / warp_threads, {warp_threads}),
               {grid.threads},
               grid.threads};
    }
    for (int i = 0; i < fibres; ++i) {
      Fibre& fibre = *pool[i];
      fibre.thread = {uint32_t(i % grid.threads), uint32_t(first + i / grid.threads), {}, {}};
      Block& block = *(fibre.block = &blocks[i / grid.threads]);
      Barrier* const barriers[] = {&block.warps[fibre.thread.index / warp_threads], &block.barrier,
                                   &cluster, &whole};
      std::copy_n(barriers, scopes, fibre.barriers);
      start(fibre);
    }
    exhaust(together, reversed,
            [&](int block) { return advance_block(block * grid.threads, grid.threads); });
    for (const Block& block : blocks) {
      if (block.alive) throw std::logic_error("threads wait for something that never comes");
    }
  }
}

uint32_t thread_index() { return running->thread.index; }
uint32_t block_index() { return running->thread.block; }
char* shared_memory() { return running->block->shared.data(); }

const void* in_block(const void* shared, uint32_t member) {
  return blocks.at(member).shared.data() + (static_cast<const char*>(shared) - shared_memory());
}

void wait_for_previous_kernel() { running->waited_for_previous_kernel = true; }
void let_others_run() { swapcontext(&running->context, &scheduler); }

void arrive(Scope scope, bool fences) {
  Clock& clock = running->clock(scope);
  if (clock.arrivals++ != clock.waits) fail("a thread arrived twice in a row");
  if (scope > Scope::block) running->fences = fences;
  Barrier& barrier = *running->barriers[int(scope)];
  if (++barrier.arrived == barrier.size) barrier = {barrier.size, 0, barrier.openings + 1};
  progressed = true;
}

void wait(Scope scope) {
  Clock& clock = running->clock(running->waits_in = scope);
  ++clock.waits;
  if (running->fences) clock.fenced = clock.waits;
  let_others_run();
  progressed = true;
}

void swap_in_warp(void* value, size_t bytes, uint32_t difference) {
  const int parity = running->in_warp.arrivals % 2;
  std::memcpy(running->offers[parity], value, bytes);
  arrive(Scope::warp);
  wait(Scope::warp);
  const size_t threads = running->block->barrier.size;
  const size_t other = (running->block - blocks.data()) * threads + (thread_index() ^ difference);
  std::memcpy(value, pool[other]->offers[parity], bytes);
}

void check_aligned(const void* pointer, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignment) fail("a misaligned access");
}

void touch(Access access, const void* address, size_t bytes) {
  if (!running || is_within(address, running->stack.get(), stack_bytes)) return;
  const std::vector<char>& shared = running->block->shared;
  if (!running->waited_for_previous_kernel && !is_within(address, shared.data(), shared.size()))
    fail("a race: a thread uses global memory while the previous kernel may be running");
  if (const auto race = record(running->thread, access, address, bytes)) fail(*race);
}

void send(void* to, const void* from, size_t bytes) {
  check_aligned(to, bytes);
  touch(Access::send, to, bytes);
  std::memcpy(to, from, bytes);
  progressed = true;  // another fibre may be polling for it
}

void poll(void* to, const void* from, size_t bytes) {
  check_aligned(from, bytes);
  touch(Access::poll, from, bytes);
  std::memcpy(to, from, bytes);
}

void prefetch(const void* from) { (void)char(*static_cast<const volatile char*>(from)); }

void copy_async(void* to, const void* from, size_t bytes) {
  check_aligned(to, bytes);
  check_aligned(from, bytes);
  touch(Access::read, from, bytes);
  touch(Access::begin_copy, to, bytes);
  std::memset(to, poison, bytes);
  running->copies.push_back({to, from, bytes, running->committed});
}

void commit_copies() { ++running->committed; }

void wait_for_copies(int newest_groups_to_leave) {
  std::vector<Copy>& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running->committed - newest_groups_to_leave;
       ++copy) {
    touch(Access::end_copy, copy->to, copy->bytes);
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace bnext::shim
