// From a channel's sums to the coefficients of its element maps, and those maps.
#pragma once

#include "math/partials.h"

namespace bnext::BNEXT_TARGET {

template <class F>
BNEXT_INLINE auto is_finite(F value) {
  return value - value == F{};
}

// The mean is subtracted before scaling, and in two parts, so that a large mean costs no precision.
template <class F>
struct Affine {
  F mean_hi, scale, shift;

  BNEXT_INLINE F offset(F x) const { return x - mean_hi; }
  BNEXT_INLINE F operator()(F x) const { return mul_add(offset(x), scale, shift); }
};

// What forward leaves for backward, in the order of StatsRow.
template <class F>
struct Stats {
  Affine<F> affine;
  F mean_lo, inv_std, count;
};

template <class F>
struct Distribution {
  F count, mean_hi, mean_lo, variance;  // the biased variance
};

// An overflowed variance becomes NaN: as infinity it would give a finite, wrong output.
template <class F>
BNEXT_INLINE Distribution<F> batch_distribution(const Moments<F>& centred) {
  const F count = at_least(centred.count, splat<F>(1));
  const F mean_lo = centred.sum / count;
  const F variance = centred.squares / count - mean_lo * mean_lo;
  const F checked = at_least(variance, F{}) + (variance - variance);
  // mean_hi gives up the bits that x - mean_hi would round away, the same way for every x. Summed
  // over a batch, that bias would spoil the weight's gradient.
  const F coarse = square_root(checked) * splat<F>(48);
  const F mean_hi = (centred.pivot + coarse) - coarse;
  return {centred.count, mean_hi, mean_lo + (centred.pivot - mean_hi), checked};
}

template <class F>
BNEXT_INLINE Distribution<F> running_distribution(F mean, F variance) {
  return {F{}, mean, F{}, variance};
}

template <class F>
BNEXT_INLINE Stats<F> make_stats(const Distribution<F>& of, F weight, F bias, F eps) {
  const F inv_std = splat<F>(1) / square_root(of.variance + eps);
  const F scale = weight * inv_std;
  return {{of.mean_hi, scale, mul_add(-of.mean_lo, scale, bias)}, of.mean_lo, inv_std, of.count};
}

// The gradient's mean multiplies any error in the mean of x by the count. Taking that mean from the
// very offsets that were summed cancels it. `sums` must cover the whole batch.
template <class F>
BNEXT_INLINE F summed_mean_lo(const Stats<F>& stats, const GradSums<F>& sums) {
  return sums.offsets / at_least(stats.count, splat<F>(1));
}

// The bias's gradient is sums.grad.
template <class F>
BNEXT_INLINE F weight_gradient(const Stats<F>& stats, const GradSums<F>& sums) {
  return mul_add(-stats.mean_lo, sums.grad, sums.grad_offset) * stats.inv_std;
}

// What the batch statistics add to the input's gradient: slope * (x - mean_hi) + intercept.
template <class F>
struct Correction {
  F slope, intercept;
};

template <class F>
BNEXT_INLINE Correction<F> make_correction(const Stats<F>& stats, const GradSums<F>& sums) {
  const F count = at_least(stats.count, splat<F>(1));
  const F slope = -(weight_gradient(stats, sums) / count) * stats.inv_std;
  return {slope, mul_add(-slope, stats.mean_lo, -(sums.grad / count))};
}

// With running statistics. It does not touch x, which may be infinite.
template <class F>
BNEXT_INLINE F input_gradient(const Affine<F>& affine, F g) {
  return g * affine.scale;
}

// With batch statistics.
template <class F>
BNEXT_INLINE F input_gradient(const Affine<F>& affine, const Correction<F>& correction, F g, F x) {
  return input_gradient(affine,
                        mul_add(correction.slope, affine.offset(x), g + correction.intercept));
}

}  // namespace bnext::BNEXT_TARGET
