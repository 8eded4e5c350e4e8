// Moves the channel axis of a dense tensor from the middle to the end, or back.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/backend.h"
#include "cpu/memory.h"
#include "cpu/team.h"

namespace bnext::cpu {
namespace {

// 16-byte vectors need no instruction set of their own, and keep up with memory.
template <class T>
struct Square {
  typedef T Row __attribute__((vector_size(16)));
  static constexpr int side = 16 / sizeof(T);

  // The first or second halves of `a` and `b`, lane by lane in turn.
  template <int First, size_t... I>
  static Row interleave(Row a, Row b, std::index_sequence<I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * side)...);
#else
    return __builtin_shuffle(a, b, Row{(First + I / 2 + I % 2 * side)...});
#endif
  }

  __attribute__((always_inline)) static void transpose(const T* from, int64_t from_pitch, T* to,
                                                       int64_t to_pitch) {
    Row rows[side], next[side];
#pragma GCC unroll 8
    for (int i = 0; i < side; ++i) std::memcpy(&rows[i], from + i * from_pitch, sizeof(Row));
#pragma GCC unroll 3
    for (int round = 0; round < __builtin_ctz(side); ++round) {
#pragma GCC unroll 4
      for (int i = 0; i < side / 2; ++i) {
        constexpr std::make_index_sequence<side> lanes;
        next[2 * i] = interleave<0>(rows[i], rows[i + side / 2], lanes);
        next[2 * i + 1] = interleave<side / 2>(rows[i], rows[i + side / 2], lanes);
      }
#pragma GCC unroll 8
      for (int i = 0; i < side; ++i) rows[i] = next[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < side; ++i) std::memcpy(to + i * to_pitch, &rows[i], sizeof(Row));
  }
};

// From (batch, rows, columns) to (batch, columns, rows).
template <class T>
struct Transposer {
  const T* from;
  T* to;
  int64_t batch, rows, columns;

  // A tile is transposed into the first-level cache, so that both tensors are touched in runs of
  // whole lines, whatever their pitch.
  static constexpr int64_t tile_size = 16384 / sizeof(T);
  const int64_t tile_columns =
      std::min(columns, std::max<int64_t>(256 / sizeof(T), tile_size / rows));
  const int64_t tile_rows = std::min(rows, tile_size / tile_columns);
  const int64_t across = ceil_div(columns, tile_columns), down = ceil_div(rows, tile_rows);

  struct Tile {
    const T* from;
    T* to;
    int64_t rows, columns;
  };

  int64_t tiles() const { return batch * down * across; }
  Tile tile(int64_t index) const {
    const int64_t start = index / (down * across) * rows * columns;
    const int64_t row = index / across % down * tile_rows;
    const int64_t column = index % across * tile_columns;
    return {from + start + row * columns + column, to + start + column * rows + row,
            std::min(tile_rows, rows - row), std::min(tile_columns, columns - column)};
  }

  static void prefetch(const T* start, int64_t count) {
    for (int64_t i = 0; i < count; i += cache_line / sizeof(T)) __builtin_prefetch(start + i, 0, 2);
  }

  void copy(const Tile tile, const Tile next) const {
    constexpr int side = Square<T>::side;
    const int64_t pitch = columns;
    alignas(cache_line) T staged[tile_size];
    if (tile.rows >= side && tile.columns >= side) {
      // The last square of a row or column overlaps the one before.
      for (int64_t i = 0; i < tile.rows; i += side) {
        for (int64_t row = i; row < std::min(i + side, next.rows); ++row) {
          prefetch(next.from + row * pitch, next.columns);
        }
        const int64_t row = std::min(i, tile.rows - side);
        for (int64_t j = 0; j < tile.columns; j += side) {
          const int64_t column = std::min(j, tile.columns - side);
          Square<T>::transpose(tile.from + row * pitch + column, pitch,
                               staged + column * tile.rows + row, tile.rows);
        }
      }
    } else if (tile.rows > tile.columns) {
      for (int64_t column = 0; column < tile.columns; ++column) {
        for (int64_t row = 0; row < tile.rows; ++row) {
          staged[column * tile.rows + row] = tile.from[row * pitch + column];
        }
      }
    } else {
      for (int64_t row = 0; row < tile.rows; ++row) {
        for (int64_t column = 0; column < tile.columns; ++column) {
          staged[column * tile.rows + row] = tile.from[row * pitch + column];
        }
      }
    }
    if (tile.rows == rows) {
      std::memcpy(tile.to, staged, tile.rows * tile.columns * sizeof(T));
      return;
    }
    for (int64_t column = 0; column < tile.columns; ++column) {
      if (column < next.columns) prefetch(next.to + column * rows, next.rows);
      std::memcpy(tile.to + column * rows, staged + column * tile.rows, tile.rows * sizeof(T));
    }
  }

  void run(int threads) const {
    const int64_t elements = batch * rows * columns;
    const OutputPages pages(to, elements * sizeof(T));
    run_team(elements < 65536 ? 1 : threads, [&](Team team) {
      pages.populate(team.member, team.size);
      const Range own = Range{0, tiles()}.part(team.member, team.size);
      for (int64_t i = own.begin; i < own.end; ++i)
        copy(tile(i), tile(std::min(i + 1, own.end - 1)));
    });
  }
};

}  // namespace

void run(const Transposition& problem, int threads) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    Transposer<T>{static_cast<const T*>(problem.from), static_cast<T*>(problem.to),
                  problem.shape.outer, problem.shape.channels, problem.shape.inner}
        .run(threads);
  };
  const int bytes = element_bytes(problem.dtype);
  bytes == 2 ? run(uint16_t{}) : bytes == 4 ? run(uint32_t{}) : run(uint64_t{});
}

}  // namespace bnext::cpu
