// The one loop nest over elements, and what a kernel can do at each step of it.
#pragma once

#include "cpu/kernels.h"
#include "cpu/pack.h"

namespace bnext::BNEXT_TARGET {

// One pack of a strand.
template <class T, bool Partial>
struct Step {
  using Real = RealOf<T>;
  static constexpr bool partial = Partial;
  static constexpr int size = Pack<Real>::size;
  using Bits =
      std::conditional_t<size == 32, uint32_t, std::conditional_t<size == 16, uint16_t, uint8_t>>;

  const Operands& operands;
  const Tile& tile;
  Cursor at;

  BNEXT_INLINE Pack<Real> read(const void* tensor) const {
    const T* from = static_cast<const T*>(tensor) + at.element;
    prefetch<0>(tensor);
    if constexpr (Partial) {
      return load_first(from, tile.partial_lanes, at.element + size <= operands.elements);
    }
    return load(from);
  }

  BNEXT_INLINE void write(void* tensor, const Pack<Real>& pack) const {
    T* to = static_cast<T*>(tensor) + at.element;
    if (!Partial && tile.streams) return stream(to, pack);
    prefetch<1>(tensor);
    if constexpr (Partial) return store_first(to, tile.partial_lanes, pack);
    store(to, pack);
  }

  // The lanes that hold an element.
  BNEXT_INLINE uint32_t present() const { return first_lanes(Partial ? tile.partial_lanes : size); }
  BNEXT_INLINE uint32_t valid() const { return read_bits(operands.valid, at.valid) & present(); }
  BNEXT_INLINE uint32_t gates() const { return read_bits(operands.gates, at.gate); }

  BNEXT_INLINE void write_gates(uint32_t bits) const {
    uint8_t* to = operands.gates + (at.gate >> 3);
    bits &= present();
    if constexpr (size < 8) {
      // A byte's first pack is always written before its second.
      *to = at.gate & 7 ? *to | bits << size : bits;
    } else if constexpr (Partial && size > 8) {
      for (int bit = 0; bit < tile.partial_lanes; bit += 8) *to++ = bits >> bit;
    } else {
      write_to(to, Bits(bits));
    }
  }

 private:
  static BNEXT_INLINE uint32_t read_bits(const uint8_t* bits, int64_t index) {
    return read_as<Bits>(bits + (index >> 3)) >> (size < 8 ? index & 7 : 0);
  }

  // The address may lie outside the tensor, which a prefetch allows and pointer arithmetic does
  // not.
  template <int Write>
  BNEXT_INLINE void prefetch(const void* tensor) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor) + at.ahead * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address), Write);
    if constexpr (size * sizeof(T) > 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + 64), Write);
    }
  }
};

template <class T>
struct Strand {
  using Real = RealOf<T>;
  static constexpr int size = Pack<Real>::size;

  const Operands& operands;
  const Tile& tile;
  int64_t index;
  Cursor start;

  BNEXT_INLINE Pack<Real> coefficient(int row) const {
    const Real* values = static_cast<const Real*>(tile.coefficients) + row * tile.coefficient_pitch;
    if (!tile.planar) return load(values + index * size);
    const Vector<Real> value = values[index] - Vector<Real>{};
    return {value, value};
  }

  BNEXT_INLINE void add_to_sums(int row, const Pack<Real>& pack) const {
    Real* to = static_cast<Real*>(tile.sums) + row * tile.sum_pitch + index * size;
    const Pack<Real> before = load(to);
    store(to, Pack<Real>{before.low + pack.low, before.high + pack.high});
  }

  template <class Use>
  BNEXT_INLINE void for_each_step(Use&& use) const {
    Cursor at = start;
    for (int64_t left = tile.whole_steps; left > 0; --left, at += tile.step_stride) {
      use(Step<T, false>{operands, tile, at});
    }
    for (int64_t left = tile.partial_steps; left > 0; --left, at += tile.step_stride) {
      use(Step<T, true>{operands, tile, at});
    }
  }
};

// Pass local copies: a store to a tensor could alias anything else, and force it to be read again.
template <class T, class Use>
BNEXT_INLINE void for_each_strand(const Operands& operands, const Tile& tile, Use&& use) {
  Cursor start = tile.start;
  for (int64_t index = 0; index < tile.strands; ++index, start += tile.strand_stride) {
    use(Strand<T>{operands, tile, index, start});
  }
}

}  // namespace bnext::BNEXT_TARGET
