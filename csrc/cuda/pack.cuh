// 16 bytes of elements, and their conversion to and from the compute type.
#pragma once

#include "cuda/hardware.cuh"
#include "cuda/tiling.h"
#include "math/scalar.h"

namespace bnext::cuda {

using BNEXT_TARGET::same_bits;

struct alignas(pack_bytes) Pack {
  uint32_t words[4];
};

// A value in whole packs, for the widest loads and stores.
template <class Value>
struct Packed {
  Pack packs[divide_up(sizeof(Value), pack_bytes)];

  static BNEXT_DEVICE Packed of(const Value& value) {
    Packed packed{};
    memcpy(&packed, &value, sizeof value);
    return packed;
  }

  BNEXT_DEVICE Value value() const {
    Value value;
    memcpy(&value, this, sizeof value);
    return value;
  }
};

template <DType dtype>
struct Format {
  static constexpr int lanes = pack_bytes / element_bytes(dtype);
  static constexpr uint32_t all_lanes = (1 << lanes) - 1;
  using Real = std::conditional_t<dtype == DType::f64, double, float>;
  using Stored = std::conditional_t<lanes == 8, uint16_t, Real>;

  struct StoredPack {
    Stored of[lanes];
  };

  struct Values {
    Real of[lanes];

    BNEXT_DEVICE Real& operator[](int lane) { return of[lane]; }
    BNEXT_DEVICE Real operator[](int lane) const { return of[lane]; }
  };

  static BNEXT_DEVICE Real widen(Stored stored) {
    if constexpr (dtype == DType::f16)
      return half_to_float(stored);
    else if constexpr (dtype == DType::bf16)
      return same_bits<float>(uint32_t(stored) << 16);
    else
      return stored;
  }

  static BNEXT_DEVICE uint32_t narrow_pair(float low, float high) {
    return dtype == DType::f16 ? to_half_pair(low, high) : to_bfloat_pair(low, high);
  }

  static BNEXT_DEVICE Stored narrow(Real value) {
    if constexpr (lanes == 8)
      return Stored(narrow_pair(value, 0));
    else
      return value;
  }

  static BNEXT_DEVICE Values unpack(const Pack pack) {
    if constexpr (lanes == 8) {
      Values values;
      BNEXT_UNROLL
      for (int word = 0; word < 4; ++word) {
        values[2 * word] = widen(Stored(pack.words[word]));
        values[2 * word + 1] = dtype == DType::bf16
                                   ? same_bits<float>(pack.words[word] & 0xffff0000)
                                   : widen(Stored(pack.words[word] >> 16));
      }
      return values;
    } else {
      return same_bits<Values>(pack);
    }
  }

  static BNEXT_DEVICE Pack pack(const Values& values) {
    if constexpr (lanes == 8) {
      Pack pack;
      BNEXT_UNROLL
      for (int word = 0; word < 4; ++word) {
        pack.words[word] = narrow_pair(values[2 * word], values[2 * word + 1]);
      }
      return pack;
    } else {
      return same_bits<Pack>(values);
    }
  }

  // A parameter or buffer is in float32 or in this dtype. Its bits are loaded apart from their
  // conversion, which has to wait for memory.
  using Bits = std::conditional_t<dtype == DType::f64, uint64_t, uint32_t>;

  static BNEXT_DEVICE Bits load(const ChannelVector& vector, int64_t channel) {
    using Unsigned = std::conditional_t<lanes == 8, uint16_t, Bits>;
    const int64_t at = channel * vector.stride;
    Bits bits = 0;
    if (vector.data && vector.dtype == DType::f32) bits = static_cast<uint32_t*>(vector.data)[at];
    if (vector.data && dtype != DType::f32 && vector.dtype != DType::f32)
      bits = static_cast<Unsigned*>(vector.data)[at];
    return bits;
  }

  static BNEXT_DEVICE Real convert(const ChannelVector& vector, Bits bits, Real absent) {
    if (!vector.data) return absent;
    if (vector.dtype == DType::f32) return same_bits<float>(uint32_t(bits));
    if constexpr (lanes == 8)
      return widen(Stored(bits));
    else
      return same_bits<Real>(bits);
  }

  static BNEXT_DEVICE void write(const ChannelVector& vector, int64_t channel, Real value) {
    if (!vector.data) return;
    const int64_t at = channel * vector.stride;
    if (vector.dtype == DType::f32) {
      static_cast<float*>(vector.data)[at] = float(value);
    } else {
      static_cast<Stored*>(vector.data)[at] = narrow(value);
    }
  }
};

// Statistics and partials are structs of Reals, kept as one column of a (rows, channels) table.
template <class Struct, class Real>
struct Column {
  static constexpr int rows = sizeof(Struct) / sizeof(Real);
  Real fields[rows];

  static BNEXT_DEVICE Struct read(const void* table, int64_t channels, int64_t channel,
                                  int64_t part = 0) {
    const Real* top = static_cast<const Real*>(table) + part * rows * channels + channel;
    Column column;
    BNEXT_UNROLL
    for (int row = 0; row < rows; ++row) column.fields[row] = top[row * channels];
    return same_bits<Struct>(column);
  }

  static BNEXT_DEVICE void write(const Struct& value, void* table, int64_t channels,
                                 int64_t channel, int64_t part = 0) {
    Real* top = static_cast<Real*>(table) + part * rows * channels + channel;
    const auto column = same_bits<Column>(value);
    BNEXT_UNROLL
    for (int row = 0; row < rows; ++row) top[row * channels] = column.fields[row];
  }
};

}  // namespace bnext::cuda
