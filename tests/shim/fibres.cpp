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
  int size, arrived = 0, openings = 0;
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
  uint32_t thread, block_index;
  Block* block;
  Barrier* barriers[scopes];
  int arrivals[scopes], waits[scopes];
  int waits_in;  // a scope
  bool ended;
  char offers[2][32];  // to its warp; the next swap may begin before all have finished this one
  std::vector<Copy> copies;
  int committed;

  bool can_run() const { return !ended && barriers[waits_in]->openings >= waits[waits_in]; }
};

std::vector<std::unique_ptr<Fibre>> pool;
std::vector<Block> blocks;
Fibre* running;
ucontext_t scheduler;
const std::function<void()>* body;
const char* fault;
bool progressed;

// A missing barrier shows only in one order of the threads, so the order keeps changing.
bool reversed;

void run_body() {
  (*body)();
  Fibre& fibre = *running;
  if (!fibre.copies.empty()) fault = "a thread ended with a copy in flight";
  if (!std::equal(fibre.arrivals, fibre.arrivals + scopes, fibre.waits))
    fault = "a thread ended between the halves of a barrier";
  if (--fibre.block->alive == 0)
    std::fill(fibre.block->shared.begin(), fibre.block->shared.end(), poison);
  fibre.ended = progressed = true;
}

void start(Fibre& fibre) {
  std::fill_n(fibre.arrivals, scopes, 0);
  std::fill_n(fibre.waits, scopes, 0);
  fibre.waits_in = fibre.committed = 0;
  fibre.ended = false;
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
      if (fault) throw std::logic_error(std::exchange(fault, nullptr));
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
      fibre.thread = i % grid.threads;
      fibre.block_index = first + i / grid.threads;
      Block& block = *(fibre.block = &blocks[i / grid.threads]);
      Barrier* const barriers[] = {&block.warps[fibre.thread / warp_threads], &block.barrier,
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

uint32_t thread_index() { return running->thread; }
uint32_t block_index() { return running->block_index; }
char* shared_memory() { return running->block->shared.data(); }

const void* in_block(const void* shared, uint32_t member) {
  return blocks.at(member).shared.data() + (static_cast<const char*>(shared) - shared_memory());
}

void note_progress() { progressed = true; }
void let_others_run() { swapcontext(&running->context, &scheduler); }

void arrive(Scope scope) {
  const int at = int(scope);
  if (running->arrivals[at]++ != running->waits[at]) fault = "a thread arrived twice in a row";
  Barrier& barrier = *running->barriers[at];
  if (++barrier.arrived == barrier.size) barrier = {barrier.size, 0, barrier.openings + 1};
  note_progress();
}

void wait(Scope scope) {
  ++running->waits[running->waits_in = int(scope)];
  let_others_run();
  note_progress();
}

void swap_in_warp(void* value, size_t bytes, uint32_t difference) {
  const int parity = running->arrivals[int(Scope::warp)] % 2;
  std::memcpy(running->offers[parity], value, bytes);
  arrive(Scope::warp);
  wait(Scope::warp);
  const size_t threads = running->block->barrier.size;
  const size_t other = (running->block - blocks.data()) * threads + (running->thread ^ difference);
  std::memcpy(value, pool[other]->offers[parity], bytes);
}

void check_aligned(const void* pointer, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignment) fault = "a misaligned access";
}

void copy_async(void* to, const void* from, size_t bytes) {
  check_aligned(to, bytes);
  check_aligned(from, bytes);
  std::memset(to, poison, bytes);
  running->copies.push_back({to, from, bytes, running->committed});
}

void commit_copies() { ++running->committed; }

void wait_for_copies(int newest_groups_to_leave) {
  std::vector<Copy>& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running->committed - newest_groups_to_leave;
       ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace bnext::shim
