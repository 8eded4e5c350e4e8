// Runs a job's steps on the plan's workers: prepare, reduce, finalize, map.
//
// A job has two passes, `reduce` and `map`, either of which may be absent, and these steps on a
// table of channels:
//   prepare(table)   sets the coefficients that its first pass needs
//   recentre(table)  given the sums, returns true if it moved a pivot and wants them again
//   finalize(table)  given the sums, writes per-channel results and the map's coefficients
#pragma once

#include <atomic>

#include "cpu/team.h"
#include "cpu/walker.h"

namespace bnext::BNEXT_TARGET {

// Rows of the table that follow the kernels' coefficients. The first are the jobs' to use. Each
// block has two rows of sums, and the first block's receive the total.
enum WorkRow { row_spare = row_intercept + 1, row_sums = row_spare + 6 };

template <class Real, class Job>
class Schedule {
 public:
  Schedule(Job& job, const cpu::Layout& layout, const cpu::Validity& validity, DType dtype,
           int threads)
      : job_(job),
        validity_(validity),
        plan_(cpu::make_plan(layout, dtype, job.reduce.kernel, threads)),
        pitch_(pitch_for(plan_.by_channel ? plan_.group : layout.shape.channels)),
        table_size_((row_sums + 2 * (job.reduce.kernel ? plan_.blocks : 1)) * pitch_),
        // A spare cache line keeps neighbouring workers out of each other's prefetches.
        worker_size_(Walker<Real>::scratch_size(plan_) + plan_.by_channel * table_size_ + 16),
        workspace_((plan_.workers * worker_size_ + !plan_.by_channel * table_size_) *
                   sizeof(Real)) {}

  void run() {
    if (!plan_.by_channel) job_.prepare(shared_table());
    // Always the whole pool: libgomp ends the threads that a smaller team leaves out.
    cpu::run_team(
        plan_.workers > 1 ? plan_.threads : 1,
        [](void* self, cpu::Team team) {
          Schedule& schedule = *static_cast<Schedule*>(self);
          schedule.plan_.by_channel ? schedule.run_by_channel(team) : schedule.run_by_pass(team);
        },
        this);
  }

 private:
  Real* scratch(int worker) const {
    return static_cast<Real*>(workspace_.data()) + worker * worker_size_;
  }
  Table<Real> shared_table() const {
    return {scratch(plan_.workers), pitch_, {0, plan_.layout.shape.channels}};
  }

  template <class Use>
  BNEXT_INLINE void for_own_workers(cpu::Team team, Use&& use) const {
    for (int worker = team.member; worker < plan_.workers; worker += team.size) use(worker);
  }

  void reduce_block(const Walker<Real>& walker, const Table<Real>& table, int64_t block) const {
    walker.reduce(plan_.rows_of(block), table.row(row_sums + 2 * block), table.pitch);
  }

  // Pairwise; the number of blocks is a power of two.
  void add_blocks(const Table<Real>& table) const {
    for (int64_t half = plan_.blocks; half > 1; half /= 2) {
      for (int64_t row = row_sums; row < row_sums + half; ++row) {
        table.for_each_column(
            [&](auto column) { column.set(row, column[row] + column[row + half]); });
      }
    }
  }

  void run_by_channel(cpu::Team team) {
    for_own_workers(team, [&](int worker) {
      Walker<Real> walker(plan_, validity_, scratch(worker));
      plan_.for_each_piece(worker, false, [&](Range channels, Range) {
        const Table<Real> table{scratch(worker) + Walker<Real>::scratch_size(plan_), pitch_,
                                channels};
        job_.prepare(table);
        if (job_.reduce.kernel) {
          const auto reduce = [&] {
            walker.begin(job_.reduce, table);
            for (int64_t block = 0; block < plan_.blocks; ++block)
              reduce_block(walker, table, block);
            add_blocks(table);
          };
          reduce();
          if (job_.recentre(table)) reduce();
          job_.finalize(table);
        }
        if (job_.map.kernel) {
          walker.begin(job_.map, table);
          walker.map({0, plan_.layout.rows});
        }
      });
    });
  }

  // Calls use(walker, table, block) for this thread's pieces of a pass.
  template <class Use>
  void share_pass(cpu::Team team, const Pass& pass, bool reversed, Use&& use) const {
    for_own_workers(team, [&](int worker) {
      Walker<Real> walker(plan_, validity_, scratch(worker));
      int64_t begun = -1;
      plan_.for_each_piece(worker, reversed, [&](Range channels, Range blocks) {
        const Table<Real> table = shared_table().slice(channels);
        if (channels.begin != begun) walker.begin(pass, table);
        begun = channels.begin;
        use(walker, table, blocks.begin);
      });
    });
  }

  // Leaves the totals in the table, and calls use(table) for this thread's share of the channels.
  template <class Use>
  void reduce_together(cpu::Team team, Use&& use) const {
    share_pass(team, job_.reduce, false, [&](auto& walker, auto& table, int64_t block) {
      reduce_block(walker, table, block);
    });
    team.wait_for_all();
    use();
    team.wait_for_all();
  }

  void run_by_pass(cpu::Team team) {
    if (job_.reduce.kernel) {
      const Table<Real> all = shared_table();
      const Table<Real> own =
          all.slice(all.channels.part(team.member, team.size, cpu::widest_pack));
      bool pending = false;
      reduce_together(team, [&] {
        if (own.channels.size() == 0) return;
        add_blocks(own);
        pending = job_.recentre(own);
        pending ? again_.store(true) : job_.finalize(own);
      });
      if (again_.load()) {
        reduce_together(team, [&] {
          if (!pending) return;
          add_blocks(own);
          job_.finalize(own);
        });
      }
    }
    if (!job_.map.kernel) return;
    // What was summed last is the likeliest to be in cache.
    share_pass(team, job_.map, job_.reduce.kernel && KNOB(REVERSE, 1),
               [&](auto& walker, auto&, int64_t block) { walker.map(plan_.rows_of(block)); });
  }

  Job& job_;
  const cpu::Validity& validity_;
  const cpu::Plan plan_;
  const int64_t pitch_, table_size_, worker_size_;
  const cpu::Workspace workspace_;
  std::atomic<bool> again_{false};
};

}  // namespace bnext::BNEXT_TARGET
