// Finds two accesses to one byte of shared or global memory, at least one of them a write, that no
// barrier puts in order. It finds them in whichever order the threads happened to run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace bnext::shim {

// A thread's progress through the barriers of one scope.
struct Clock {
  uint32_t arrivals, waits;
  uint32_t fenced;  // `waits`, after the last barrier that also published writes
};

struct Thread {
  uint32_t index, block;
  Clock in_block;
  Clock in_team;  // its cluster, or the whole of a cooperative launch
};

enum class Access : uint8_t {
  read,
  write,
  poll,        // an atomic read, which may meet a `send`
  send,        // an atomic write
  begin_copy,  // nothing may touch an asynchronous copy's destination until its `end_copy`
  end_copy,
};

// Forgets every access. Teams are runs of this many blocks.
void begin_launch(uint32_t team_blocks);

// These return what went wrong, or null.
const std::string* record(const Thread& thread, Access access, const void* address, size_t bytes);
// The last thread of a block gives up its shared memory.
const std::string* release(const Thread& thread, const void* address, size_t bytes);

}  // namespace bnext::shim
