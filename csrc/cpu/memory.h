// Workspace, and the paging of large outputs.
#pragma once

#include <cstdint>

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

// Faulting in a fresh output 4 KB at a time costs more than computing it. This asks for huge pages
// within a large output, and changes nothing outside it. `output` may be null.
void prefer_huge_pages(void* output, int64_t bytes);

}  // namespace bnext::cpu
