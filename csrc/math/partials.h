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

  // For values that may not count. The first one that does becomes the pivot.
  template <class Valid>
  BNEXT_INLINE void add_if(Valid valid, F x) {
    pivot = (valid & (count == F{})) ? x : pivot;
    add(valid ? x : pivot);
    count = valid ? count + splat<F>(1) : count;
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

// Summing about the largest part's pivot bounds the cancellation by N. The result is centred.
template <class F, int N>
BNEXT_INLINE Moments<F> merge(const Moments<F> (&parts)[N]) {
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
  return total.centred();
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
};

template <class F, int N>
BNEXT_INLINE GradSums<F> merge(const GradSums<F> (&parts)[N]) {
  GradSums<F> total = parts[0];
  BNEXT_UNROLL
  for (int i = 1; i < N; ++i) {
    total.grad += parts[i].grad;
    total.grad_offset += parts[i].grad_offset;
    total.offsets += parts[i].offsets;
  }
  return total;
}

template <class Partial>
BNEXT_INLINE Partial merge(const Partial& first, const Partial& second) {
  const Partial parts[] = {first, second};
  return merge(parts);
}

}  // namespace bnext::BNEXT_TARGET
