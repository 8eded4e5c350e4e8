// One instruction set's entry points.
#include "cpu/backward.h"
#include "cpu/build.h"
#include "cpu/forward.h"
#include "cpu/pooling.h"

namespace bnext::BNEXT_TARGET {
namespace {

template <class Real>
void run(const Forward& problem, const cpu::Layout& layout, int threads) {
  const cpu::ValidBits valid(layout, problem.mask, threads);
  ForwardJob<Real> job(problem, layout, valid);
  Schedule<Real, ForwardJob<Real>>(job, layout, valid, threads).run();
  job.count_batch();
}

template <class Real>
void run(const Backward& problem, const cpu::Layout& layout, int threads) {
  const cpu::ValidBits valid(layout, problem.mask, threads);
  BackwardJob<Real> job(problem, valid);
  Schedule<Real, BackwardJob<Real>>(job, layout, valid, threads).run();
}

template <class Direction>
void run_any_dtype(const Direction& problem, const cpu::Layout& layout, int threads) {
#ifndef __AVX512BF16__
  if (problem.dtype == DType::f64) return run<double>(problem, layout, threads);
#endif
  run<float>(problem, layout, threads);
}

}  // namespace

extern const cpu::Build build{run_any_dtype<Forward>, run_any_dtype<Backward>, run_pooling};

}  // namespace bnext::BNEXT_TARGET
