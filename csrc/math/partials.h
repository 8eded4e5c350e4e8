// The mergeable state of each direction's reduction. A value-initialised partial is empty.
#pragma once

#include "math/scalar.h"

namespace bnext::BNEXT_TARGET {

// Sums of (x - pivot) and its square. The variance loses at most a factor `count` of precision when
// the pivot is one of the values, so add() a short run only, then merge() it into a total.
template <class F>
struct Moments {
  F count, pivot, sum, squares;

  // The caller sets `pivot` beforehand and `count` afterwards.
  BNEXT_INLINE void add(F x) {
    const F offset = x - pivot;
    sum += offset;
    squares = mul_add(offset, offset, squares);
  }

  BNEXT_INLINE Moments about(F new_pivot) const {
    const F step = pivot - new_pivot;
    const F new_sum = mul_add(count, step, sum);
    return {count, new_pivot, new_sum, mul_add(step, sum + new_sum, squares)};
  }

  // Moves the pivot to the mean. What rounding leaves over stays in `sum`.
  BNEXT_INLINE Moments centred() const {
    return about(mul_add(sum, reciprocal(at_least(count, splat<F>(1))), pivot));
  }
};

// Summing about the largest part's pivot bounds the cancellation by N.
template <class F, int N>
BNEXT_INLINE Moments<F> pool(const Moments<F> (&parts)[N]) {
  F largest = parts[0].count, pivot = parts[0].pivot;
  BNEXT_UNROLL
  for (int i = 1; i < N; ++i) {
    pivot = parts[i].count > largest ? parts[i].pivot : pivot;
    largest = at_least(largest, parts[i].count);
  }
  Moments<F> total = parts[0].about(pivot);
  BNEXT_UNROLL
  for (int i = 1; i < N; ++i) {
    const Moments<F> part = parts[i].about(pivot);
    total.count += part.count;
    total.sum += part.sum;
    total.squares += part.squares;
  }
  return total;
}

// Sums of the gradient g before the activation, of g * (x - mean_hi), and of x - mean_hi.
template <class F>
struct GradSums {
  F grad, grad_offset, offsets;

  BNEXT_INLINE void add(F g, F offset) {
    grad += g;
    offsets += offset;
    grad_offset = mul_add(g, offset, grad_offset);
  }

  BNEXT_INLINE GradSums centred() const { return *this; }
};

template <class F, int N>
BNEXT_INLINE GradSums<F> pool(const GradSums<F> (&parts)[N]) {
  GradSums<F> total = parts[0];
  BNEXT_UNROLL
  for (int i = 1; i < N; ++i) {
    total.grad += parts[i].grad;
    total.grad_offset += parts[i].grad_offset;
    total.offsets += parts[i].offsets;
  }
  return total;
}

// GradSums, and the gradient of prelu's slope.
template <class F>
struct PreluSums : GradSums<F> {
  F slope;

  BNEXT_INLINE PreluSums centred() const { return *this; }
};

template <class F, int N>
BNEXT_INLINE PreluSums<F> pool(const PreluSums<F> (&parts)[N]) {
  PreluSums<F> total = parts[0];
  BNEXT_UNROLL
  for (int i = 1; i < N; ++i) {
    const GradSums<F> pair[] = {total, parts[i]};
    total = {pool(pair), total.slope + parts[i].slope};
  }
  return total;
}

// Centring keeps the cancellation from compounding over a chain of merges.
template <class Partial, int N>
BNEXT_INLINE Partial merge(const Partial (&parts)[N]) {
  return pool(parts).centred();
}

template <class Partial>
BNEXT_INLINE Partial merge(const Partial& first, const Partial& second) {
  const Partial parts[] = {first, second};
  return merge(parts);
}

}  // namespace bnext::BNEXT_TARGET
