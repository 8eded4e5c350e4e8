// The backward job: which passes a call needs, and the work per channel between them.
#pragma once

#include "cpu/job.h"

namespace bnext::BNEXT_TARGET {

template <class Real>
class BackwardJob {
 public:
  Pass reduce{}, map{};

  BackwardJob(const Backward& problem, const cpu::ValidBits& valid) : problem_(problem) {
    Operands operands = common_operands(problem, valid);
    operands.grad = problem.grad;
    operands.output = problem.grad_x;
    operands.grad_residual = problem.grad_residual;
    if (problem.gates) {
      operands.features |= with_gates;
    } else if (problem.residual && problem.activation.kind != ActivationKind::identity) {
      operands.features |= with_residual;
    }
    unsigned outputs = 0;
    if (problem.stage != Stage::reduce) {
      if (problem.grad_x) outputs |= with_grad_x;
      if (problem.grad_x && problem.batch_stats) outputs |= with_correction;
      if (problem.grad_residual) outputs |= with_grad_residual;
    }
    const bool sums = problem.reduces();
    // Outputs that do not wait for the sums are written in the same pass.
    const bool one_pass = sums && !(outputs & with_correction);
    // A smooth activation's gradient is kept in an output rather than computed twice, unless that
    // would round it or overwrite x.
    if (sums && !one_pass && is_smooth(problem.activation) &&
        element_bytes(problem.dtype) == sizeof(Real) && problem.grad_x != problem.x) {
      if (!problem.grad_residual) operands.grad_residual = problem.grad_x;
      reduce = make_pass(operands, with_sums | with_grad_residual);
      reduce.output_is_reread = true;
      operands.grad = operands.grad_residual;
      operands.activation = {};
      operands.features &= with_mask;
      map = make_pass(operands, with_grad_x | with_correction);
      return;
    }
    if (sums) reduce = make_pass(operands, with_sums | (one_pass ? outputs : 0));
    if (outputs && !one_pass) map = make_pass(operands, outputs);
  }

  void prepare(const Table<Real>& table, bool publishes) const {
    for (int row = 0; row < stats_rows; ++row) {
      table.read(row, row_of<Real>(problem_, problem_.stats, row));
    }
    if (problem_.negative_slope.data) table.read(row_negative_slope, problem_.negative_slope);
    if (problem_.stage != Stage::apply) return;
    read_sums(table, row_sums, problem_.partials, 0);
    for (int64_t rank = 1; rank < problem_.ranks; ++rank) {
      read_sums(table, row_spare, problem_.partials, rank);
      table.for_each_column([](Column column) {
        const GradSums<F> total = merge(get_sums(column), get_sums(column, row_spare));
        column.set(row_sums, total.grad);
        column.set(row_sums + 1, total.grad_offset);
        column.set(row_sums + 2, total.offsets);
      });
    }
    read_sums(table, row_spare, problem_.own_partial, 0);
    use_sums(table, row_spare, publishes);
  }

  bool recentre(const Table<Real>&) const { return false; }

  void finalize(const Table<Real>& table) const {
    table.write(row_sums + gradient_sums, problem_.grad_slope);
    if (problem_.stage == Stage::reduce) {
      for (int field = 0; field < backward_partial_rows; ++field) {
        table.write(row_sums + field, row_of<Real>(problem_, problem_.partials, field));
      }
      return;
    }
    use_sums(table, row_sums, true);
  }

 private:
  using F = Vector<Real>;
  using Column = typename Table<Real>::Column;

  static BNEXT_INLINE Stats<F> get_stats(Column column) {
    return {{column[row_mean_hi], column[row_scale], column[row_shift]},
            column[row_mean_lo],
            column[row_inv_std],
            column[row_count]};
  }
  static BNEXT_INLINE GradSums<F> get_sums(Column column, int row = row_sums) {
    return {column[row], column[row + 1], column[row + 2]};
  }

  void read_sums(const Table<Real>& table, int row, const void* partials, int64_t rank) const {
    for (int field = 0; field < backward_partial_rows; ++field) {
      table.read(row + field, row_of<Real>(problem_, const_cast<void*>(partials),
                                           rank * backward_partial_rows + field));
    }
  }

  // Given the sums over the whole batch, and this rank's from `own_row` on.
  void use_sums(const Table<Real>& table, int own_row, bool publishes) const {
    table.for_each_column([&](Column column) {
      const Gradients<F> gradients = finalize_gradients(
          problem_, get_stats(column), get_sums(column), get_sums(column, own_row));
      column.set(row_slope, gradients.correction.slope);
      column.set(row_intercept, gradients.correction.intercept);
      column.set(row_spare, gradients.weight);
      column.set(row_spare + 1, gradients.bias);
    });
    if (!publishes) return;
    table.write(row_spare, problem_.grad_weight);
    table.write(row_spare + 1, problem_.grad_bias);
  }

  Pass make_pass(Operands operands, unsigned features) const {
    operands.features |= features;
    const bool prelu = problem_.negative_slope.data;
    return {backward_kernel(problem_.dtype, operands), operands,
            affine_rows | (features & with_correction ? correction_rows : 0) |
                prelu << row_negative_slope,
            features & with_sums ? gradient_sums + prelu : 0};
  }

  const Backward& problem_;
};

}  // namespace bnext::BNEXT_TARGET
