// Quantizes each column of a matrix by its own largest magnitude, and writes the codes transposed: what FP8 tensor
// cores need of an operand whose summed axis is not the contiguous one. The codes may be padded with zeros.
//
// A block takes a strip of columns and reads it twice. A thread transposes a square of RUN by RUN in registers.
#include "dynamic_scale.cuh"

constexpr int THREADS = 512, MOST_LANES = 8;

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 lane_bits;  // a strip is 2^lane_bits runs wide
  i64 strips;     // in one matrix of the batch
  Matrix matrix[ROLES];
};

extern "C" __global__ void __launch_bounds__(THREADS) quantize_columns(const __grid_constant__ Arguments args) {
  __shared__ u32 strip_largest[MOST_LANES * RUN];
  const Matrix &source = args.matrix[SOURCE], &codes = args.matrix[CODES], &scales = args.matrix[SCALES];
  const u32 lanes = 1 << args.lane_bits, lane = threadIdx.x & (lanes - 1), batch = blockIdx.x / u32(args.strips);
  const i64 column = ((blockIdx.x - batch * args.strips) * lanes + lane) * RUN;
  const i64 first_row = (threadIdx.x >> args.lane_bits) * RUN, step = (THREADS >> args.lane_bits) * RUN;

  float square[RUN][RUN];
  const auto load = [&](i64 row) {
    Runs<SOURCE_T, RUN> runs;
    UNROLL for (int r = 0; r < RUN; ++r) source.aim(runs, r, args.base[SOURCE] + batch * source.batch, row + r, column);
    runs.load(square);
  };
  if (threadIdx.x < MOST_LANES * RUN) strip_largest[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  u32 largest[RUN] = {};
  _Pragma("unroll 1") for (i64 row = first_row; row < source.rows; row += step) {
    load(row);
    UNROLL for (int r = 0; r < RUN; ++r)
      UNROLL for (int i = 0; i < RUN; ++i) largest[i] = max(largest[i], magnitude_bits(square[r][i]));
  }
  UNROLL for (int i = 0; i < RUN; ++i) {
    for (u32 distance = 16; distance >= lanes; distance /= 2)
      largest[i] = max(largest[i], __shfl_xor_sync(~0u, largest[i], distance));
    if (threadIdx.x % 32 < lanes) atomicMax(strip_largest + lane * RUN + i, largest[i]);
  }
  __syncthreads();

  float inverse[RUN];
  UNROLL for (int i = 0; i < RUN; ++i) {
    const float scale = scale_for(strip_largest[lane * RUN + i]);
    inverse[i] = 1 / scale;
    if (first_row == 0 && column + i < scales.rows)
      *scale_address(args.base[SCALES], scales, batch, column + i, 0) = scale;
  }
  _Pragma("unroll 1") for (i64 row = first_row; row < codes.columns; row += step) {
    load(row);
    UNROLL for (int i = 0; i < RUN; ++i) {
      float line[1][RUN];
      UNROLL for (int r = 0; r < RUN; ++r) line[0][r] = square[r][i] * inverse[i];
      Runs<CODES_T, 1> runs;
      codes.aim(runs, 0, args.base[CODES] + batch * codes.batch, column + i, row);
      runs.store(line);
    }
  }
}
