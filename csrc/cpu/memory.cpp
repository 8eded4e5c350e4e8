#include "cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace bnext::cpu {

// Aligned by hand: glibc's aligned allocation is slow, and leaves fragments between large tensors.
Workspace::Workspace(int64_t bytes)
    : allocation_(bytes ? ::operator new(bytes + 63) : nullptr),
      aligned_(reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(allocation_), 64))) {}

Workspace::~Workspace() { ::operator delete(allocation_); }

#ifdef __linux__

namespace {

constexpr int64_t huge_page = 2 << 20;
// MADV_POPULATE_WRITE, which older headers lack.
constexpr int populate_write = 23;

// Only advice: where the kernel refuses it, the result is the same.
void advise(Range addresses, int advice) {
  if (addresses.size() > 0)
    madvise(reinterpret_cast<void*>(addresses.begin), addresses.size(), advice);
}

}  // namespace

OutputPages::OutputPages(void* output, int64_t bytes) {
  if (!output || bytes < huge_page) return;
  const int64_t page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<intptr_t>(output);
  const Range pages{round_up(start, page), (start + bytes) / page * page};
  // A heap grows at its end, where the allocator's own bookkeeping may have mapped one huge page.
  for (const int64_t probe : {pages.end - page, pages.begin + pages.size() / page / 2 * page}) {
    unsigned char mapped = 1;
    mincore(reinterpret_cast<void*>(probe), page, &mapped);
    if (!(mapped & 1)) unmapped_ = pages;
  }
  advise({round_up(unmapped_.begin, huge_page), unmapped_.end / huge_page * huge_page},
         MADV_HUGEPAGE);
}

void OutputPages::populate(int part, int parts) const {
  if (unmapped_.size() == 0) return;
  const Range share =
      Range{unmapped_.begin / huge_page * huge_page, unmapped_.end}.part(part, parts, huge_page);
  advise({std::max(share.begin, unmapped_.begin), share.end}, populate_write);
}

#else

OutputPages::OutputPages(void*, int64_t) {}
void OutputPages::populate(int, int) const {}

#endif

}  // namespace bnext::cpu
