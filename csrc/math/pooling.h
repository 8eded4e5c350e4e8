// A max-pool's formulas. Tap is an integer type with the lanes of F.
#pragma once

#include "math/activations.h"
#include "math/coefficients.h"
#include "pool_problem.h"

namespace bnext::BNEXT_TARGET {

// Every activation that a pool is fused with.
template <class Real>
struct Rectifier {
  bool clamps;
  Clamp clamp;
  LeakyRelu<Real> leaky;

  BNEXT_INLINE explicit Rectifier(const Pooling& problem)
      : clamps(problem.clamp != ActivationKind::identity),
        clamp(problem.clamp),
        leaky{Real(problem.negative_slope)} {}

  template <class F>
  BNEXT_INLINE F value(F z) const {
    return clamps ? clamp.value(z) : leaky.value(z);
  }
};

// A window's maximum, or in backward its gradient, and where in the window that is.
template <class F, class Tap>
struct Winner {
  F value;
  Tap tap;

  // As in torch, the first of equal values wins, and the last NaN. So a candidate must be what the
  // unfused layer would have stored: the activation and rounding make ties that x does not have.
  BNEXT_INLINE void consider(F candidate, int place) {
    const auto wins = (candidate > value) | (candidate != candidate);
    value = wins ? candidate : value;
    tap = wins ? Tap{} + place : tap;
  }
};

// A tap that matches no place, for a window that does not exist.
inline constexpr int no_tap = 255;

template <class F>
struct Cell {
  F at[2][2];

  // Adds the gradient of the window that is `up` and `left` of the cell's own, by 0 or 1.
  template <int size, class Tap>
  BNEXT_INLINE void receive(const Winner<F, Tap>& window, int up, int left) {
    BNEXT_UNROLL
    for (int place = 0; place < 4; ++place) {
      const int row = place / 2 + 2 * up, column = place % 2 + 2 * left;
      if (row >= size || column >= size) continue;
      at[place / 2][place % 2] += window.tap == Tap{} + (row * size + column) ? window.value : F{};
    }
  }
};

}  // namespace bnext::BNEXT_TARGET
