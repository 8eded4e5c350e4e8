// Cuts a range of channels and rows into tiles for a kernel, in either layout.
#pragma once

#include "cpu/kernels.h"
#include "cpu/table.h"
#include "cpu/validity.h"

namespace bnext::BNEXT_TARGET {

// A kernel with its arguments. `kernel` is null for a pass that a call does not need.
struct Pass {
  Kernel kernel;
  Operands operands;
  unsigned coefficient_rows;  // one bit for each table row that the kernel uses
  int sums = 0;               // how many the kernel keeps per channel
  bool output_is_reread = false;

  // An output that is also an input is in cache already.
  bool may_stream() const {
    const void* first = operands.output ? operands.output : operands.grad_residual;
    const bool in_place =
        first == operands.x || first == operands.residual || first == operands.grad;
    const uintptr_t addresses = uintptr_t(operands.output) | uintptr_t(operands.grad_residual);
    return first && !in_place && !output_is_reread && addresses % cpu::cache_line == 0;
  }
};

// Each worker has its own.
template <class Real>
class Walker {
 public:
  // How many Reals of scratch a walker needs.
  static int64_t scratch_size(const cpu::Plan& plan) {
    return (most_sums + (repeats(plan.layout) ? coefficient_count : 0)) * scratch_pitch(plan);
  }

  Walker(const cpu::Plan& plan, const cpu::ValidBits& valid, Real* scratch)
      : layout_(plan.layout),
        valid_(valid),
        sums_(scratch),
        pitch_(scratch_pitch(plan)),
        // Lines that are written in pieces, with other lines in between, stream badly.
        may_stream_(plan.streams &&
                    (layout_.planar || size * layout_.element_bytes >= cpu::cache_line)) {}

  // Names the pass and the channels of the calls that follow.
  void begin(const Pass& pass, const Table<Real>& table) {
    pass_ = &pass;
    streams_ = may_stream_ && pass.may_stream();
    channels_ = table.channels;
    coefficients_ = table.data;
    coefficient_pitch_ = table.pitch;
    if (!repeats(layout_)) return;
    coefficients_ = sums_ + most_sums * pitch_;
    coefficient_pitch_ = pitch_;
    for (int row = 0; pass.coefficient_rows >> row; ++row) {
      if (pass.coefficient_rows >> row & 1) repeat(table.row(row), coefficients_ + row * pitch_);
    }
  }

  void map(Range rows) const {
    walk(rows);
    if (streams_) end_streaming();
  }

  // Sets each channel's sums over `rows`, in rows of `pitch` from `totals` on.
  void reduce(Range rows, Real* totals, int64_t pitch) const {
    const int64_t lanes_used = cpu::round_up(channels_.size() * sums_per_channel(layout_), size);
    const auto clear = [&](Real* values, int64_t count, int64_t values_pitch) {
      for (int i = 0; i < pass_->sums; ++i)
        std::memset(values + i * values_pitch, 0, count * sizeof(Real));
    };
    clear(totals, channels_.size(), pitch);
    // Summing in levels keeps every chain of float32 additions short.
    const int64_t rows_per_level = 64 * layout_.band;
    for (int64_t row = rows.begin; row < rows.end; row += rows_per_level) {
      clear(sums_, lanes_used, pitch_);
      map({row, at_most(row + rows_per_level, rows.end)});
      for (int i = 0; i < pass_->sums; ++i) collapse(sums_ + i * pitch_, totals + i * pitch);
    }
  }

 private:
  using F = Vector<Real>;
  static constexpr int size = Pack<Real>::size;
  // Far enough ahead to cover DRAM's latency, and near enough to stay in the first-level cache.
  static constexpr int64_t lead_bytes = 2048, short_tile_bytes = 16384;

  // Whether a channel has several columns, which each need a copy of its coefficients.
  static bool repeats(const cpu::Layout& layout) {
    return !layout.planar && layout.columns_per_channel() > 1;
  }
  static int64_t sums_per_channel(const cpu::Layout& layout) {
    return layout.planar ? size : layout.columns_per_channel();
  }
  static int64_t scratch_pitch(const cpu::Plan& plan) {
    return pitch_for(plan.group * sums_per_channel(plan.layout));
  }

  // Each store may run a vector past its end, into what the next one overwrites or into padding.
  void repeat(const Real* values, Real* to) const {
    const int64_t inner = layout_.shape.inner, channels = channels_.size();
    for (int64_t sample = 0; sample < layout_.fold; ++sample, to += channels * inner) {
      if (inner == 1) {
        for (int64_t i = 0; i < channels; i += lanes<Real>)
          write_to(to + i, read_as<F>(values + i));
        continue;
      }
      for (int64_t channel = 0; channel < channels; ++channel) {
        const F value = values[channel] - F{};
        for (int64_t i = 0; i < inner; i += lanes<Real>) write_to(to + channel * inner + i, value);
      }
    }
  }

  // Adds the sums of each channel's lanes or columns to its total.
  void collapse(const Real* sums, Real* totals) const {
    const int64_t run = layout_.planar ? size : layout_.shape.inner, channels = channels_.size();
    for (int64_t sample = 0; sample < layout_.fold; ++sample, sums += channels * run) {
      int64_t channel = 0;
      if (run == 1) {
        for (; channel + lanes<Real> <= channels; channel += lanes<Real>) {
          write_to(totals + channel, read_as<F>(totals + channel) + read_as<F>(sums + channel));
        }
      }
      for (; channel < channels; ++channel) totals[channel] += sum_run(sums + channel * run, run);
    }
  }

  static BNEXT_INLINE Real sum_run(const Real* values, int64_t count) {
    if (count < 8) {
      Real sum = values[0];
      for (int64_t i = 1; i < count; ++i) sum += values[i];
      return sum;
    }
    F sum{};
    for (; count >= lanes<Real>; count -= lanes<Real>, values += lanes<Real>)
      sum += read_as<F>(values);
    if (count > 0) sum += choose(first_lanes(int(count)), read_as<F>(values), F{});
    return sum_lanes(sum);
  }

  void walk(Range rows) const { layout_.planar ? walk_planes(rows) : walk_columns(rows); }

  Tile blank_tile() const {
    Tile tile;
    tile.coefficients = coefficients_;
    tile.coefficient_pitch = coefficient_pitch_;
    tile.planar = layout_.planar;
    tile.sums = sums_;
    tile.sum_pitch = pitch_;
    tile.streams = streams_;
    return tile;
  }

  // A tile is one row, and a strand is one channel's segment.
  void walk_planes(Range rows) const {
    const Shape& shape = layout_.shape;
    const int64_t gate_pitch = layout_.gate_pitch();
    Tile tile = blank_tile();
    tile.strands = channels_.size();
    tile.strand_stride = {shape.inner, gate_pitch, 0, shape.inner};
    tile.step_stride = {size, size, size, size};

    // A long tile prefetches along itself. A short one prefetches the next sample's, and after the
    // last sample the next group's first.
    const int64_t span = channels_.size() * shape.inner, next_sample = shape.channels * shape.inner;
    const bool is_short = layout_.segments == 1 && span < next_sample &&
                          span * layout_.element_bytes <= short_tile_bytes;
    const auto lead = [&](int64_t sample) {
      if (!is_short) return lead_bytes / layout_.element_bytes;
      return sample + 1 < shape.outer ? next_sample : span - sample * next_sample;
    };

    int64_t sample = rows.begin / layout_.segments;
    int64_t position = rows.begin % layout_.segments * layout_.width;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t plane = sample * shape.channels + channels_.begin;
      const int64_t element = plane * shape.inner + position;
      const int64_t length = at_most(layout_.width, shape.inner - position);
      tile.start = {element, plane * gate_pitch + position, sample * valid_.row_pitch + position,
                    element + lead(sample)};
      tile.whole_steps = length / size;
      tile.partial_lanes = int(length % size);
      tile.partial_steps = tile.partial_lanes > 0;
      pass_->kernel(pass_->operands, tile);
      position += length;
      if (position == shape.inner) position = 0, ++sample;
    }
  }

  // A tile is a band of rows, and a strand is one pack of its columns.
  void walk_columns(Range rows) const {
    const Shape& shape = layout_.shape;
    const int64_t last_samples = shape.outer % layout_.fold;
    const bool ends_short = last_samples > 0 && rows.end == layout_.rows;
    walk_bands({rows.begin, rows.end - ends_short},
               channels_.size() * layout_.columns_per_channel());
    if (ends_short)
      walk_bands({rows.end - 1, rows.end}, last_samples * shape.channels * shape.inner);
  }

  void walk_bands(Range rows, int64_t columns) const {
    const int64_t width = layout_.width, band = layout_.band, whole = columns / size * size;
    const int64_t first = channels_.begin * layout_.shape.inner;
    // Parts of rows of planes prefetch along themselves, and all others prefetch the next band.
    const bool along = columns < width && layout_.shape.inner > 1;
    const int64_t lead = along ? lead_bytes / 2 / layout_.element_bytes : band * width;
    const auto cursor = [&](int64_t row, int64_t column) {
      const int64_t element = row * width + first + column;
      return Cursor{element, row * layout_.gate_pitch() + first + column,
                    row * valid_.row_pitch + column * valid_.column_pitch, element + lead};
    };

    Tile body = blank_tile();
    body.strands = columns / size;
    body.strand_stride = {size, size, size * valid_.column_pitch, size};
    body.step_stride = {width, layout_.gate_pitch(), valid_.row_pitch, width};
    body.partial_steps = 0;
    body.partial_lanes = int(columns % size);
    if (whole == width) {
      // In memory order, which DRAM serves faster than the order of use.
      body.step_stride.ahead = size;
      body.strand_stride.ahead = size * band;
    }
    Tile edge = body;
    edge.strands = 1;
    edge.whole_steps = 0;
    edge.coefficients = coefficients_ + whole;
    edge.sums = sums_ + whole;

    for (int64_t row = rows.begin; row < rows.end; row += band) {
      body.whole_steps = edge.partial_steps = at_most(band, rows.end - row);
      body.start = cursor(row, 0);
      if (whole > 0) pass_->kernel(pass_->operands, body);
      if (whole == columns) continue;
      edge.start = cursor(row, whole);
      pass_->kernel(pass_->operands, edge);
    }
  }

  const cpu::Layout& layout_;
  const cpu::ValidBits& valid_;
  Real* sums_;
  int64_t pitch_;
  bool may_stream_, streams_ = false;
  const Pass* pass_ = nullptr;
  Range channels_{};
  Real* coefficients_ = nullptr;
  int64_t coefficient_pitch_ = 0;
};

}  // namespace bnext::BNEXT_TARGET
