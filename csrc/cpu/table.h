// Per-channel values in the compute type, padded so that whole packs can be read and written.
#pragma once

#include "cpu/pack.h"
#include "cpu/plan.h"

namespace bnext::BNEXT_TARGET {

using cpu::Range;

// An odd number of cache lines, so that a table's rows fall in different cache sets.
constexpr int64_t pitch_for(int64_t values) { return cpu::round_up(values, cpu::widest_pack) + 16; }

template <class T>
BNEXT_INLINE int pack_count(int64_t left) {
  return int(left < Pack<RealOf<T>>::size ? left : Pack<RealOf<T>>::size);
}

// Converts `count` elements, and fills the rest of the last pack with anything.
template <class T>
void read_elements(const T* from, int64_t stride, int64_t count, RealOf<T>* to) {
  constexpr int size = Pack<RealOf<T>>::size;
  int64_t i = 0;
  if (stride == 1) {
    for (; i + size <= count; i += size) store(to + i, load(from + i));
    if (i < count) store(to + i, load_first(from + i, int(count - i), false));
    return;
  }
  for (; i < count; i += size) {
    T gathered[size] = {};
    for (int lane = 0; lane < pack_count<T>(count - i); ++lane) {
      gathered[lane] = from[(i + lane) * stride];
    }
    store(to + i, load(gathered));
  }
}

template <class T>
void write_elements(const RealOf<T>* from, int64_t count, T* to, int64_t stride) {
  constexpr int size = Pack<RealOf<T>>::size;
  int64_t i = 0;
  if (stride == 1) {
    for (; i + size <= count; i += size) store(to + i, load(from + i));
    if (i < count) store_first(to + i, int(count - i), load(from + i));
    return;
  }
  for (; i < count; i += size) {
    T converted[size];
    store(converted, load(from + i));
    for (int lane = 0; lane < pack_count<T>(count - i); ++lane) {
      to[(i + lane) * stride] = converted[lane];
    }
  }
}

// A view of rows of values, for a range of channels. A view that is written a vector at a time
// either starts and ends on multiples of widest_pack, or ends where the table does.
template <class Real>
struct Table {
  using F = Vector<Real>;

  Real* data;
  int64_t pitch;
  Range channels;

  Real* row(int64_t index) const { return data + index * pitch; }
  Table slice(Range part) const { return {data + (part.begin - channels.begin), pitch, part}; }

  // One vector of channels, in every row.
  struct Column {
    Real* data;
    int64_t pitch, left;

    BNEXT_INLINE F operator[](int64_t row) const { return read_as<F>(data + row * pitch); }
    BNEXT_INLINE void set(int64_t row, F value) const { write_to(data + row * pitch, value); }
    // The lanes that are channels, not padding.
    BNEXT_INLINE uint32_t present() const {
      return first_lanes(int(left < lanes<Real> ? left : lanes<Real>));
    }
  };

  template <class Use>
  BNEXT_INLINE void for_each_column(Use&& use) const {
    const Table table = *this;
    for (int64_t i = 0; i < table.channels.size(); i += lanes<Real>) {
      use(Column{table.data + i, table.pitch, table.channels.size() - i});
    }
  }

  void fill(int64_t index, Real value) const {
    for_each_column([&](Column column) { column.set(index, value - F{}); });
  }

  // Copies rows to a table of the same channels, and leaves its padding alone.
  void copy_rows(int64_t index, int count, const Table& to, int64_t to_index) const {
    for (int i = 0; i < count; ++i)
      write_elements(row(index + i), channels.size(), to.row(to_index + i), 1);
  }

  // `absent` stands in for a vector that is not given.
  void read(int64_t index, const ChannelVector& from, Real absent = 0) const {
    if (!from.data) return fill(index, absent);
    with_elements(from, [&](auto* elements) {
      if constexpr (matches<decltype(elements)>) {
        read_elements(elements, from.stride, channels.size(), row(index));
      } else {
        for (int64_t i = 0; i < channels.size(); ++i) {
          row(index)[i] = Real(load_first(elements + i * from.stride, 1, false).low[0]);
        }
      }
    });
  }

  void write(int64_t index, const ChannelVector& to) const {
    if (!to.data) return;
    with_elements(to, [&](auto* elements) {
      if constexpr (matches<decltype(elements)>) {
        write_elements(row(index), channels.size(), elements, to.stride);
      } else {
        using Other = RealOf<std::remove_pointer_t<decltype(elements)>>;
        for (int64_t i = 0; i < channels.size(); ++i) {
          store_first(elements + i * to.stride, 1, Pack<Other>{{Other(row(index)[i])}, {}});
        }
      }
    });
  }

 private:
  template <class Pointer>
  static constexpr bool matches = std::is_same_v<RealOf<std::remove_pointer_t<Pointer>>, Real>;

  template <class Use>
  BNEXT_INLINE void with_elements(const ChannelVector& vector, Use&& use) const {
    with_element_type(vector.dtype, [&](auto element) {
      use(static_cast<decltype(element)*>(vector.data) + channels.begin * vector.stride);
    });
  }
};

}  // namespace bnext::BNEXT_TARGET
