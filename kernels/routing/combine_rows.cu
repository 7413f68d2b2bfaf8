// out[token] = the sum, in the order of its slots, of each routing weight times its row, and then the residual. A
// thread takes a run, and has the loads of TOGETHER slots in flight. The kernel before is a GEMM, which lets this start
// only once the places and the weights are final.
#include "ptx/pdl.cuh"
#include "routing/pairs.cuh"

constexpr int THREADS = 128;

struct Slots {
  Runs<ROWS_T, TOGETHER> rows;
  REAL weights[TOGETHER];

  DEVICE Slots(const Arguments& args, i64 token, i64 first, i64 column) {
    UNROLL
    for (int i = 0; i < TOGETHER; ++i) {
      const bool exists = token < args.tokens && first + i < args.top_k;
      const int place = exists ? place_of(args, token, first + i) : -1;
      const REAL weight = exists ? weight_of(args, token, first + i) : 0;
      args.matrix[ROWS].aim(rows, i, args.base[ROWS], place, column, place >= 0);
      weights[i] = place >= 0 ? weight : 0;  // a skipped one's may be NaN
    }
  }

  DEVICE void add_to(Values& sums) const {
    REAL values[TOGETHER][RUN];
    rows.load(values);
    UNROLL
    for (int i = 0; i < TOGETHER * RUN; ++i) sums[0][i % RUN] += weights[i / RUN] * values[i / RUN][i % RUN];
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) combine_rows(const __grid_constant__ Arguments args) {
  const i64 run = i64(blockIdx.x) * THREADS + threadIdx.x, row_runs = (args.columns + RUN - 1) / RUN;
  const i64 token = run / row_runs, column = (run - token * row_runs) * RUN;
  const Slots first_slots(args, token, 0, column);
  wait_for_previous_kernel();
  release_next_kernel();
  if (token >= args.tokens) return;

  Values sums = {}, residual = {};
  if constexpr (present<RESIDUAL_T>) run_at<RESIDUAL_T>(args, RESIDUAL, token, column).load(residual);
  first_slots.add_to(sums);
  for (i64 first = TOGETHER; first < args.top_k; first += TOGETHER) Slots(args, token, first, column).add_to(sums);
  UNROLL
  for (int i = 0; i < RUN; ++i) sums[0][i] += residual[0][i];
  run_at<OUT_T>(args, OUT, token, column).store(sums);
}
