// All that is done per channel between the reduce and the map. A back end only loads and stores.
#pragma once

#include "math/coefficients.h"
#include "problem.h"

namespace bnext::BNEXT_TARGET {

template <class F>
BNEXT_INLINE auto counts_as_batch(F count) {
  return count >= splat<F>(2);
}

// Rounds to a 16-bit dtype, away from zero with the probability that leaves no bias. Rounding to
// nearest would drop every update below half a unit in the last place, and the buffer would stall.
template <class F, class Words>
BNEXT_INLINE F dithered(F value, DType dtype, Words noise) {
  if (element_bytes(dtype) > 2) return value;
  const int dropped = dtype == DType::f16 ? 13 : 16;
  // float16's subnormals have the spacing of its lowest normal values, so move them there.
  const F lowest = splat<F>(dtype == DType::f16 ? 0x1p-14 : 0);
  const F lift = at_least(value, -value) >= lowest ? F{} : value < F{} ? -lowest : lowest;
  const Words bits = same_bits<Words>(value + lift) + (noise >> (32 - dropped));
  return same_bits<F>(bits >> dropped << dropped) - lift;
}

// A channel's parameters and running statistics.
template <class F>
struct State {
  F weight, bias, mean, variance;
};

// Records a batch in the running statistics. `batches_before` matters if problem.reads_counter().
//
// One overflowed batch must not spoil them for good, so a channel keeps both unless each new value
// fits its buffer's dtype. A cumulative average cannot leave a batch out, because all channels
// share one counter: there the channel becomes NaN, as stock's does.
template <class F>
BNEXT_INLINE void record(const Forward& problem, int64_t batches_before,
                         const Distribution<F>& batch, State<F>& state) {
  const F one = splat<F>(1);
  const F share =
      splat<F>(problem.cumulative ? 1 / (double(batches_before) + 1) : problem.momentum);
  const F batch_mean = batch.mean_hi + batch.mean_lo;
  const F unbiased = batch.variance * (batch.count / (batch.count - one));
  F mean = mul_add(share, batch_mean, (one - share) * state.mean);
  F variance = mul_add(share, unbiased, (one - share) * state.variance);
  const DType mean_dtype = problem.running_mean.dtype, variance_dtype = problem.running_var.dtype;
  const auto fits = (at_least(mean, -mean) <= splat<F>(largest_finite(mean_dtype))) &
                    (at_least(variance, -variance) <= splat<F>(largest_finite(variance_dtype)));
  if constexpr (sizeof(Lane<F>) == 4) {
    // Multiples of the golden ratio spread evenly. Without a counter, the batch's bits must do.
    using Words = typename WordsOf<F>::type;
    const Words seed = problem.counter ? Words{} + uint32_t(batches_before)
                                       : same_bits<Words>(batch_mean) ^ same_bits<Words>(unbiased);
    const Words noise = seed * 0x9e3779b9u + 0x80000000u;
    mean = dithered(mean, mean_dtype, noise);
    variance = dithered(variance, variance_dtype, noise);
  }
  const auto counts = counts_as_batch(batch.count);
  const F spoilt = splat<F>(NAN);
  state.mean = !counts ? state.mean : fits ? mean : problem.cumulative ? spoilt : state.mean;
  state.variance = !counts              ? state.variance
                   : fits               ? variance
                   : problem.cumulative ? spoilt
                                        : state.variance;
}

// If `records`, it also brings `state` up to date.
template <class F>
BNEXT_INLINE Stats<F> finalize_statistics(const Forward& problem, const Moments<F>& centred,
                                          State<F>& state, bool records, int64_t batches_before) {
  const Distribution<F> of = problem.batch_stats ? batch_distribution(centred)
                                                 : running_distribution(state.mean, state.variance);
  if (records) record(problem, batches_before, of, state);
  return make_stats(of, state.weight, state.bias, splat<F>(problem.eps));
}

template <class F>
struct Gradients {
  Correction<F> correction;
  F weight, bias;
};

// `total` covers the whole batch, and `own` this rank's share of it.
template <class F>
BNEXT_INLINE Gradients<F> finalize_gradients(const Backward& problem, Stats<F> stats,
                                             const GradSums<F>& total, const GradSums<F>& own) {
  if (problem.batch_stats) stats.mean_lo = summed_mean_lo(stats, total);
  return {make_correction(stats, total), weight_gradient(stats, own), own.grad};
}

}  // namespace bnext::BNEXT_TARGET
