// The number formats of microscaled operands that CUDA's headers lack, and the matrices that its kernels walk.
// Settings: CODES_T (u8 for FP4), and BLOCK, which is 32 with E8M0 scales and 16 with E4M3 ones.
#pragma once
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;
constexpr bool IS_FP4 = same<CODES_T, u8>;
enum Role { VALUES, CODES, SCALES, AMAX, TENSOR_SCALE, ROLES };

// A thread takes one piece of a row of VALUES.
struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 pieces_across, pieces;
  Matrix matrix[ROLES];
};

struct Piece {
  const Arguments& args;
  i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, line = index / args.pieces_across,
      across = index - line * args.pieces_across, batch = line / max(args.matrix[VALUES].rows, 1ll),
      row = line - batch * args.matrix[VALUES].rows;

  // The piece, in an array that has COUNT runs for each.
  template <class T, int COUNT> DEVICE Runs<T, COUNT> runs(Role role) const {
    const Matrix& matrix = args.matrix[role];
    Runs<T, COUNT> found;
    UNROLL
    for (int r = 0; r < COUNT; ++r)
      matrix.aim(found, r, args.base[role] + batch * matrix.batch, row, (across * COUNT + r) * RUN);
    return found;
  }
  DEVICE u8* scale(i64 block) const {
    const Matrix& matrix = args.matrix[SCALES];
    return reinterpret_cast<u8*>(args.base[SCALES] + batch * matrix.batch + row * matrix.row + block * matrix.column);
  }
};

// FP4's exponent and mantissa become FP16's lowest and highest, which differ from them only in the bias.
DEVICE float from_fp4(u32 code) { return 16384 * float(__ushort_as_half((code & 7) << 9 | (code & 8) << 12)); }

// To nearest, with ties to even, and saturating.
DEVICE u32 to_fp4(float value) {
  const float size = fabsf(value);
  const u32 code =
      (size > .25f) + (size >= .75f) + (size > 1.25f) + (size >= 1.75f) + (size > 2.5f) + (size >= 3.5f) + (size > 5);
  return code | (value < 0) << 3;
}

DEVICE float from_scale(u8 code) {
  if (BLOCK == 32) return __uint_as_float(code == 255 ? 0x7fc00000 : code ? code << 23 : 1 << 22);
  __nv_fp8_e4m3 scale;
  scale.__x = code;
  return float(scale);
}
