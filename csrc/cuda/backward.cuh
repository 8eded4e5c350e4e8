// The backward pass, as functors for the kernel in kernel.cuh.
#pragma once

#include "cuda/pass.cuh"

namespace bnext::cuda {

// Ranks exchange the same rows whatever the activation, and each keeps its slope's gradient.
template <class Real>
struct Column<PreluSums<Real>, Real> : Column<GradSums<Real>, Real> {
  static BNEXT_DEVICE PreluSums<Real> read(const void* table, int64_t channels, int64_t channel,
                                           int64_t part = 0) {
    return {Column<GradSums<Real>, Real>::read(table, channels, channel, part), 0};
  }
};

template <DType dtype, Variant variant, bool is_checked>
struct BackwardPass : Pass<dtype, variant, is_checked> {
  using Base = Pass<dtype, variant, is_checked>;
  using Base::lanes, Base::checked, Base::is_prelu;
  using typename Base::Elements, typename Base::Real, typename Base::Values, typename Base::Loaded;
  using Direction = Backward;
  using Partial = std::conditional_t<is_prelu, PreluSums<Real>, GradSums<Real>>;
  static constexpr bool backward = true;

  struct Run {
    Partial of[lanes];
  };
  struct Normalises {
    Affine<Real> affine;
  };
  struct Corrects {
    Affine<Real> affine;
    Correction<Real> correction;
  };
  using ForReduce = typename Base::template PerChannel<Normalises>;
  using ForMap = typename Base::template PerChannel<Corrects>;
  // A cell of the channel table has no room for both the statistics and a slope.
  using Channel = std::conditional_t<is_prelu, ForReduce, Stats<Real>>;

  const Backward& problem;
  const Launch& launch;

  BNEXT_DEVICE Sources sources() const {
    const bool needs_x = !Base::has_options || problem.batch_stats || problem.grad_weight.data ||
                         (problem.activation.kind != ActivationKind::identity && !problem.gates);
    return {Base::source(needs_x ? problem.x : nullptr, true),
            {problem.grad, true},
            Base::source(problem.residual, false),
            Base::source(problem.gates, Base::adds)};
  }

  BNEXT_DEVICE Channel read_channel(int64_t channel, bool) const {
    if constexpr (is_prelu)
      return {saved<Normalises>(channel), Base::read_prelu(problem.negative_slope, channel)};
    else
      return saved<Stats<Real>>(channel);
  }

  template <class FirstRows>
  BNEXT_DEVICE FirstRows saved(int64_t channel) const {
    return Column<FirstRows, Real>::read(problem.stats, problem.shape.channels, channel);
  }

  BNEXT_DEVICE Run begin_run(const Pack*, int) const { return {}; }

  BNEXT_DEVICE void reduce(Run& run, const ForReduce (&per_lane)[lanes],
                           const Loaded& loaded) const {
    const Values g = through_activation(per_lane, loaded), x = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (loaded.lanes.valid >> lane & 1)
        run.of[lane].add(g[lane], per_lane[lane].affine.offset(x[lane]));
    }
    if constexpr (is_prelu) {
      const Values z = Base::before_activation(bool(sources().residual), loaded, per_lane),
                   given = Elements::unpack(*loaded.grad);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        if (loaded.lanes.valid >> lane & 1)
          run.of[lane].slope += per_lane[lane].prelu.slope_gradient(z[lane], given[lane]);
      }
    }
  }

  // Every member of the team computes the coefficients. The one that `leads` writes the results.
  BNEXT_DEVICE ForMap finalize(int64_t channel, Channel read, const Partial& total,
                               bool leads) const {
    if constexpr (is_prelu) {
      if (leads && problem.stage != Stage::apply)
        Elements::write(problem.grad_slope, channel, total.slope);
      return {use_sums(channel, saved<Stats<Real>>(channel), total, leads), read.prelu};
    } else {
      return use_sums(channel, read, total, leads);
    }
  }

  BNEXT_DEVICE Corrects use_sums(int64_t channel, Stats<Real> stats, const GradSums<Real>& total,
                                 bool leads) const {
    using Partials = Column<GradSums<Real>, Real>;
    const int64_t channels = problem.shape.channels;
    if (problem.stage == Stage::reduce) {
      if (leads) Partials::write(total, problem.partials, channels, channel);
      return {};
    }
    const GradSums<Real> own = leads && problem.own_partial
                                   ? Partials::read(problem.own_partial, channels, channel)
                                   : total;
    const Gradients<Real> gradients = finalize_gradients(problem, stats, total, own);
    if (leads) {
      Elements::write(problem.grad_weight, channel, gradients.weight);
      Elements::write(problem.grad_bias, channel, gradients.bias);
    }
    return {stats.affine, gradients.correction};
  }

  BNEXT_DEVICE void map(const ForMap (&per_lane)[lanes], const Loaded& loaded) const {
    Values g = through_activation(per_lane, loaded);
    if (Base::source(problem.grad_residual, Base::adds))
      Base::store(problem.grad_residual, loaded, g, launch);
    if (!Base::source(problem.grad_x, true)) return;
    if (!Base::has_options || problem.batch_stats) {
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
    Base::store(problem.grad_x, loaded, g, launch);
  }

  // The gradient of the activation's input.
  template <class PerLane>
  BNEXT_DEVICE Values through_activation(const PerLane (&per_lane)[lanes],
                                         const Loaded& loaded) const {
    Values g = Elements::unpack(*loaded.grad);
    if (!is_prelu && variant != Variant::mish && sources().gates) {
      const uint32_t open =
          static_cast<const uint8_t*>(loaded.side)[loaded.spot.gate & (gate_word_bytes - 1)];
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) g[lane] = open >> lane & 1 ? g[lane] : 0;
    } else if (variant == Variant::relu ||
               (Base::has_options && problem.activation.kind != ActivationKind::identity)) {
      const Values z = Base::before_activation(bool(sources().residual), loaded, per_lane);
      Base::activate(problem.activation, per_lane, [&](int lane, auto activation) {
        g[lane] = activation.gradient(z[lane], g[lane]);
      });
    }
    return g;
  }
};

}  // namespace bnext::cuda
