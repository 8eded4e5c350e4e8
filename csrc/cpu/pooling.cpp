// A max-pool's kernels. A vector's lanes are channels in channels-last, and adjacent windows of a
// row in planar tensors. A thread takes whole rows of windows, or of cells.
#include "cpu/pooling.h"

#include <algorithm>

#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/shuffle.h"
#include "cpu/team.h"
// The formulas come after the vector primitives.
#include "math/pooling.h"

namespace bnext::BNEXT_TARGET {
namespace {

// Waking a thread takes about as long as so many elements do.
constexpr int64_t elements_per_thread = 32 << 10;

template <class T, int size>
class Rows {
 public:
  explicit Rows(const Pooling& problem)
      : p_(problem),
        from_(static_cast<const T*>(p_.from)),
        to_(static_cast<T*>(p_.to)),
        pooled_elements_(p_.images * p_.pooled_height * p_.pooled_width * p_.depth),
        from_elements_(p_.backward ? pooled_elements_ : p_.shape.elements()),
        activation_(problem) {}

  BNEXT_INLINE void pool_planar(int64_t image, int64_t row) const {
    const Real* stats = static_cast<const Real*>(p_.stats) + image % p_.shape.channels;
    const auto coefficient = [&](int index) { return stats[index * p_.shape.channels] - F{}; };
    const Affine<F> affine{coefficient(row_mean_hi), coefficient(row_scale),
                           coefficient(row_shift)};
    const int64_t top = 2 * row - p_.padding;
    const auto values = [&](int i, int64_t column) BNEXT_INLINE_LAMBDA {
      const int count = clipped(p_.width - column, pack);
      const Pack<Real> nothing{lowest(), lowest()};
      if (top + i < 0 || top + i >= p_.height || count <= 0) return nothing;
      const int64_t at = (image * p_.height + top + i) * p_.width + column;
      const Pack<Real> y = output(affine, affine, read(at, count));
      return count == pack ? y : choose(first_lanes(count), y, nothing);
    };
    // A pack holds the last two columns of a vector of windows. The first column of three is the
    // last one of the window before, or else the padding or the image's first.
    F before[size];
    BNEXT_UNROLL
    for (int i = 0; i < size; ++i) {
      before[i] = size == 3 && !p_.padding ? values(i, 0).low[0] - F{} : lowest();
    }
    for (int64_t column = 0; column < p_.pooled_width; column += vector) {
      Best best{lowest(), Tap{} + (top < 0 ? size : 0)};
      if (column == 0) best.tap += Tap{p_.padding};  // the first lane alone
      BNEXT_UNROLL
      for (int i = 0; i < size; ++i) {
        const Pack<Real> y = values(i, 2 * column + size - 2 - p_.padding);
        const F even = pick<0, 4, 2>(y.low, y.high), odd = pick<1, 4, 2>(y.low, y.high);
        if (size == 3) best.consider(to_the_left(std::exchange(before[i], odd), odd), i * size);
        best.consider(even, i * size + size - 2);
        best.consider(odd, i * size + size - 1);
      }
      const int64_t at = pooled_at(image, row, 0) + column;
      const int count = clipped(p_.pooled_width - column, vector);
      store_first(to_ + at, count, {best.value, best.value});
      write_taps(at, count, best.tap);
    }
  }

  BNEXT_INLINE void pool_channels_last(int64_t image, int64_t row) const {
    const int top = -clipped(2 * row - p_.padding, 0);  // the window's first row in the image
    const int bottom = clipped(p_.height + p_.padding - 2 * row, size);
    for (int64_t column = 0; column < p_.pooled_width; ++column) {
      const int left = -clipped(2 * column - p_.padding, 0);
      const int right = clipped(p_.width + p_.padding - 2 * column, size);
      for_each_pack([&](int64_t channel, int count) BNEXT_INLINE_LAMBDA {
        const auto coefficient = [&](int index) BNEXT_INLINE_LAMBDA {
          const Real* at = static_cast<const Real*>(p_.stats) + index * p_.depth + channel;
          return count == pack ? load(at) : load_first(at, count, 3 * p_.depth >= pack);
        };
        const Pack<Real> mean = coefficient(row_mean_hi), scale = coefficient(row_scale),
                         shift = coefficient(row_shift);
        const int64_t corner = corner_at(image, row, column) + channel;
        Best low{lowest(), Tap{} + (top * size + left)}, high = low;
        for (int i = top; i < bottom; ++i) {
          BNEXT_UNROLL
          for (int j = 0; j < size; ++j) {
            if (j < left || j >= right) continue;
            const Pack<Real> y =
                output({mean.low, scale.low, shift.low}, {mean.high, scale.high, shift.high},
                       read(corner + (i * p_.width + j) * p_.depth, count));
            low.consider(y.low, i * size + j);
            high.consider(y.high, i * size + j);
          }
        }
        const int64_t at = pooled_at(image, row, column) + channel;
        write(at, count, {low.value, high.value});
        write_taps(at, clipped(count, vector), low.tap);
        if (count > vector) write_taps(at + vector, count - vector, high.tap);
      });
    }
  }

  BNEXT_INLINE void unpool_planar(int64_t image, int64_t row) const {
    Best before[2] = {absent(), absent()};
    for (int64_t column = 0; column < p_.cells_across(); column += vector) {
      Cell<F> cell{};
      const int count = clipped(p_.pooled_width - column, vector);
      BNEXT_UNROLL
      for (int up = size - 2; up >= 0; --up) {
        if (row < up || row - up >= p_.pooled_height) continue;
        const int64_t at = pooled_at(image, row - up, 0) + column;
        const Best own = count > 0 ? Best{read(at, count).low, read_taps(at, count)} : absent();
        if (size == 3) {
          const Best last = std::exchange(before[up], own);
          const Best left{to_the_left(last.value, own.value), to_the_left(last.tap, own.tap)};
          cell.template receive<size>(left, up, 1);
        }
        cell.template receive<size>(own, up, 0);
      }
      const int width = clipped(p_.width + p_.padding - 2 * column, pack);
      BNEXT_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (!is_inside(row, i, p_.height)) continue;
        const F even = cell.at[i][0], odd = cell.at[i][1];
        const Pack<Real> both{pick<0, 1, vector>(even, odd),
                              pick<vector / 2, 1, vector>(even, odd)};
        const int64_t at = corner_at(image, row, column) + i * p_.width;
        if (column == 0 && p_.padding) {  // the first lane is padding
          write(at + 1, width - 1,
                {pick<1, 2, 1>(both.low, both.high), pick<1, 2, 1>(both.high, both.high)});
        } else {
          write(at, width, both);
        }
      }
    }
  }

  BNEXT_INLINE void unpool_channels_last(int64_t image, int64_t row) const {
    for (int64_t column = 0; column < p_.cells_across(); ++column) {
      for_each_pack([&](int64_t channel, int count) BNEXT_INLINE_LAMBDA {
        Cell<F> low{}, high{};
        BNEXT_UNROLL
        for (int window = size == 3 ? 3 : 0; window >= 0; --window) {
          const int up = window / 2, left = window % 2;
          if (row < up || row - up >= p_.pooled_height) continue;
          if (column < left || column - left >= p_.pooled_width) continue;
          const int64_t at = pooled_at(image, row - up, column - left) + channel;
          const Pack<Real> grad = read(at, count);
          low.template receive<size>(Best{grad.low, read_taps(at, clipped(count, vector))}, up,
                                     left);
          if (count <= vector) continue;
          high.template receive<size>(Best{grad.high, read_taps(at + vector, count - vector)}, up,
                                      left);
        }
        BNEXT_UNROLL
        for (int place = 0; place < 4; ++place) {
          const int i = place / 2, j = place % 2;
          if (!is_inside(row, i, p_.height) || !is_inside(column, j, p_.width)) continue;
          write(corner_at(image, row, column) + (i * p_.width + j) * p_.depth + channel, count,
                {low.at[i][j], high.at[i][j]});
        }
      });
    }
  }

 private:
  using Real = RealOf<T>;
  using F = Vector<Real>;
  using Tap = decltype(F{} < F{});
  using Best = Winner<F, Tap>;
  static constexpr int vector = lanes<Real>, pack = Pack<Real>::size;
  using Bytes = Vector<uint8_t, vector>;

  static BNEXT_INLINE int clipped(int64_t value, int most) { return value < most ? value : most; }
  static BNEXT_INLINE F lowest() { return splat<F>(-INFINITY); }
  static BNEXT_INLINE Best absent() { return {F{}, Tap{} + no_tap}; }

  // Whether a cell's first or second row, or column, is in the image.
  BNEXT_INLINE bool is_inside(int64_t cell, int nth, int64_t length) const {
    return uint64_t(2 * cell - p_.padding + nth) < uint64_t(length);
  }
  // Where a window or a cell starts, which may be in the padding.
  BNEXT_INLINE int64_t corner_at(int64_t image, int64_t row, int64_t column) const {
    const int64_t top = image * p_.height + 2 * row - p_.padding;
    return (top * p_.width + 2 * column - p_.padding) * p_.depth;
  }
  BNEXT_INLINE int64_t pooled_at(int64_t image, int64_t row, int64_t column) const {
    return ((image * p_.pooled_height + row) * p_.pooled_width + column) * p_.depth;
  }

  template <class Use>
  BNEXT_INLINE void for_each_pack(Use use) const {
    int64_t channel = 0;
    for (; channel + pack <= p_.depth; channel += pack) use(channel, pack);
    if (channel < p_.depth) use(channel, int(p_.depth - channel));
  }

  // What the unfused layer would store.
  BNEXT_INLINE Pack<Real> output(const Affine<F>& low, const Affine<F>& high, Pack<Real> x) const {
    return widen(narrow<T>({activation_.value(low(x.low)), activation_.value(high(x.high))}));
  }

  BNEXT_INLINE Pack<Real> read(int64_t at, int count) const {
    if (count == pack) return load(from_ + at);
    return load_first(from_ + at, count, at + pack <= from_elements_);
  }
  BNEXT_INLINE void write(int64_t at, int count, const Pack<Real>& values) const {
    count == pack ? store(to_ + at, values) : store_first(to_ + at, count, values);
  }

  // The lanes past `count` are no_tap.
  BNEXT_INLINE Tap read_taps(int64_t at, int count) const {
    const uint8_t* from = p_.taps + at;
    uint8_t copy[vector] = {};
    if (__builtin_expect(at + vector > pooled_elements_, 0)) {
      copy_few<vector / 2>(copy, from, count);
      from = copy;
    }
    const Tap taps = widen_bytes<Tap>(from);
    return count == vector ? taps : Tap(choose(first_lanes(count), F(taps), F(absent().tap)));
  }
  BNEXT_INLINE void write_taps(int64_t at, int count, Tap taps) const {
    if (!p_.taps) return;
    const Bytes bytes = narrow_to_bytes<Bytes>(taps);
    if (count == vector) return write_to(p_.taps + at, bytes);
    copy_few<vector / 2>(p_.taps + at, reinterpret_cast<const uint8_t*>(&bytes), count);
  }

  const Pooling p_;  // a copy, which no store of a byte can alias
  const T* const from_;
  T* const to_;
  const int64_t pooled_elements_, from_elements_;
  const Rectifier<Real> activation_;
};

template <class T, int size, bool backward, bool planar>
void walk(const Pooling& problem, cpu::Range range) {
  const Rows<T, size> rows(problem);
  const int64_t per_image = backward ? problem.cells_down() : problem.pooled_height;
  int64_t image = range.begin / per_image, row = range.begin % per_image;
  for (int64_t left = range.size(); left > 0; --left) {
    if constexpr (backward) {
      planar ? rows.unpool_planar(image, row) : rows.unpool_channels_last(image, row);
    } else {
      planar ? rows.pool_planar(image, row) : rows.pool_channels_last(image, row);
    }
    if (++row == per_image) row = 0, ++image;
  }
}

template <class T, int size>
auto find_walk(const Pooling& problem) {
  const bool planar = problem.depth == 1;
  if (problem.backward) return planar ? walk<T, size, true, true> : walk<T, size, true, false>;
  return planar ? walk<T, size, false, true> : walk<T, size, false, false>;
}

}  // namespace

void run_pooling(const Pooling& problem, int threads) {
  const auto for_element = [&](auto element) {
    using T = decltype(element);
    return problem.size == 2 ? find_walk<T, 2>(problem) : find_walk<T, 3>(problem);
  };
#ifdef __AVX512BF16__
  const auto kernel = for_element(BFloat16{});
#else
  const auto kernel = with_element_type(problem.dtype, for_element);
#endif
  const int64_t elements = problem.shape.elements();
  const int64_t pooled = problem.pooled_height * problem.pooled_width * problem.depth;
  const int64_t written = problem.backward ? elements : problem.images * pooled;
  const cpu::OutputPages pages(problem.to, written * element_bytes(problem.dtype));
  const cpu::OutputPages tap_pages(problem.backward ? nullptr : problem.taps, written);
  const cpu::Range rows{
      0, problem.images * (problem.backward ? problem.cells_down() : problem.pooled_height)};
  threads = int(std::clamp<int64_t>(elements / elements_per_thread, 1, threads));
  cpu::run_team(threads, [&](cpu::Team team) {
    pages.populate(team.member, team.size);
    tap_pages.populate(team.member, team.size);
    kernel(problem, rows.part(team.member, team.size, 1));
  });
}

}  // namespace bnext::BNEXT_TARGET
