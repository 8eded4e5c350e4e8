// What the forward and backward functors share.
#pragma once

#include "cuda/ring.cuh"
#include "math/activations.h"
#include "math/finalize.h"

namespace bnext::cuda {

using namespace BNEXT_TARGET;

// Coefficients, and after them the slope of the channel's prelu.
template <class Coefficients, class Real>
struct WithSlope : Coefficients {
  LeakyRelu<Real> prelu;
};

template <DType dtype, Variant variant, bool is_checked>
struct Pass {
  static constexpr bool checked = is_checked;
  static constexpr bool has_options = variant >= Variant::general,
                        adds = variant == Variant::add_relu, is_prelu = variant == Variant::prelu;
  using Elements = Format<dtype>;
  using Real = typename Elements::Real;
  using Values = typename Elements::Values;
  using Tile = Slab<dtype, checked>;
  using Loaded = cuda::Loaded<Tile>;
  template <class Coefficients>
  using PerChannel = std::conditional_t<is_prelu, WithSlope<Coefficients, Real>, Coefficients>;
  static constexpr int lanes = Elements::lanes;

  // Whether a tensor is given, which the simple variants know beforehand.
  static BNEXT_DEVICE Source source(const void* tensor, bool in_simple_variant) {
    return {tensor, has_options ? tensor != nullptr : in_simple_variant};
  }

  // Calls use(lane, functor) for each lane.
  template <class PerLane, class Use>
  static BNEXT_DEVICE void activate(Activation activation, const PerLane (&per_lane)[lanes],
                                    Use use) {
    const auto in_all_lanes = [&](auto functor) {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) use(lane, functor);
    };
    if constexpr (variant == Variant::plain) {
      in_all_lanes(Identity{});
    } else if constexpr (!has_options) {
      in_all_lanes(Relu{});
    } else if constexpr (variant == Variant::mish) {
      in_all_lanes(Mish{});
    } else if constexpr (is_prelu) {
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) use(lane, per_lane[lane].prelu);
    } else {
      with_activation<Real>(activation, [&](auto functor) {
        using Functor = decltype(functor);
        constexpr bool is_further = std::is_same_v<Functor, Mish>;
        if constexpr (!std::is_same_v<Functor, Prelu> &&
                      (!is_further || variant == Variant::further))
          in_all_lanes(functor);
      });
    }
  }

  static BNEXT_DEVICE LeakyRelu<Real> read_prelu(const ChannelVector& slope, int64_t channel) {
    return {Elements::convert(slope, Elements::load(slope, channel), 0)};
  }

  static BNEXT_DEVICE Values side(const Loaded& loaded) {
    return Elements::unpack(*static_cast<const Pack*>(loaded.side));
  }

  // Of an activation that has gates.
  static BNEXT_DEVICE auto clamp(Activation activation) {
    if constexpr (!has_options)
      return Relu{};
    else
      return Clamp(activation.kind);
  }

  // The activation's input. Backward must get the same bits as forward did.
  template <class PerLane>
  static BNEXT_DEVICE Values before_activation(bool adds_residual, const Loaded& loaded,
                                               const PerLane (&per_lane)[lanes]) {
    Values z = Elements::unpack(*loaded.x);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) z[lane] = per_lane[lane].affine(z[lane]);
    if (adds_residual) {
      const Values residual = side(loaded);
      BNEXT_UNROLL
      for (int lane = 0; lane < lanes; ++lane) z[lane] += residual[lane];
    }
    return z;
  }

  // Writes zero to the lanes that are in the slab but not valid.
  static BNEXT_DEVICE void store(void* tensor, const Loaded& loaded, Values values,
                                 const Launch& launch) {
    Pack* const to = static_cast<Pack*>(tensor) + loaded.spot.pack;
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(loaded.lanes.valid >> lane & 1)) values[lane] = 0;
    }
    const Pack pack = Elements::pack(values);
    if (loaded.lanes.owned == Elements::all_lanes)
      return store_pack(to, pack.words, launch.plan.passing_stores);
    const auto stored = same_bits<typename Elements::StoredPack>(pack);
    BNEXT_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      if (loaded.lanes.owned >> lane & 1)
        reinterpret_cast<typename Elements::Stored*>(to)[lane] = stored.of[lane];
    }
  }
};

}  // namespace bnext::cuda
