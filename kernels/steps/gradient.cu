// out = source * slope(saved), activated = activation(saved), and the sums of out's columns, in a fixed order.
// A block takes a band of rows and writes one row of `sums`; a second launch adds those rows up.
//
// Settings: a type for each operand (Absent leaves it out), REAL, ACTIVATION, and DERIVE, which is 0 if the source
// already includes the slope.
#include "common/activations.cuh"
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int RUNS = sizeof(REAL) == 8 ? 1 : present<SAVED_T> ? 2 : 4;
enum Role { SOURCE, SAVED, OUT, ACTIVATED, SUMS, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 lane_bits;  // 2^lane_bits threads lie along a row, and the block's others below them
  i64 panels;     // blocks along a row
  i64 band_rows, accumulate;
  Matrix matrix[ROLES];
};

template <class T> DEVICE Runs<T, RUNS> runs_at(const Arguments& args, Role role, i64 row, i64 end, i64 column) {
  Runs<T, RUNS> runs;
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    const i64 at = row + r * (THREADS >> args.lane_bits);
    args.matrix[role].aim(runs, r, args.base[role], at, column, at < end);
  }
  return runs;
}

template <class T> DEVICE void store_sums(const Arguments& args, REAL (&sums)[RUN], i64 band, i64 first_column) {
  if constexpr (present<T>) {
    __shared__ REAL partial[WARPS][32 * RUN];
    const int lanes = 1 << args.lane_bits;
    for (int distance = 16; distance >= lanes; distance /= 2) {
      UNROLL
      for (int i = 0; i < RUN; ++i) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    }
    if (threadIdx.x % 32 < lanes) {
      UNROLL
      for (int i = 0; i < RUN; ++i) partial[threadIdx.x / 32][threadIdx.x % 32 * RUN + i] = sums[i];
    }
    __syncthreads();

    const Matrix& matrix = args.matrix[SUMS];
    const i64 column = first_column + threadIdx.x;
    if (threadIdx.x >= lanes * RUN || column >= matrix.columns) return;
    char* const to = args.base[SUMS] + band * matrix.row + column * matrix.column;
    REAL total = 0;
    UNROLL
    for (int warp = 0; warp < WARPS; ++warp) total += partial[warp][threadIdx.x];
    if (args.accumulate) total += widen<REAL>(read_element<T>(to));
    write_element(to, round_to<T>(total));
  }
}

template <class Saved, class Out, class Activated>
DEVICE void take_rows(const Arguments& args, REAL (&sums)[RUN], i64 row, i64 end, i64 column) {
  REAL values[RUNS][RUN], arguments[RUNS][RUN];
  runs_at<SOURCE_T>(args, SOURCE, row, end, column).load(values);
  if constexpr (present<Saved>) runs_at<Saved>(args, SAVED, row, end, column).load(arguments);
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    UNROLL
    for (int i = 0; i < RUN; ++i) {
      if constexpr (present<Saved>) {
        if (DERIVE) values[r][i] *= slope(ACTIVATION, arguments[r][i]);
        arguments[r][i] = activate(ACTIVATION, arguments[r][i]);
      }
      sums[i] += values[r][i];
    }
  }
  if constexpr (present<Out>) runs_at<Out>(args, OUT, row, end, column).store(values);
  if constexpr (present<Saved> && present<Activated>)
    runs_at<Activated>(args, ACTIVATED, row, end, column).store(arguments);
}

extern "C" __global__ void __launch_bounds__(THREADS) gradient(const __grid_constant__ Arguments args) {
  // Last rows first: a product has just written them, so they may still be in L2.
  const u32 block = gridDim.x - 1 - blockIdx.x, band = block / u32(args.panels),
            panel = block - band * u32(args.panels);
  const i64 first_column = i64(panel) * RUN << args.lane_bits;
  const i64 column = first_column + (threadIdx.x & ((1 << args.lane_bits) - 1)) * RUN;
  const i64 end = min((band + 1) * args.band_rows, args.matrix[SOURCE].rows), step = RUNS * (THREADS >> args.lane_bits);
  wait_for_previous_kernel();

  REAL sums[RUN] = {};
  NO_UNROLL
  for (i64 row = band * args.band_rows + (threadIdx.x >> args.lane_bits); row < end; row += step)
    take_rows<SAVED_T, OUT_T, ACTIVATED_T>(args, sums, row, end, column);
  store_sums<SUMS_T>(args, sums, band, first_column);
}
