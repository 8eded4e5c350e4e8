// The forward job: which passes a call needs, and the work per channel between them.
#pragma once

#include <initializer_list>

#include "cpu/job.h"

namespace bnext::BNEXT_TARGET {

template <class Real>
class ForwardJob {
 public:
  Pass reduce{}, map{};

  ForwardJob(const Forward& problem, const cpu::Layout& layout, const cpu::ValidBits& valid)
      : problem_(problem), layout_(layout) {
    Operands operands = common_operands(problem, valid);
    if (problem.reduces()) {
      census_ = cpu::take_census(layout.shape, problem.mask);
      reduce = {moments_kernel(problem.dtype, operands), operands, 1 << row_mean_hi, moment_sums};
    }
    if (!problem.maps()) return;
    if (problem.residual)
      operands.features |= problem.adds_last ? with_late_residual : with_residual;
    if (problem.gates) operands.features |= with_gates;
    operands.output = problem.y;
    const unsigned rows = affine_rows | (problem.negative_slope.data ? 1 << row_negative_slope : 0);
    map = {forward_kernel(problem.dtype, operands), operands, rows};
  }

  void prepare(const Table<Real>& table, bool publishes) const {
    if (problem_.negative_slope.data) table.read(row_negative_slope, problem_.negative_slope);
    if (reduce.kernel) return choose_pivots(table);
    if (problem_.batch_stats) merge_ranks(table);
    make_coefficients(table, publishes);
  }

  // Summing about a pivot k standard deviations from the mean loses a factor 1 + k^2 of precision.
  // Past k = 4, which is rare, the mean becomes the pivot and the channel is summed again.
  bool recentre(const Table<Real>& table) const {
    const F count = splat<F>(double(census_.count));
    uint32_t moved = 0;
    table.for_each_column([&](Column column) {
      const F sum = column[row_sums], step = sum / count;
      const F explained = sum * step, squares = column[row_sums + 1];
      const auto far =
          (explained * Real(17. / 16) > squares) | ((squares == Real(INFINITY)) & is_finite(step));
      column.set(row_mean_hi, far ? column[row_mean_hi] + step : column[row_mean_hi]);
      moved |= to_bits<F>(far) & column.present();
    });
    return moved;
  }

  void finalize(const Table<Real>& table) const {
    const F count = splat<F>(double(census_.count));
    table.for_each_column([&](Column column) {
      const Moments<F> sums{count, column[row_mean_hi], column[row_sums], column[row_sums + 1]};
      set_moments(column, sums.centred());
    });
    if (problem_.stage == Stage::whole) return make_coefficients(table, true);
    for (int field = 0; field < forward_partial_rows; ++field) {
      table.write(moment_rows[field], row_of<Real>(problem_, problem_.partials, field));
    }
  }

  void count_batch() const {
    if (!problem_.counter || !problem_.batch_stats || problem_.stage == Stage::reduce) return;
    double count = double(census_.count);
    if (problem_.stage == Stage::apply) {
      count = 0;
      for (int64_t rank = 0; rank < problem_.ranks; ++rank) {
        count += *static_cast<Real*>(partial(rank, 0).data);
      }
    }
    // Unsigned, so that the largest count wraps as torch's does.
    *problem_.counter = int64_t(uint64_t(*problem_.counter) + counts_as_batch(count));
  }

 private:
  using F = Vector<Real>;
  using Column = typename Table<Real>::Column;
  enum { row_weight = row_spare, row_bias, row_running_mean, row_running_var };
  // Where the table keeps the fields of Moments.
  static constexpr int moment_rows[] = {row_count, row_mean_hi, row_sums, row_sums + 1};

  static BNEXT_INLINE Moments<F> get_moments(Column column) {
    return {column[row_count], column[row_mean_hi], column[row_sums], column[row_sums + 1]};
  }
  static BNEXT_INLINE void set_moments(Column column, const Moments<F>& moments) {
    column.set(row_count, moments.count);
    column.set(row_mean_hi, moments.pivot);
    column.set(row_sums, moments.sum);
    column.set(row_sums + 1, moments.squares);
  }

  ChannelVector partial(int64_t rank, int field) const {
    return row_of<Real>(problem_, problem_.partials, rank * forward_partial_rows + field);
  }

  // The median of three values is near the mean, ignores a spike, and is exact for a constant.
  void choose_pivots(const Table<Real>& table) const {
    if (census_.count == 0) return table.fill(row_mean_hi, 0);
    for (int i = 0; i < 3; ++i) {
      const int64_t offset = census_.samples[i] * element_bytes(problem_.dtype);
      char* first = const_cast<char*>(static_cast<const char*>(problem_.x)) + offset;
      table.read(row_spare + i, {first, layout_.shape.inner, problem_.dtype});
    }
    table.for_each_column([](Column column) {
      const F a = column[row_spare], b = column[row_spare + 1], c = column[row_spare + 2];
      column.set(row_mean_hi, at_least(at_most(a, b), at_most(at_least(a, b), c)));
    });
  }

  void merge_ranks(const Table<Real>& table) const {
    for (int64_t rank = 0; rank < problem_.ranks; ++rank) {
      for (int field = 0; field < forward_partial_rows; ++field) {
        table.read(rank == 0 ? moment_rows[field] : row_spare + field, partial(rank, field));
      }
      if (rank == 0) continue;
      table.for_each_column([](Column column) {
        const Moments<F> next{column[row_spare], column[row_spare + 1], column[row_spare + 2],
                              column[row_spare + 3]};
        set_moments(column, merge(get_moments(column), next));
      });
    }
  }

  // From the centred moments in the table, or from the running statistics.
  void make_coefficients(const Table<Real>& table, bool publishes) const {
    const Forward problem = problem_;  // a copy, which no store to the table can alias
    const bool updates = publishes && problem.batch_stats && problem.running_mean.data;
    table.read(row_weight, problem.weight, 1);
    table.read(row_bias, problem.bias);
    if (updates || !problem.batch_stats) {
      table.read(row_running_mean, problem.running_mean);
      table.read(row_running_var, problem.running_var, 1);
    }
    const int64_t batches_before = problem.reads_counter() ? *problem.counter : 0;
    table.for_each_column([&](Column column) {
      State<F> state{column[row_weight], column[row_bias], column[row_running_mean],
                     column[row_running_var]};
      const Stats<F> stats =
          finalize_statistics(problem, get_moments(column), state, updates, batches_before);
      column.set(row_mean_hi, stats.affine.mean_hi);
      column.set(row_scale, stats.affine.scale);
      column.set(row_shift, stats.affine.shift);
      column.set(row_mean_lo, stats.mean_lo);
      column.set(row_inv_std, stats.inv_std);
      column.set(row_count, stats.count);
      column.set(row_running_mean, state.mean);
      column.set(row_running_var, state.variance);
    });
    if (updates) {
      table.write(row_running_mean, problem.running_mean);
      table.write(row_running_var, problem.running_var);
    }
    for (int row = 0; publishes && problem.stats && row < stats_rows; ++row) {
      table.write(row, row_of<Real>(problem, problem.stats, row));
    }
  }

  const Forward& problem_;
  const cpu::Layout& layout_;
  cpu::Census census_{};
};

}  // namespace bnext::BNEXT_TARGET
