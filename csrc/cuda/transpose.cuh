// Brings a tensor into the other layout through shared memory, so that both sides move whole lines.
#pragma once

#include "cuda/launch.h"
#include "cuda/pack.cuh"

namespace bnext::cuda {

// A thread has one column of the tile, and every few rows of it.
template <class Visit>
BNEXT_DEVICE void visit_tile(int64_t rows_left, int64_t columns_left, Visit visit) {
  constexpr int rows_apart = tile_threads / tile_side;
  const uint32_t thread = thread_index();
  const int column = thread % tile_side, first_row = thread / tile_side;
  const int rows = column >= columns_left ? 0 : rows_left < tile_side ? rows_left : tile_side;
  BNEXT_UNROLL
  for (int nth = 0; nth < tile_side / rows_apart; ++nth) {
    const int row = first_row + nth * rows_apart;
    visit(nth, row, column, row < rows);
  }
}

template <DType dtype>
BNEXT_KERNEL(tile_threads)
void transpose(BNEXT_KERNEL_PARAMETER Tiles tiles) {
  using Stored = typename Format<dtype>::Stored;
  const Transposition& problem = tiles.problem;
  const int64_t rows = problem.shape.channels, columns = problem.shape.inner;
  const uint32_t band = tiles.by_across.quotient(block_index());
  const int64_t left = int64_t(tiles.by_across.remainder(block_index())) * tile_side;
  const int64_t top = int64_t(tiles.by_down.remainder(band)) * tile_side;
  const int64_t matrix = tiles.by_down.quotient(band) * rows * columns;
  const Stored* const from =
      static_cast<const Stored*>(problem.from) + matrix + top * columns + left;
  Stored* const to = static_cast<Stored*>(problem.to) + matrix + left * rows + top;
  Stored* const tile = reinterpret_cast<Stored*>(shared_memory(0));
  constexpr int pitch = tile_pitch(dtype);

  wait_for_previous_kernel();
  Stored values[tile_side * tile_side / tile_threads];
  visit_tile(rows - top, columns - left, [&](int nth, int row, int column, bool inside) {
    values[nth] = inside ? from[row * columns + column] : 0;
  });
  visit_tile(rows - top, columns - left,
             [&](int nth, int row, int column, bool) { tile[column * pitch + row] = values[nth]; });
  block_barrier();
  visit_tile(columns - left, rows - top, [&](int, int row, int column, bool inside) {
    if (inside) to[row * rows + column] = tile[row * pitch + column];
  });
}

}  // namespace bnext::cuda
