// Fills `table` with the addresses of `count` matrices. With GIVEN above 1 they are `given`. Otherwise they are those
// of one array's batch, which has AXES axes.
#include "common/numbers.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;

struct Arguments {
  char **table, *given[GIVEN];
  double alpha, beta;
  i64 count, sizes[AXES], steps[AXES];
};

extern "C" __global__ void __launch_bounds__(THREADS) addresses(const __grid_constant__ Arguments args) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  char* address = args.given[index % GIVEN];
  u32 rest = index;
  UNROLL
  for (int axis = AXES - 1; axis >= 0; --axis)
    address += rest % args.sizes[axis] * args.steps[axis], rest /= args.sizes[axis];
  wait_for_previous_kernel();
  if (index < args.count) args.table[index] = address;
}
