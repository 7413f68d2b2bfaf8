// Writes part of a quantized weight as a dense matrix of OUT_T, which zeros pad. A thread takes one run in each of
// rows r and r + 8, whose codes share words. With REORDERED, `stored_at` says where each column's codes are.
// In E4M3, a row is written as a multiple of its unit, or without groups of its factor.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
  const u32* codes;
  const SCALE_T* scales;
  const u8* zeros;
  const float *factors, *units;
  const int* stored_at;
  char* out;
  double alpha, beta;
  i64 chunks, first_row, first_column, rows, columns;  // the part, which starts at a whole slab and run
  Matrix matrix;
};

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const __grid_constant__ Arguments args) {
  const u32 runs = ceil_div(args.matrix.columns, RUN), chunks = args.chunks;
  const u32 thread = blockIdx.x * THREADS + threadIdx.x, pair = thread / runs, run = thread - pair * runs;
  const u32 slab = u32(args.first_row) / 16 + pair / 8, first_column = (u32(args.first_column) / RUN + run) * RUN;
  const u32 out_row = pair / 8 * 16 + pair % 8;
  const int width = out_row < args.rows ? min(args.columns - run * RUN, i64(RUN)) : 0;
  wait_for_previous_kernel();

  // The packed arrays are padded to whole slabs and runs, so a run with one element inside can be read whole.
  float values[2][RUN] = {};
  if (width > 0) {
    UNROLL
    for (u32 half = 0; half < 2; ++half) {
      const u32 row = slab * 16 + half * 8 + pair % 8;
      float factor = FACTORS ? args.factors[row] : 1;
      if (same<OUT_T, __nv_fp8_e4m3>) factor = GROUP ? factor / args.units[row] : 1;
      UNROLL
      for (u32 i = 0; i < RUN; ++i) {
        // In their own order, a run's codes lie at fixed distances from the first, and share its group.
        const u32 column = REORDERED ? args.stored_at[first_column + i] : first_column;
        CodePlace place(row, column, chunks);
        if (!REORDERED) place.word += i / 2 * (CODE_BITS == 4 ? 4 : 1), place.bit += i % 2 * 16;
        const u64 group = group_place(row, column, chunks);
        const u32 code = args.codes[place.word] >> place.bit & ((1 << CODE_BITS) - 1);
        float value = Code::value(code, ZERO_POINTS ? args.zeros[group] : Code::FIXED_ZERO);
        if (GROUP) value *= float(args.scales[group]);
        values[half][i] = int(i) < (out_row + half * 8 < u32(args.rows) ? width : 0) ? value * factor : 0;
      }
    }
  }
  Runs<OUT_T, 2> out;
  UNROLL
  for (u32 half = 0; half < 2; ++half) args.matrix.aim(out, half, args.out, out_row + half * 8, run * RUN);
  out.store(values);
}
