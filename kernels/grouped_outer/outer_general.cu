// The product of outer.cuh for any dtype and layout, without tensor cores. A thread takes DEPTH rows of one column of
// the result. Settings: B_T, and A_T, which is Absent for a column of ones, as in a bias's gradient.
#include "grouped_outer/outer.cuh"

constexpr int THREADS = 128, DEPTH = 8;

extern "C" __global__ void __launch_bounds__(THREADS) outer_general(const __grid_constant__ Arguments args) {
  const Matrix &a = args.matrix[A], &b = args.matrix[B];
  const u32 tile = blockIdx.x % args.tiles_in_group, across = args.tiles_across;
  const int first = tile / across * DEPTH, column = tile % across * THREADS + threadIdx.x;
  wait_for_previous_kernel();
  Group group;
  group.move_to(args, blockIdx.x / args.tiles_in_group);
  REAL sums[DEPTH] = {};
  for (int row = group.start; row < group.end && column < b.columns; ++row) {
    const REAL right = widen<REAL>(read_element<B_T>(args.base[B] + row_of_b(args, row) * b.row + column * b.column));
    REAL left[1][DEPTH] = {{1}};
    if constexpr (present<A_T>) {
      Runs<A_T, 1> run;
      a.aim(run, 0, args.base[A], row, first);
      run.load(left);
    }
    UNROLL
    for (int i = 0; i < DEPTH; ++i) sums[i] += left[0][i] * right;
  }
  UNROLL
  for (int i = 0; i < DEPTH; ++i) store_result(args, group.index, first + i, column, sums[i]);
}
