// The layout of a quantized weight [N, K], as in pycublaslt/quant/packing.py. N is padded to whole strips and K to
// whole chunks. A slab is 16 rows, a strip 4 slabs, and a chunk 128 columns.
//
//   4-bit codes  [strips][K/64][4 slabs][32 lanes][4 words]: (word[j] >> 4i) & 0x000f000f is register i of the
//                A operand of mma.m16n8k16, in step j of those 64 columns
//   8-bit codes  [N][K], with the halves of each 16 columns interleaved: 0, 8, 1, 9, ... A word is then a lane's part
//                of a step, as a masked word of 4-bit codes is; FP8 activations are put in the same order
//   scales       [strips][groups][4 slabs][8][2]: rows r and r + 8 of a slab are neighbours
//   zeros        one byte each, in the order of the scales
//   factors      [N] floats: a row's scale, and the global one
//   units        [N] floats, with groups: the factor times the least power of two in which the row fits E4M3
//
// Settings: those of codes.cuh, GROUP (columns for each scale, or 0 for a whole row), SCALE_T, ZERO_POINTS and FACTORS.
#pragma once
#include "weights/codes.cuh"

// 1 if a dense weight is two arrays: rows r and r + 8 of a slab are then of a gate and of its up projection.
#ifndef TWO_WEIGHTS
#define TWO_WEIGHTS 0
#endif

DEVICE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

constexpr u32 STRIP = 64, CHUNK = 128;
constexpr bool DENSE = CODE_BITS == 16;  // it is then not packed, and the kernel just before may have written it

// Where a code is: its 32-bit word, and its first bit there.
struct CodePlace {
  u64 word;
  u32 bit;

  DEVICE CodePlace(u32 row, u32 column, u32 chunks) {
    if (CODE_BITS == 8) {
      word = u64(row) * chunks * (CHUNK / 4) + (column / 16 * 4 + column % 8 / 2);
      bit = column % 2 * 16 + column / 8 % 2 * 8;
    } else {
      const u64 tile = u64(row / 64) * chunks * 2 + column / 64;
      word = tile * 512 + (row / 16 % 4 * 128 + row % 8 * 16 + column % 8 / 2 * 4 + column / 16 % 4);
      bit = column % 2 * 16 + column / 8 % 2 * 8 + row / 8 % 2 * 4;
    }
  }
};

// The index of an element's scale and zero point.
DEVICE u64 group_place(u32 row, u32 column, u32 chunks) {
  constexpr u32 SPAN = GROUP ? GROUP : 1;
  const u64 record = GROUP ? u64(row / 64) * chunks * (CHUNK / SPAN) + column / SPAN : row / 64;
  return record * 64 + (row / 16 % 4 * 16 + row % 8 * 2 + row / 8 % 2);
}
