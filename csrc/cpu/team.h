// Runs a plan's workers on torch's OpenMP threads.
#pragma once

namespace bnext::cpu {

// One thread's view of the team. OpenMP may grant fewer threads than there are workers, so a thread
// takes every `size`-th worker from `member` on.
struct Team {
  int member, size;

  void wait_for_all() const;
};

// `work` must not throw.
void run_team(int threads, void (*work)(void* context, Team), void* context);

template <class Work>
void run_team(int threads, Work work) {
  run_team(threads, [](void* context, Team team) { (*static_cast<Work*>(context))(team); }, &work);
}

}  // namespace bnext::cpu
