// The RMS norm's backward pass. With u = x * rsqrt(mean(x^2) + eps) and v = (offset + gain) * dy, it writes
// out = (v - u * mean(u * v)) * rsqrt(mean(x^2) + eps). A block takes every gridDim.x-th row, and adds their u * dy
// into its own row of SUMS, whose columns then add up to the gain's gradient.
//
// Settings: REAL, and a type for each operand. OUT_T or SUMS_T may be Absent.
#include "common/norm.cuh"
#include "ptx/pdl.cuh"
#include "steps/block_rows.cuh"

enum Role { SOURCE, GAIN, DY, OUT, SUMS, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  NormOptions norm;
  Matrix matrix[ROLES];
};

using Row = BlockRow<Arguments>;

extern "C" __global__ void __launch_bounds__(MOST_THREADS) norm_gradient(const __grid_constant__ Arguments args) {
  const Matrix& source = args.matrix[SOURCE];
  const u32 parts = parts_of(source);
  const Row own_sums{args, 0, blockIdx.x};
  wait_for_previous_kernel();

  // Most rows are one part, which stays in registers with its sums. Longer ones come from L2 again.
  Values x, dy, gains, sums = {};
  for (Row row{args, 0, blockIdx.x}; row.row < source.rows; row.row += gridDim.x) {
    const auto load = [&](u32 part) {
      row.runs<SOURCE_T>(SOURCE, part).load(x);
      row.runs<DY_T>(DY, part).load(dy);
      row.runs<GAIN_T>(GAIN, part).load(gains);
    };
    REAL squares = 0, dot = 0;
    NO_UNROLL
    for (u32 part = 0; part < parts; ++part) {
      load(part);
      each_element([&](int r, int i) { squares += x[r][i] * x[r][i]; });
    }
    const RowFactor<REAL> factor(
        warp_sum(one_from_each_warp(warp_sum(squares))), source.columns, args.norm.eps,
        [&](u32 i) { return widen<REAL>(read_element<SOURCE_T>(row.start(SOURCE) + i * source.column)); });
    const auto unit = [&](int r, int i) { return factor.normed(x[r][i], 1, 0); };
    const auto scaled = [&](int r, int i) { return (REAL(args.norm.offset) + gains[r][i]) * dy[r][i]; };
    NO_UNROLL
    for (u32 part = 0; part < parts; ++part) {
      if (parts > 1) load(part);
      each_element([&](int r, int i) { dot += unit(r, i) * scaled(r, i); });
    }
    const REAL mean = warp_sum(one_from_each_warp<1>(warp_sum(dot))) / source.columns;
    NO_UNROLL
    for (u32 part = 0; part < parts; ++part) {
      if (parts > 1) load(part);
      if constexpr (present<SUMS_T>) {
        if (parts > 1 && row.row == blockIdx.x) each_element([&](int r, int i) { sums[r][i] = 0; });
        else if (parts > 1) own_sums.runs<SUMS_T>(SUMS, part).load(sums);
        each_element([&](int r, int i) { sums[r][i] += unit(r, i) * dy[r][i]; });
        if (parts > 1 || row.row + gridDim.x >= source.rows) own_sums.runs<SUMS_T>(SUMS, part).store(sums);
      }
      if constexpr (present<OUT_T>) {
        each_element([&](int r, int i) { x[r][i] = factor.normed(scaled(r, i) - unit(r, i) * mean, 1, 0); });
        row.runs<OUT_T>(OUT, part).store(x);
      }
    }
  }
}
