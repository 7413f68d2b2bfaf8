// out[token] = the sum, in the order of its slots, of each routing weight times its row, and then the residual. A
// thread takes a run.
#include "ptx/pdl.cuh"
#include "routing/pairs.cuh"

constexpr int THREADS = 128, TOGETHER = 4;  // slots whose loads are in flight

extern "C" __global__ void __launch_bounds__(THREADS) combine_rows(const __grid_constant__ Arguments args) {
  const i64 run = i64(blockIdx.x) * THREADS + threadIdx.x, row_runs = (args.columns + RUN - 1) / RUN;
  const i64 token = run / row_runs, column = (run - token * row_runs) * RUN;
  wait_for_previous_kernel();
  release_next_kernel();
  if (token >= args.tokens) return;

  Values sums = {}, residual = {};
  if constexpr (present<RESIDUAL_T>) run_at<RESIDUAL_T>(args, RESIDUAL, token, column).load(residual);
  for (i64 first = 0; first < args.top_k; first += TOGETHER) {
    Runs<ROWS_T, TOGETHER> rows;
    REAL weights[TOGETHER], values[TOGETHER][RUN];
    UNROLL
    for (int i = 0; i < TOGETHER; ++i) {
      const int place = first + i < args.top_k ? place_of(args, token, first + i) : -1;
      args.matrix[ROWS].aim(rows, i, args.base[ROWS], place, column, place >= 0);
      weights[i] = place >= 0 ? weight_of(args, token, first + i) : 0;  // a skipped one's may be NaN
    }
    rows.load(values);
    UNROLL
    for (int i = 0; i < TOGETHER * RUN; ++i) sums[0][i % RUN] += weights[i / RUN] * values[i / RUN][i % RUN];
  }
  UNROLL
  for (int i = 0; i < RUN; ++i) sums[0][i] += residual[0][i];
  run_at<OUT_T>(args, OUT, token, column).store(sums);
}
