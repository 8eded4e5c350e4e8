// Runs a job's steps on the plan's workers: prepare, reduce, finalize, map.
//
// A job has two passes, `reduce` and `map`, either of which may be absent, and these steps on a
// table of channels:
//   prepare(table, publishes)  sets the coefficients that its first pass needs. Several workers
//                    may prepare the same channels, and only one of them writes results
//   recentre(table)  given the sums, returns true if it moved a pivot and wants them again
//   finalize(table)  given the sums, writes per-channel results and the map's coefficients
#pragma once

#include <atomic>

#include "cpu/team.h"
#include "cpu/walker.h"
// The formulas come after the vector primitives.
#include "math/activations.h"

namespace bnext::BNEXT_TARGET {

// Rows of the table that follow the kernels' coefficients. The spare ones are the jobs' to use. The
// rows of sums are the top of a stack of such sets, `most_sums` rows apart.
enum WorkRow { row_spare = coefficient_count, row_sums = row_spare + 4 };

template <class Real, class Job>
class Schedule {
 public:
  Schedule(Job& job, const cpu::Layout& layout, const cpu::ValidBits& valid, int threads)
      : job_(job),
        valid_(valid),
        plan_(cpu::make_plan(layout, load(), threads)),
        meets_(job.reduce.kernel && plan_.block_parts > 1),
        own_pitch_(pitch_for(plan_.group)),
        shared_pitch_(pitch_for(layout.shape.channels)),
        table_rows_(row_sums +
                    most_sums * (job.reduce.kernel ? 1 + __builtin_ctzll(plan_.blocks) : 1)),
        walker_size_(Walker<Real>::scratch_size(plan_)),
        worker_size_(walker_size_ + table_rows_ * own_pitch_),
        workspace_(sizeof(Real) *
                   (plan_.workers() * worker_size_ +
                    meets_ * (table_rows_ + job.reduce.sums * plan_.blocks) * shared_pitch_)),
        outputs_{{writer().output, layout.tensor_bytes()},
                 {writer().grad_residual, layout.tensor_bytes()}} {}

  void run() {
    if (meets_) job_.prepare(shared_table(), true);
    // Always the whole pool: libgomp ends the threads that a smaller team leaves out.
    cpu::run_team(plan_.workers() > 1 ? plan_.threads : 1, [this](cpu::Team team) { work(team); });
  }

 private:
  // The map takes its blocks last to first, in runs long enough for prefetching to settle.
  static constexpr int64_t reversed_run_bytes = 256 << 10;

  const Operands& writer() const { return (job_.map.kernel ? job_.map : job_.reduce).operands; }

  cpu::Load load() const {
    const Operands& first = (job_.reduce.kernel ? job_.reduce : job_.map).operands;
    const Operands& last = writer();
    const int tensors = 1 + !!last.grad + !!last.output + !!last.grad_residual +
                        !!(last.features & (with_residual | with_late_residual));
    return {job_.reduce.kernel != nullptr, is_smooth(first.activation), tensors};
  }

  Real* scratch(int worker) const {
    return static_cast<Real*>(workspace_.data()) + worker * worker_size_;
  }
  Table<Real> own_table(int worker, Range channels) const {
    return {scratch(worker) + walker_size_, own_pitch_, channels};
  }
  // After its usual rows come some for each block, where workers leave sums that start at it.
  Table<Real> shared_table() const {
    return {scratch(plan_.workers()), shared_pitch_, {0, plan_.layout.shape.channels}};
  }
  int64_t shared_row(Range blocks) const { return table_rows_ + job_.reduce.sums * blocks.begin; }

  void work(cpu::Team team) {
    for (const cpu::OutputPages& output : outputs_) output.populate(team.member, team.size);
    meets_ ? work_together(team) : work_apart(team);
  }

  // Calls use(worker, walker, channels) for each group of this thread's workers.
  template <class Use>
  void for_own_groups(cpu::Team team, Use&& use) const {
    for (int worker = team.member; worker < plan_.workers(); worker += team.size) {
      Walker<Real> walker(plan_, valid_, scratch(worker));
      plan_.for_each_group(worker, [&](Range channels) { use(worker, walker, channels); });
    }
  }

  // Blocks are added as a binary tree, whoever sums them. This leaves the sums of one node of it at
  // `row`. sum_whole(node, row) does that for a node that it need not split, and says if it did.
  template <class SumWhole>
  void sum_tree(const Table<Real>& table, Range node, int64_t row, SumWhole&& sum_whole) const {
    if (sum_whole(node, row)) return;
    sum_tree(table, node.part(0, 2), row, sum_whole);
    sum_tree(table, node.part(1, 2), row + most_sums, sum_whole);
    for (int64_t i = row; i < row + job_.reduce.sums; ++i) {
      table.for_each_column([&](auto column) { column.set(i, column[i] + column[i + most_sums]); });
    }
  }

  void reduce(const Walker<Real>& walker, const Table<Real>& table, Range node) const {
    sum_tree(table, node, row_sums, [&](Range blocks, int64_t row) {
      if (blocks.size() > 1) return false;
      walker.reduce(plan_.rows_of(blocks), table.row(row), table.pitch);
      return true;
    });
  }

  void work_apart(cpu::Team team) const {
    for_own_groups(team, [&](int worker, Walker<Real>& walker, Range channels) {
      const Table<Real> table = own_table(worker, channels);
      const Range blocks = plan_.blocks_of(worker);
      job_.prepare(table, blocks.begin == 0);
      if (job_.reduce.kernel) {
        const auto sum = [&] {
          walker.begin(job_.reduce, table);
          reduce(walker, table, blocks);
        };
        sum();
        if (job_.recentre(table)) sum();
        job_.finalize(table);
      }
      if (!job_.map.kernel) return;
      walker.begin(job_.map, table);
      walker.map(plan_.rows_of(blocks));
    });
  }

  // Sums the largest nodes that lie within each worker's blocks, so that few sums change cores.
  void publish_sums(cpu::Team team) const {
    for_own_groups(team, [&](int worker, Walker<Real>& walker, Range channels) {
      const Table<Real> own = own_table(worker, channels), shared = shared_table().slice(channels);
      walker.begin(job_.reduce, shared);
      for (Range left = plan_.blocks_of(worker); left.size() > 0;) {
        int64_t size = 1;
        while (left.begin % (2 * size) == 0 && 2 * size <= left.size()) size *= 2;
        const Range node{left.begin, left.begin + size};
        reduce(walker, own, node);
        own.copy_rows(row_sums, job_.reduce.sums, shared, shared_row(node));
        left.begin = node.end;
      }
    });
    team.wait_for_all();
  }

  void collect_sums(const Table<Real>& table) const {
    sum_tree(table, {0, plan_.blocks}, row_sums, [&](Range node, int64_t row) {
      if (!plan_.is_undivided(node)) return false;
      table.copy_rows(shared_row(node), job_.reduce.sums, table, row);
      return true;
    });
  }

  void work_together(cpu::Team team) {
    const Table<Real> all = shared_table();
    const Table<Real> own = all.slice(all.channels.part(team.member, team.size, cpu::widest_pack));
    bool waits = false;
    publish_sums(team);
    if (own.channels.size() > 0) {
      collect_sums(own);
      waits = job_.recentre(own);
      waits ? sum_again_.store(true) : job_.finalize(own);
    }
    team.wait_for_all();
    if (sum_again_.load()) {
      publish_sums(team);
      if (waits) {
        collect_sums(own);
        job_.finalize(own);
      }
      team.wait_for_all();
    }
    if (!job_.map.kernel) return;
    for_own_groups(team, [&](int worker, Walker<Real>& walker, Range channels) {
      walker.begin(job_.map, all.slice(channels));
      // What was summed last is the likeliest to be in cache.
      const Range blocks = plan_.blocks_of(worker);
      const int64_t run =
          cpu::ceil_div(reversed_run_bytes * plan_.blocks, plan_.layout.tensor_bytes());
      for (int64_t end = blocks.end; end > blocks.begin; end -= run) {
        walker.map(plan_.rows_of({at_least(end - run, blocks.begin), end}));
      }
    });
  }

  Job& job_;
  const cpu::ValidBits& valid_;
  const cpu::Plan plan_;
  const bool meets_;
  const int64_t own_pitch_, shared_pitch_, table_rows_, walker_size_, worker_size_;
  const cpu::Workspace workspace_;
  const cpu::OutputPages outputs_[2];
  std::atomic<bool> sum_again_{false};
};

}  // namespace bnext::BNEXT_TARGET
