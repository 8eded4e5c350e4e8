// Workspace, and the paging of large outputs.
#pragma once

#include "cpu/plan.h"

namespace bnext::cpu {

// Uninitialised bytes that start on a cache line. Throws std::bad_alloc.
class Workspace {
 public:
  explicit Workspace(int64_t bytes);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  void* data() const { return aligned_; }

 private:
  void* allocation_;
  void* aligned_;
};

// An output is often memory that the allocator has just mapped, and faulting that in 4 KB at a time
// costs more than computing it. These calls change no contents, and nothing outside the output.
class OutputPages {
 public:
  // Asks for huge pages if the output is large and not mapped yet. `output` may be null.
  OutputPages(void* output, int64_t bytes);

  // Maps one part of such an output. Workers that write to the same huge page would otherwise each
  // clear one, and all but one be thrown away.
  void populate(int part, int parts) const;

 private:
  Range unmapped_{};
};

}  // namespace bnext::cpu
