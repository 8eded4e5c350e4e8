// The forward pass, as functors for the kernel in kernel.cuh.
#pragma once

#include "cuda/pass.cuh"

namespace bnext::cuda {

template <DType dtype, Variant variant>
struct ForwardPass : Pass<dtype, variant> {
  using Base = Pass<dtype, variant>;
  using Base::lanes, Base::checked;
  using typename Base::Elements, typename Base::Real, typename Base::Values, typename Base::Tile;
  using Direction = Forward;
  using Partial = Moments<Real>;
  static constexpr bool backward = false;

  // Read early, so that the loads are over by the time the reduction is.
  struct Channel {
    Real weight, bias, running_mean, running_var;
  };
  struct ForReduce {};
  struct ForMap {
    Affine<Real> affine;
  };

  const Forward& problem;
  const Launch& launch;

  BNEXT_DEVICE Sources sources() const { return {problem.x, nullptr, problem.residual, nullptr}; }

  BNEXT_DEVICE Channel read_channel(int64_t channel, bool leads) const {
    Channel read{Elements::read(problem.weight, channel, 1),
                 Elements::read(problem.bias, channel, 0), 0, 0};
    if (leads || !problem.batch_stats) {
      read.running_mean = Elements::read(problem.running_mean, channel, 0);
      read.running_var = Elements::read(problem.running_var, channel, 1);
    }
    return read;
  }

  BNEXT_DEVICE void begin_run(Partial (&run)[lanes], const Loaded& first, int steps) const {
    if constexpr (!checked) {
      const Values x = Elements::unpack(*first.x);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) run[lane] = {Real(steps), x[lane], 0, 0};
    }
  }

  BNEXT_DEVICE void reduce(Partial (&run)[lanes], const ForReduce (&)[lanes], const Loaded& loaded,
                           const Tile& slab) const {
    const uint32_t valid = slab.valid_lanes(loaded.spot);
    const Values x = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if constexpr (checked)
        run[lane].add_if(bool(valid >> lane & 1), x[lane]);
      else
        run[lane].add(x[lane]);
    }
  }

  // Every member of the team computes the coefficients. The one that `leads` writes the results.
  BNEXT_DEVICE ForMap finalize(int64_t channel, Channel read, const Partial& total,
                               bool leads) const {
    const int64_t channels = problem.shape.channels;
    if (problem.stage == Stage::reduce) {
      if (leads) Column<Partial, Real>::write(total, problem.partials, channels, channel);
      return {};
    }
    const Distribution<Real> distribution =
        problem.batch_stats ? batch_distribution(total)
                            : running_distribution(read.running_mean, read.running_var);
    const Stats<Real> stats = make_stats(distribution, read.weight, read.bias, Real(problem.eps));
    if (leads && problem.stats)
      Column<Stats<Real>, Real>::write(stats, problem.stats, channels, channel);
    if (leads && problem.batch_stats && counts_as_batch(distribution.count)) {
      if (problem.running_mean.data) update_buffers(channel, read, distribution);
      if (problem.counter && channel == 0) add_one(problem.counter);
    }
    return {stats.affine};
  }

  BNEXT_DEVICE void map(const ForMap (&per_lane)[lanes], const Loaded& loaded,
                        const Tile& slab) const {
    const uint32_t valid = slab.valid_lanes(loaded.spot);
    Values z = Base::before_activation(problem, loaded, per_lane);
    if (Base::may_gate && problem.gates) {
      const Clamp clamp(problem.activation.kind);
      uint32_t open = 0;
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) open |= clamp.blocks(z[lane]) ? 0 : 1 << lane;
      problem.gates[slab.gate_index(loaded.spot)] = open & valid;
    }
    Base::with_functor(problem.activation, [&](auto activation) {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) z[lane] = activation.value(z[lane]);
    });
    slab.store(problem.y, loaded.spot, valid, z);
  }

  BNEXT_DEVICE void update_buffers(int64_t channel, Channel read,
                                   const Distribution<Real>& batch) const {
    const double momentum =
        problem.cumulative ? cumulative_momentum(*launch.batches_before) : problem.momentum;
    update_running(batch, Real(momentum), Real(largest_finite(problem.running_var.dtype)),
                   read.running_mean, read.running_var);
    Elements::write(problem.running_mean, channel, read.running_mean);
    Elements::write(problem.running_var, channel, read.running_var);
  }
};

}  // namespace bnext::cuda
