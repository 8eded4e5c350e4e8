// What the forward and backward jobs share.
#pragma once

#include "cpu/schedule.h"
// The formulas come after the vector primitives.
#include "math/finalize.h"

namespace bnext::BNEXT_TARGET {

inline constexpr unsigned affine_rows = 1 << row_mean_hi | 1 << row_scale | 1 << row_shift;
inline constexpr unsigned correction_rows = 1 << row_slope | 1 << row_intercept;

// A row of `stats` or `partials`.
template <class Real>
ChannelVector row_of(const Problem& problem, void* rows, int64_t index) {
  return {static_cast<Real*>(rows) + index * problem.shape.channels, 1,
          sizeof(Real) == 8 ? DType::f64 : DType::f32};
}

inline Operands common_operands(const Problem& problem, const cpu::ValidBits& valid) {
  Operands operands{};
  operands.features = problem.mask ? unsigned{with_mask} : 0;
  operands.activation = problem.activation;
  operands.elements = problem.shape.elements();
  operands.x = problem.x;
  operands.residual = problem.residual;
  operands.gates = problem.gates;
  operands.valid = valid.data();
  return operands;
}

}  // namespace bnext::BNEXT_TARGET
