// The kernel of mix.py, with a thread for each result.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

enum Role { SOURCE, MIX, OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 count;
  Matrix matrix[ROLES];
};

extern "C" __global__ void mix(const __grid_constant__ Arguments args) {
  const Matrix& out = args.matrix[OUT];
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x, line = index / out.columns;
  const i64 column = index % out.columns, terms = args.matrix[SOURCE].columns / out.columns;
  const auto at = [&](Role role, i64 column) {
    const Matrix& matrix = args.matrix[role];
    return args.base[role] + line / out.rows * matrix.batch + line % out.rows * matrix.row + column * matrix.column;
  };
  wait_for_previous_kernel();
  if (index >= args.count) return;
  float sum = 0;
  for (i64 i = column * terms; i < (column + 1) * terms; ++i)
    sum += widen<float>(read_element<SOURCE_T>(at(SOURCE, i))) * widen<float>(read_element<MIX_T>(at(MIX, i)));
  write_element(at(OUT, column), round_to<OUT_T>(sum));
}
