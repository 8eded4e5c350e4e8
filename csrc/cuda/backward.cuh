// The backward pass, as functors for the kernel in kernel.cuh.
#pragma once

#include "cuda/pass.cuh"

namespace bnext::cuda {

template <DType dtype, Variant variant>
struct BackwardPass : Pass<dtype, variant> {
  using Base = Pass<dtype, variant>;
  using Base::lanes, Base::checked;
  using typename Base::Elements, typename Base::Real, typename Base::Values, typename Base::Tile;
  using Direction = Backward;
  using Partial = GradSums<Real>;
  static constexpr bool backward = true;

  using Channel = Stats<Real>;
  struct ForReduce {
    Affine<Real> affine;
  };
  struct ForMap {
    Affine<Real> affine;
    Correction<Real> correction;
  };

  const Backward& problem;
  const Launch& launch;

  BNEXT_DEVICE Sources sources() const {
    const bool needs_x = problem.batch_stats || problem.grad_weight.data ||
                         (problem.activation.kind != ActivationKind::identity && !problem.gates);
    const bool activated = variant != Variant::plain;
    return {needs_x ? problem.x : nullptr, problem.grad, activated ? problem.residual : nullptr,
            Base::may_gate ? problem.gates : nullptr};
  }

  BNEXT_DEVICE Channel read_channel(int64_t channel, bool) const {
    return Column<Channel, Real>::read(problem.stats, problem.shape.channels, channel);
  }

  BNEXT_DEVICE void begin_run(Partial (&)[lanes], const Loaded&, int) const {}

  BNEXT_DEVICE void reduce(Partial (&run)[lanes], const ForReduce (&per_lane)[lanes],
                           const Loaded& loaded, const Tile& slab) const {
    const uint32_t valid = slab.valid_lanes(loaded.spot);
    const Values g = through_activation(per_lane, loaded, slab), x = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (valid >> lane & 1) run[lane].add(g[lane], per_lane[lane].affine.offset(x[lane]));
    }
  }

  // Every member of the team computes the coefficients. The one that `leads` writes the results.
  BNEXT_DEVICE ForMap finalize(int64_t channel, Channel stats, const Partial& total,
                               bool leads) const {
    using Partials = Column<Partial, Real>;
    const int64_t channels = problem.shape.channels;
    if (problem.stage == Stage::reduce) {
      if (leads) Partials::write(total, problem.partials, channels, channel);
      return {};
    }
    if (problem.batch_stats) stats.mean_lo = summed_mean_lo(stats, total);
    if (leads) {
      const Partial own =
          problem.own_partial ? Partials::read(problem.own_partial, channels, channel) : total;
      Elements::write(problem.grad_weight, channel, weight_gradient(stats, own));
      Elements::write(problem.grad_bias, channel, own.grad);
    }
    return {stats.affine, make_correction(stats, total)};
  }

  BNEXT_DEVICE void map(const ForMap (&per_lane)[lanes], const Loaded& loaded,
                        const Tile& slab) const {
    const uint32_t valid = slab.valid_lanes(loaded.spot);
    Values g = through_activation(per_lane, loaded, slab);
    if (problem.grad_residual) slab.store(problem.grad_residual, loaded.spot, valid, g);
    if (!problem.grad_x) return;
    if (problem.batch_stats) {
      const Values x = Elements::unpack(*loaded.x);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        g[lane] =
            input_gradient(per_lane[lane].affine, per_lane[lane].correction, g[lane], x[lane]);
      }
    } else {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane)
        g[lane] = input_gradient(per_lane[lane].affine, g[lane]);
    }
    slab.store(problem.grad_x, loaded.spot, valid, g);
  }

  // The gradient of the activation's input.
  template <class PerLane>
  BNEXT_DEVICE Values through_activation(const PerLane (&per_lane)[lanes], const Loaded& loaded,
                                         const Tile& slab) const {
    Values g = Elements::unpack(*loaded.grad);
    if (Base::may_gate && problem.gates) {
      const uint32_t open = static_cast<const uint8_t*>(
          loaded.side)[slab.gate_index(loaded.spot) & (gate_word_bytes - 1)];
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) g[lane] = open >> lane & 1 ? g[lane] : 0;
    } else if (variant != Variant::plain && problem.activation.kind != ActivationKind::identity) {
      const Values z = Base::before_activation(problem, loaded, per_lane);
      Base::with_functor(problem.activation, [&](auto activation) {
        BNEXT_UNROLL
        for (int lane = 0; lane < lanes; ++lane) g[lane] = activation.gradient(z[lane], g[lane]);
      });
    }
    return g;
  }
};

}  // namespace bnext::cuda
