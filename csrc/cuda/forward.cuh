// The forward pass, as functors for the kernel in kernel.cuh.
#pragma once

#include "cuda/pass.cuh"

namespace bnext::cuda {

template <DType dtype, Variant variant, bool is_checked>
struct ForwardPass : Pass<dtype, variant, is_checked> {
  using Base = Pass<dtype, variant, is_checked>;
  using Base::lanes, Base::checked;
  using typename Base::Elements, typename Base::Real, typename Base::Values, typename Base::Loaded;
  using Direction = Forward;
  using Partial = Moments<Real>;
  static constexpr bool backward = false;

  // Loaded early, so that the loads are over by the time the reduction is.
  struct Channel {
    typename Elements::Bits weight, bias, running_mean, running_var;
  };
  struct Run {
    Partial of[lanes];
    uint32_t begun;  // the lanes that have their pivot
  };
  struct ForReduce {};
  struct Normalises {
    Affine<Real> affine;
  };
  using ForMap = typename Base::template PerChannel<Normalises>;

  const Forward& problem;
  const Launch& launch;

  BNEXT_DEVICE Sources sources() const {
    return {{problem.x, true}, {}, Base::source(problem.residual, Base::adds), {}};
  }

  BNEXT_DEVICE Channel read_channel(int64_t channel, bool leads) const {
    Channel read{Elements::load(problem.weight, channel), Elements::load(problem.bias, channel), 0,
                 0};
    if (leads || !problem.batch_stats) {
      read.running_mean = Elements::load(problem.running_mean, channel);
      read.running_var = Elements::load(problem.running_var, channel);
    }
    return read;
  }

  BNEXT_DEVICE Run begin_run(const Pack* first, int steps) const {
    Run run{};
    if constexpr (!checked) {
      const Values x = Elements::unpack(*first);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) run.of[lane] = {Real(steps), x[lane], 0, 0};
    }
    return run;
  }

  BNEXT_DEVICE void reduce(Run& run, const ForReduce (&)[lanes], const Loaded& loaded) const {
    const uint32_t valid = loaded.lanes.valid;
    const Values x = Elements::unpack(*loaded.x);
    if (const uint32_t fresh = valid & ~run.begun; checked && fresh) {
      run.begun |= fresh;
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) {
        if (fresh >> lane & 1) run.of[lane].pivot = x[lane];
      }
    }
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(valid >> lane & 1)) continue;
      run.of[lane].add(x[lane]);
      if (checked) run.of[lane].count += 1;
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
    State<Real> state{Elements::convert(problem.weight, read.weight, 1),
                      Elements::convert(problem.bias, read.bias, 0),
                      Elements::convert(problem.running_mean, read.running_mean, 0),
                      Elements::convert(problem.running_var, read.running_var, 1)};
    const bool counts = leads && problem.batch_stats && counts_as_batch(total.count);
    const bool records = counts && problem.running_mean.data;
    const Stats<Real> stats =
        finalize_statistics(problem, total, state, records,
                            records && problem.reads_counter() ? *launch.batches_before : 0);
    if (leads && problem.stats)
      Column<Stats<Real>, Real>::write(stats, problem.stats, channels, channel);
    if (records) {
      Elements::write(problem.running_mean, channel, state.mean);
      Elements::write(problem.running_var, channel, state.variance);
    }
    if (counts && problem.counter && channel == 0) add_one(problem.counter);
    if constexpr (Base::is_prelu)
      return {{stats.affine}, Base::read_prelu(problem.negative_slope, channel)};
    else
      return {stats.affine};
  }

  BNEXT_DEVICE void map(const ForMap (&per_lane)[lanes], const Loaded& loaded) const {
    const bool adds_last = variant > Variant::general && problem.adds_last;
    Values z = Base::before_activation(sources().residual && !adds_last, loaded, per_lane);
    if ((Base::has_options || Base::adds) && problem.gates) {
      const auto clamp = Base::clamp(problem.activation);
      uint32_t open = 0;
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) open |= clamp.blocks(z[lane]) ? 0 : 1 << lane;
      problem.gates[loaded.spot.gate] = open & loaded.lanes.valid;
    }
    Base::activate(problem.activation, per_lane,
                   [&](int lane, auto activation) { z[lane] = activation.value(z[lane]); });
    if (adds_last) {
      const Values residual = Base::side(loaded);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) z[lane] += residual[lane];
    }
    Base::store(problem.y, loaded, z, launch);
  }
};

}  // namespace bnext::cuda
