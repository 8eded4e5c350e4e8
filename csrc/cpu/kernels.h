// The element kernels. Each takes a tile, and knows nothing of layouts or threads.
#pragma once

#include "math/scalar.h"
#include "problem.h"

namespace bnext::BNEXT_TARGET {

// A position, or a distance, in the element tensors, the gate bits and the valid bits.
struct Cursor {
  int64_t element, gate, valid;
  int64_t ahead;  // the element to prefetch

  BNEXT_INLINE void operator+=(const Cursor& by) {
    element += by.element;
    gate += by.gate;
    valid += by.valid;
    ahead += by.ahead;
  }
};

// Rows of the coefficient table that follow those of StatsRow.
enum CoefficientRow {
  row_slope = stats_rows,
  row_intercept,
  row_negative_slope,
  coefficient_count,
};

// A tile is a set of strands. A strand is a series of packs whose lanes keep their channels: packs
// along a plane, or the same columns of successive rows. So its coefficients and its sums stay in
// registers. It takes `whole_steps` whole packs, then `partial_steps` of `partial_lanes` elements.
struct Tile {
  Cursor start, strand_stride, step_stride;
  int64_t strands, whole_steps, partial_steps;
  int partial_lanes;
  // Rows of `coefficient_pitch` Reals, with one value per strand if `planar`, else one pack.
  const void* coefficients;
  int64_t coefficient_pitch;
  bool planar;
  // Rows of `sum_pitch` Reals, with one pack per strand, which a summing kernel adds to.
  void* sums;
  int64_t sum_pitch;
  // Whether whole packs are written past the cache. They must then be aligned.
  bool streams;
};

enum Feature : unsigned {
  with_residual = 1,
  with_mask = 2,
  with_gates = 4,
  with_sums = 8,
  with_grad_x = 16,
  with_correction = 32,  // grad_x is for batch statistics
  with_grad_residual = 64,
  with_late_residual = 128,  // added after the activation
};

struct Operands {
  unsigned features;
  Activation activation;
  int64_t elements;
  const void *x, *residual, *grad;
  void *output, *grad_residual;  // output is y or grad_x
  uint8_t* gates;
  const uint8_t* valid;
};

inline constexpr int moment_sums = 2, gradient_sums = backward_partial_rows, most_sums = 4;

using Kernel = void (*)(const Operands&, const Tile&);

// Sums x - pivot and its square. The pivot is in row_mean_hi.
Kernel moments_kernel(DType dtype, const Operands& operands);
// Writes y.
Kernel forward_kernel(DType dtype, const Operands& operands);
// Takes the gradient back through the activation, then writes gradients, or sums the fields of
// GradSums (PreluSums for prelu), or both.
Kernel backward_kernel(DType dtype, const Operands& operands);

}  // namespace bnext::BNEXT_TARGET
