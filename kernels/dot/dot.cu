// Each block writes its part of the sum of A * B to OUT. A second launch, of one block and with an Absent B, adds
// those up. The order is fixed. Settings: REAL, B_T, and TAKES_ALPHA for the last launch.
#include "ptx/pdl.cuh"
#include "steps/block_rows.cuh"

enum Role { A, B, OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  Matrix matrix[ROLES];
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) dot(const __grid_constant__ Arguments args) {
  const BlockRow<Arguments> row{args, 0, 0};
  wait_for_previous_kernel();
  REAL sum = 0;
  for (u32 part = blockIdx.x; part < parts_of(args.matrix[A]); part += gridDim.x) {
    Values a, b;
    row.runs<REAL>(A, part).load(a);
    if (present<B_T>) row.runs<REAL>(B, part).load(b);
    REAL terms = 0;
    each_element([&](int r, int i) { terms += present<B_T> ? a[r][i] * b[r][i] : a[r][i]; });
    sum += terms;
  }
  sum = warp_sum(one_from_each_warp(warp_sum(sum)));
  if (threadIdx.x == 0)
    write_element(args.base[OUT] + blockIdx.x * sizeof(REAL), TAKES_ALPHA ? REAL(args.alpha) * sum : sum);
}
