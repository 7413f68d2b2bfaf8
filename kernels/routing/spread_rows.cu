// The backward pass of combine_rows. OUT receives each sorted row's gradient, and WEIGHTS_GRAD each routing weight's;
// either may be left out. A warp takes a pair.
#include "ptx/pdl.cuh"
#include "routing/pairs.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS) spread_rows(const __grid_constant__ Arguments args) {
  const i64 pair = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32, token = pair / args.top_k;
  const i64 slot = pair - token * args.top_k;
  wait_for_previous_kernel();
  if (token >= args.tokens) return;

  const int place = place_of(args, token, slot), lane = threadIdx.x % 32;
  const REAL weight = weight_of(args, token, slot);
  REAL dot = 0;
  for (i64 column = lane * RUN; column < args.columns && place >= 0; column += 32 * RUN) {
    Values dy, row = {};
    run_at<DY_T>(args, DY, token, column).load(dy);
    if constexpr (present<ROWS_T>) run_at<ROWS_T>(args, ROWS, place, column).load(row);
    UNROLL
    for (int i = 0; i < RUN; ++i) dot += dy[0][i] * row[0][i], dy[0][i] *= weight;
    if constexpr (present<OUT_T>) run_at<OUT_T>(args, OUT, place, column).store(dy);
  }
  UNROLL
  for (int distance = 16; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
  if (present<ROWS_T> && lane == 0)
    with_float_type(args.weights_type, [&](auto type) {
      write_element(of_pair(args, WEIGHTS_GRAD, token, slot), round_to<decltype(type)>(dot));
    });
}
