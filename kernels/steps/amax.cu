// Raises AMAX_OUT to the largest magnitude in one contiguous row. Setting: SOURCE_T.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256, RUNS = 4;
enum Role { SOURCE, AMAX_OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  Matrix matrix[ROLES];
};

extern "C" __global__ void __launch_bounds__(THREADS) amax(const __grid_constant__ Arguments args) {
  // It starts at the end, which the kernel before wrote last and L2 still holds.
  const i64 first = i64(gridDim.x - 1 - blockIdx.x) * THREADS * RUNS + threadIdx.x;
  Runs<SOURCE_T, RUNS> runs;
  UNROLL
  for (int r = 0; r < RUNS; ++r) args.matrix[SOURCE].aim(runs, r, args.base[SOURCE], 0, (first + r * THREADS) * RUN);
  wait_for_previous_kernel();
  float values[RUNS][RUN];
  runs.load(values);
  u32 largest = 0;
  UNROLL
  for (int i = 0; i < RUNS * RUN; ++i) largest = max(largest, magnitude_bits(values[i / RUN][i % RUN]));

  __shared__ u32 of_warp[THREADS / 32];
  largest = warp_max(largest);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  largest = warp_max(of_warp[threadIdx.x % (THREADS / 32)]);
  u32* const amax = reinterpret_cast<u32*>(args.base[AMAX_OUT]);
  if (threadIdx.x == 0 && largest > *static_cast<volatile u32*>(amax)) atomicMax(amax, largest);
}
