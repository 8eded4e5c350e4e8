#include "races.h"

#include <algorithm>
#include <array>
#include <memory_resource>
#include <unordered_map>

namespace bnext::shim {
namespace {

// The narrowest group that holds some threads.
enum class Group : uint8_t { nobody, thread, block, team, launch };

// A byte's last write, or its reads since. Reads that are not in order share a mark, which names
// one of the readers, the group that holds them all, and the latest of their clocks.
struct Mark {
  uint32_t block;
  uint16_t thread;
  Group group;
  Access access;
  uint32_t block_arrivals, team_arrivals;
};

struct Cell {
  Mark written, read;
};

// Most memory is only ever touched in whole packs, so a line has one cell until an access splits
// it.
constexpr size_t line_bytes = 16, page_bytes = 1024;
struct Line {
  Cell* cells;
  uint32_t shift;  // a cell covers 1 << shift bytes
};
using Page = std::array<Line, page_bytes / line_bytes>;

std::pmr::monotonic_buffer_resource arena;
std::unordered_map<uintptr_t, Page> pages;
std::array<std::pair<uintptr_t, Page*>, 256> recent_pages;
uint32_t team_blocks;

inline Group group_of(const Mark& mark, const Thread& thread) {
  const Group pair = mark.block == thread.block
                         ? (mark.thread == thread.index ? Group::thread : Group::block)
                     : mark.block / team_blocks == thread.block / team_blocks ? Group::team
                                                                              : Group::launch;
  return std::max(pair, mark.group);
}

inline bool is_behind(const Mark& mark, const Thread& thread) {
  if (mark.group == Group::nobody) return true;
  const Group group = group_of(mark, thread);
  const Clock& team = thread.in_team;
  return group == Group::thread ||
         (group == Group::block && thread.in_block.waits > mark.block_arrivals) ||
         (group <= Group::team &&
          (mark.access == Access::read ? team.waits : team.fenced) > mark.team_arrivals);
}

[[gnu::cold]] const std::string* report(const Thread& thread, const char* verb,
                                        const Mark& earlier) {
  static std::string message;
  const auto name = [](uint32_t index, uint32_t block) {
    return "thread " + std::to_string(index) + " of block " + std::to_string(block);
  };
  message = "a race: " + name(thread.index, thread.block) + " " + verb + " memory that " +
            name(earlier.thread, earlier.block) +
            (earlier.group > Group::thread ? " and others" : "") +
            (earlier.access == Access::begin_copy ? " is still copying to"
             : earlier.access == Access::read || earlier.access == Access::poll
                 ? " read, with no barrier in between"
                 : " wrote, with no barrier in between");
  return &message;
}

const std::string* update(Cell& cell, const Thread& thread, Access access) {
  const bool reads = access == Access::read || access == Access::poll;
  const char* const verb = reads ? "reads" : "writes";
  if (cell.written.access == Access::begin_copy && access != Access::end_copy)
    return report(thread, verb, cell.written);
  if (!(access == Access::poll && cell.written.access == Access::send) &&
      !is_behind(cell.written, thread))
    return report(thread, verb, cell.written);

  Mark mark{thread.block, uint16_t(thread.index),   Group::thread,
            access,       thread.in_block.arrivals, thread.in_team.arrivals};
  if (is_behind(cell.read, thread)) {
    cell.read = {};
  } else if (reads) {
    mark.group = group_of(cell.read, thread);
    mark.block_arrivals = std::max(mark.block_arrivals, cell.read.block_arrivals);
    mark.team_arrivals = std::max(mark.team_arrivals, cell.read.team_arrivals);
    if (cell.read.access == Access::read) mark.access = Access::read;
  } else if (!(access == Access::send && cell.read.access == Access::poll)) {
    return report(thread, verb, cell.read);
  }
  (reads ? cell.read : cell.written) = mark;
  return nullptr;
}

Line& line_at(uintptr_t address) {
  const uintptr_t number = address / page_bytes;
  auto& recent = recent_pages[number % recent_pages.size()];
  if (recent.first != number) recent = {number, &pages[number]};
  return (*recent.second)[address % page_bytes / line_bytes];
}

void split(Line& line, uint32_t shift) {
  const size_t count = line_bytes >> shift;
  Cell* const cells = static_cast<Cell*>(arena.allocate(count * sizeof(Cell), alignof(Cell)));
  for (size_t i = 0; i < count; ++i)
    cells[i] = line.cells ? line.cells[i << shift >> line.shift] : Cell{};
  line = {cells, shift};
}

}  // namespace

void begin_launch(uint32_t blocks) {
  team_blocks = blocks;
  pages.clear();
  recent_pages = {};
  arena.release();
}

const std::string* record(const Thread& thread, Access access, const void* address, size_t bytes) {
  uintptr_t at = reinterpret_cast<uintptr_t>(address);
  const uint32_t shift = __builtin_ctzl(at | bytes | line_bytes);
  for (const uintptr_t end = at + bytes; at < end;) {
    Line& line = line_at(at);
    if (!line.cells || line.shift > shift) split(line, shift);
    do {
      if (const auto race = update(line.cells[at % line_bytes >> line.shift], thread, access))
        return race;
      at += 1 << line.shift;
    } while (at < end && at % line_bytes);
  }
  return nullptr;
}

const std::string* release(const Thread& thread, const void* address, size_t bytes) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(address);
  for (uintptr_t at = first; at < first + bytes; at += line_bytes) {
    Line& line = line_at(at);
    for (size_t i = 0; line.cells && i < line_bytes >> line.shift; ++i) {
      const Mark& read = line.cells[i].read;
      const bool by_others = read.group != Group::nobody && group_of(read, thread) > Group::block;
      if (by_others && !is_behind(read, thread))
        return report(thread, "ends, which frees shared", read);
    }
    line = {};
  }
  return nullptr;
}

}  // namespace bnext::shim
