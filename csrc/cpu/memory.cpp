#include "cpu/memory.h"

#include <sys/mman.h>

#include <new>

#include "cpu/knob.h"
#include "cpu/plan.h"

namespace bnext::cpu {

// Aligned by hand: glibc's aligned allocation is slow, and leaves fragments between large tensors.
Workspace::Workspace(int64_t bytes)
    : allocation_(bytes ? ::operator new(bytes + 63) : nullptr),
      aligned_(reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(allocation_), 64))) {}

Workspace::~Workspace() { ::operator delete(allocation_); }

void prefer_huge_pages([[maybe_unused]] void* output, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t huge_page = 2 << 20;
  if (!output || bytes < KNOB(HUGE, 2 * huge_page)) return;
  const intptr_t start = reinterpret_cast<intptr_t>(output);
  const intptr_t first = round_up(start, huge_page), last = (start + bytes) / huge_page * huge_page;
  // Only advice: a kernel without huge pages refuses it, and the result is the same.
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace bnext::cpu
