// Sums the squares down each column of a batch of strided matrices of SOURCE_T, row after row in float64, which gives
// NumPy's bits. A thread takes a column.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
  const char* source;
  double* squares;
  double alpha, beta;
  i64 matrix_step, row_step, column_step, matrices, n, k;
};

extern "C" __global__ void __launch_bounds__(THREADS) column_squares(const __grid_constant__ Arguments args) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, matrix = index / args.k;
  wait_for_previous_kernel();
  if (matrix >= args.matrices) return;
  const char* const column = args.source + matrix * args.matrix_step + index % args.k * args.column_step;
  double sum = 0;
  for (i64 row = 0; row < args.n; ++row) {
    const double value = widen<double>(read_element<SOURCE_T>(column + row * args.row_step));
    sum = __dadd_rn(sum, __dmul_rn(value, value));
  }
  args.squares[index] = sum;
}
