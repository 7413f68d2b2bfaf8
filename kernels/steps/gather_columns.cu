// out[row][i] = x[row][order[i]] for 16-bit rows, which puts activations in a reordered weight's order.
#include "common/numbers.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  const u16* x;
  const int* order;
  u16* out;
  double alpha, beta;
  i64 x_pitch, out_pitch, columns, row_blocks;
};

extern "C" __global__ void gather_columns(const __grid_constant__ Arguments args) {
  const u32 row = blockIdx.x / u32(args.row_blocks),
            i = (blockIdx.x - row * args.row_blocks) * blockDim.x + threadIdx.x;
  const int from = i < args.columns ? args.order[i] : -1;  // part of the weight, so it can be read early
  wait_for_previous_kernel();
  release_next_kernel();
  if (i < args.out_pitch) args.out[row * args.out_pitch + i] = from < 0 ? 0 : args.x[row * args.x_pitch + from];
}
