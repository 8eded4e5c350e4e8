#include "fibres.h"

#include <ucontext.h>

#include <cstring>
#include <memory>
#include <optional>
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

struct Fibre {
  std::unique_ptr<char[]> stack{new char[stack_bytes]};
  ucontext_t context;
  uint32_t thread, block;
  char* shared;
  std::optional<Scope> waits_at;  // none once it has ended
  std::vector<Copy> copies;
  int committed;
};

std::vector<std::unique_ptr<Fibre>> pool;
Fibre* running;
ucontext_t scheduler;
const std::function<void()>* body;
const char* fault;

// A missing barrier shows only in one order of the threads, so the order keeps changing.
bool reversed;

void start(Fibre& fibre, uint32_t thread, uint32_t block, char* shared) {
  fibre.thread = thread;
  fibre.block = block;
  fibre.shared = shared;
  fibre.copies.clear();
  fibre.committed = 0;
  getcontext(&fibre.context);
  fibre.context.uc_stack = {fibre.stack.get(), 0, stack_bytes};
  fibre.context.uc_link = &scheduler;
  makecontext(
      &fibre.context,
      [] {
        (*body)();
        if (!running->copies.empty()) fault = "a thread ended with a copy in flight";
        running->waits_at.reset();
      },
      0);
}

// Runs `count` members in turn, and returns the barrier that they all reached.
template <class Advance>
std::optional<Scope> advance_together(int count, bool backwards, Advance advance) {
  std::optional<Scope> reached;
  for (int i = 0; i < count; ++i) {
    const std::optional<Scope> own = advance(backwards ? count - 1 - i : i);
    if (i > 0 && own != reached) throw std::logic_error("threads parted ways at a barrier");
    reached = own;
  }
  return reached;
}

std::optional<Scope> advance_block(int first_fibre, int threads) {
  for (;;) {
    const auto reached = advance_together(threads, reversed = !reversed, [&](int thread) {
      running = pool[first_fibre + thread].get();
      swapcontext(&scheduler, &running->context);
      if (fault) throw std::logic_error(std::exchange(fault, nullptr));
      return running->waits_at;
    });
    if (reached != Scope::block) return reached;
  }
}

}  // namespace

void run(const Grid& grid, const std::function<void()>& kernel) {
  body = &kernel;
  while (pool.size() < size_t(grid.blocks_together) * grid.threads) {
    pool.push_back(std::make_unique<Fibre>());
  }
  // Each block's shared memory is an allocation of its own, so that ASan sees an overrun.
  std::vector<std::vector<char>> shared(grid.blocks_together);
  for (int64_t first = 0; first < grid.blocks; first += grid.blocks_together) {
    for (int block = 0; block < grid.blocks_together; ++block) {
      shared[block].assign(grid.shared_bytes, char(poison));
      for (int thread = 0; thread < grid.threads; ++thread) {
        start(*pool[block * grid.threads + thread], thread, first + block, shared[block].data());
      }
    }
    while (const auto reached = advance_together(grid.blocks_together, reversed, [&](int block) {
             return advance_block(block * grid.threads, grid.threads);
           })) {
      if (reached != grid.widest_barrier) throw std::logic_error("the launch has no such barrier");
    }
  }
}

uint32_t thread_index() { return running->thread; }
uint32_t block_index() { return running->block; }
char* shared_memory() { return running->shared; }

void barrier(Scope scope) {
  running->waits_at = scope;
  swapcontext(&running->context, &scheduler);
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
