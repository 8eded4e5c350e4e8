#include "cpu/team.h"

#ifdef _OPENMP
#include <omp.h>
#else
// What GCC turns the two pragmas into. Clang cannot target libgomp itself.
extern "C" {
void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

namespace bnext::cpu {

void Team::wait_for_all() const {
  if (size == 1) return;
#ifdef _OPENMP
#pragma omp barrier
#else
  GOMP_barrier();
#endif
}

void run_team(int threads, void (*work)(void*, Team), void* context) {
  if (threads == 1) return work(context, {0, 1});
  auto member = [&] { work(context, {omp_get_thread_num(), omp_get_num_threads()}); };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  member();
#else
  GOMP_parallel([](void* call) { (*static_cast<decltype(member)*>(call))(); }, &member, threads, 0);
#endif
}

}  // namespace bnext::cpu
