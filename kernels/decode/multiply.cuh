// The decode kernel's arithmetic. The weight is the A operand of mma.m16n8k16, and x is the n8 side.
#pragma once
#include "decode/tiling.cuh"
#include "gemm/fragments.cuh"

// Reads one warp's operands from the rings.
struct Operands {
  static constexpr bool ROW_MAJOR = CODE_BITS == 8;
  u32 x_rows[M_TILES], row_zeros[SLABS], lane;

  // Rows past M repeat the last one, so that nothing uninitialised is read.
  DEVICE void aim_at_x(u32 x_ring, u32 m) {
    UNROLL
    for (u32 t = 0; t < M_TILES; ++t) {
      const u32 row = min(t * 8 + lane % X_PERIOD, m - 1);
      x_rows[t] = x_ring + row * X_PITCH + (lane / 8 ^ row % X_PERIOD) * 16;
    }
  }

  // The B registers of steps `step` and `step + 1`.
  DEVICE void load_x(u32* b, u32 t, u32 x_slot, u32 step) const {
    const u32 swizzled = step * 2 % X_PERIOD * 16;
    load_matrices(b, shared_address((x_rows[t] ^ swizzled) + x_slot + (step * 32 - swizzled)));
  }

  // Refills `words` when a step needs it: four steps of 4-bit codes, two of 8-bit, or one of a dense weight.
  DEVICE void load_codes(u32* words, u32 s, u32 w_slot, u32 step) const {
    const u32 slab = s * SLAB_PIECES * PIECE;
    if (DENSE) {
      const u32 swizzled = lane % 16 * X_PITCH + (lane / 16 ^ lane % 8) * 16;
      load_matrices(words, shared_address(w_slot) + (swizzled ^ step * 32) + slab);
    } else if (ROW_MAJOR && step % 2 == 0) {
      const u32 swizzled = lane % 16 * CHUNK + (lane / 16 ^ lane % 8) * 16;
      load_matrices(words, shared_address(w_slot) + (swizzled ^ step * 16) + slab);
    } else if (!ROW_MAJOR && step % 4 == 0) {
      const uint4 four = shared_at<uint4>(w_slot + slab + step / 4 * PIECE + lane * 16);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
  }
};

// Register i of a step's A operand.
DEVICE u32 weight_pair(u32 word, u32 i, u32 minus_zero, u32 step, u32 lane) {
#ifdef CODE_TABLE
  // Permutes and shuffles run on different units, so taking turns is faster than either alone.
  if (step % 2) return Code::shuffled_pair(word, i, lane);
#endif
  return Code::pair(word, i, minus_zero);
}

// Adds one chunk. Scaling each group's float32 sum is cheaper than scaling the weights, and rounds nothing.
DEVICE void multiply_chunk(Sums& sums, const Operands& operands, u32 w_slot, u32 x_slot) {
  u32 words[SLABS][4], b[M_TILES][4];
  const u32 row = operands.lane / 4;
  UNROLL
  for (u32 group = 0; group < CHUNK / SPAN; ++group) {
    Sums unscaled = {};
    u32 minus_zero[SLABS][2];
    UNROLL
    for (u32 s = 0; s < SLABS; ++s) {
      const u32 at = w_slot + ZEROS_AT + (s * GROUPS + group) * 16 + row * 2;
      const u32 zeros = !ZERO_POINTS ? 0 : GROUP ? shared_at<u16>(at) : operands.row_zeros[s];
      UNROLL
      for (u32 half = 0; half < 2; ++half) minus_zero[s][half] = Code::minus_zero(zeros, half);
    }
    UNROLL
    for (u32 step = group * SPAN / 16; step < (group + 1) * SPAN / 16; ++step) {
      if (step % 2 == 0) {
        UNROLL
        for (u32 t = 0; t < M_TILES; ++t) operands.load_x(b[t], t, x_slot, step);
      }
      UNROLL
      for (u32 s = 0; s < SLABS; ++s) {
        operands.load_codes(words[s], s, w_slot, step);
        u32 a[4];
        UNROLL
        for (u32 i = 0; i < 4; ++i) {
          const u32 word = words[s][DENSE ? i : CODE_BITS == 4 ? step % 4 : step % 2 * 2 + i % 2];
          a[i] = weight_pair(word, i, minus_zero[s][i % 2], step, operands.lane);
        }
        UNROLL
        for (u32 t = 0; t < M_TILES; ++t) mma(GROUP ? unscaled[s][t] : sums[s][t], a, b[t] + step % 2 * 2);
      }
    }
    if (GROUP) {
      UNROLL
      for (u32 s = 0; s < SLABS; ++s) {
        const float2 scale =
            scale_pair(shared + w_slot + SCALES_AT + (s * GROUPS + group) * SCALE_RECORD + row * SCALE_RECORD / 8);
        UNROLL
        for (u32 t = 0; t < M_TILES; ++t) {
          UNROLL
          for (u32 i = 0; i < 4; ++i) sums[s][t][i] += unscaled[s][t][i] * (i < 2 ? scale.x : scale.y);
        }
      }
    }
  }
}
