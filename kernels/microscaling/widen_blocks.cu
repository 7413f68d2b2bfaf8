// VALUES = CODES * SCALES, padded with zeros. Further settings: VALUES_T, and PAIRS if a byte holds two FP4 values.
#include "microscaling/formats.cuh"

constexpr int PIECE = 2 * RUN;

extern "C" __global__ void __launch_bounds__(THREADS) widen_blocks(const __grid_constant__ Arguments args) {
  const Piece piece{args};
  wait_for_previous_kernel();
  if (piece.index >= args.pieces) return;
  const i64 block = piece.across * PIECE / BLOCK;
  const bool has_scale = piece.row < args.matrix[SCALES].rows && block < args.matrix[SCALES].columns;
  const float scale = has_scale ? from_scale(*piece.scale(block)) : 0;
  float codes[2 - PAIRS][RUN], values[2][RUN];
  piece.runs<CODES_T, 2 - PAIRS>(CODES).load(codes);
  UNROLL
  for (int i = 0; i < PIECE; ++i) {
    const float code = codes[(i >> PAIRS) / RUN][(i >> PAIRS) % RUN];
    values[i / RUN][i % RUN] = scale * (IS_FP4 ? from_fp4(u32(code) >> 4 * (i & PAIRS)) : code);
  }
  piece.runs<VALUES_T, 2>(VALUES).store(values);
}
