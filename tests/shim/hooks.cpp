// With -fsanitize=thread the compiler calls these before each load and store of the kernels.
// ThreadSanitizer's own runtime is not linked: it would know nothing of fibres and barriers.
#include <cstring>

#include "fibres.h"

using bnext::shim::Access;
using bnext::shim::touch;

#define BNEXT_HOOKS(kind, bytes)                                                \
  void __tsan_##kind##read##bytes(void* at) { touch(Access::read, at, bytes); } \
  void __tsan_##kind##write##bytes(void* at) { touch(Access::write, at, bytes); }

extern "C" {

BNEXT_HOOKS(, 1)
BNEXT_HOOKS(, 2)
BNEXT_HOOKS(, 4)
BNEXT_HOOKS(, 8)
BNEXT_HOOKS(, 16)
BNEXT_HOOKS(unaligned_, 2)
BNEXT_HOOKS(unaligned_, 4)
BNEXT_HOOKS(unaligned_, 8)
BNEXT_HOOKS(unaligned_, 16)

// GCC reports a struct's copy through these,
void __tsan_read_range(void* at, size_t bytes) { touch(Access::read, at, bytes); }
void __tsan_write_range(void* at, size_t bytes) { touch(Access::write, at, bytes); }

// and Clang through these.
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  touch(Access::read, from, bytes);
  touch(Access::write, to, bytes);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  return __tsan_memmove(to, from, bytes);
}
void* __tsan_memset(void* to, int value, size_t bytes) {
  touch(Access::write, to, bytes);
  return std::memset(to, value, bytes);
}

void __tsan_init() {}

}  // extern "C"
