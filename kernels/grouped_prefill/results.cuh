// Takes a warpgroup's sums through the epilogue, a piece at a time. Settings:
//   STAGED     1 if the 16-bit results have rows of whole, aligned runs, and pass through shared memory
//   SCATTERED  1 if the result's columns are in the order of the weight's column section
#pragma once
#include "grouped_prefill/work.cuh"

constexpr u32 PIECE_SUMS = PIECE_ROWS / 2;
using Piece = float[PIECE_SUMS];

// In a piece, where sum i belongs.
DEVICE u32 row_of(u32 i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
DEVICE u32 column_of(u32 i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }

// A warpgroup's two buffers take turns, so that one barrier for each piece is enough.
struct Results {
  u32 buffer, warpgroup;
  u32 row, rows, strip;  // of the piece; `rows` counts to the tile's end

  DEVICE explicit Results(u32 warpgroup) : buffer(warpgroup * 2 * PIECE_BYTES), warpgroup(warpgroup) {}

  // If HALVED, only the sums of each slab's first 8 columns are results. A row has RUNS runs, which are swizzled.
  template <class T, bool HALVED> DEVICE void stage(const Arguments& args, Operand operand, const Piece& values) {
    constexpr u32 RUNS = HALVED ? 4 : 8, STORED_ROWS = HALVED ? 32 : 16;
    const auto at = [&](u32 row, u32 run) { return buffer + (row * RUNS + (run ^ row / (8 / RUNS) % RUNS)) * 16; };
    const u32 thread = threadIdx.x % 128, warp = thread / 32, lane = thread % 32;
    const u32 to = shared_address(HALVED ? at(lane, warp) : at(lane / 16 * 8 + lane % 8, warp * 2 + lane / 8 % 2));
    UNROLL
    for (u32 first = 0; first < PIECE_ROWS; first += STORED_ROWS) {
      T eight[8];
      u32 words[4];
      UNROLL
      for (u32 i = 0; i < 8; i += 2)
        round_pair(eight + i, values[first / 2 + (i << HALVED)], values[first / 2 + (i << HALVED) + 1]);
      memcpy(words, eight, sizeof(words));
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(to + first * RUNS * 16), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    }
    asm volatile("bar.sync %0, 128;" : : "r"(warpgroup + 1) : "memory");
    const i64 pitch = args.steps.row[operand];
    const u32 own = thread / RUNS, column = (strip * RUNS + thread % RUNS) * RUN;
    char* const out = args.pointers.of[operand] + (row + own) * pitch + column * sizeof(T);
    UNROLL
    for (u32 first = 0; first < PIECE_ROWS; first += 128 / RUNS) {
      const uint4 run = shared_at<uint4>(at(own, thread % RUNS) + first * RUNS * 16);
      if (own + first < rows && column < u32(args.n) >> HALVED) *reinterpret_cast<uint4*>(out + first * pitch) = run;
    }
    buffer ^= PIECE_BYTES;
  }

  template <class T, bool HALVED>
  DEVICE void emit(const Arguments& args, Operand operand, u32 group, const Piece& values) {
    if constexpr (STAGED && sizeof(T) == 2) {
      stage<T, HALVED>(args, operand, values);
    } else if constexpr (present<T>) {
      UNROLL
      for (u32 half = 0; half < 2 - HALVED; ++half) {
        u32 column = strip * STRIP + column_of(2 * half);
        if (column >= args.n) continue;
        if (SCATTERED) column = section_of<u32>(args, COLUMN_SECTION, group)[column];
        char* const out = args.epilogue().at<T>(operand, row + row_of(0), HALVED ? result_column(column) : column);
        UNROLL
        for (u32 i = 2 * half; i < PIECE_SUMS; i += i % 2 ? 3 : 1)
          if (row_of(i) < rows)
            write_element(out + (i / 4 * 8 + i % 2) * args.steps.row[operand], round_to<T>(values[i]));
      }
    }
  }

  DEVICE void activate_piece(const Arguments& args, Piece& z) const {
    UNROLL
    for (u32 i = 0; i < PIECE_SUMS; ++i) {
      const auto side = args.epilogue().side(row + row_of(i), strip * STRIP + column_of(i), row_of(i) < rows);
      if (!GATED || i % 4 < 2) z[i] = with_side(ACTIVATION, before_side(ACTIVATION, z[i], z[i ^ 2]), side.value());
    }
  }

  DEVICE void store(const Arguments& args, const Work& work, const Column (&columns)[2], const Sums& sums) {
    const float multiplier = WEIGHT_GAIN * float(args.alpha);
    strip = work.strip + warpgroup;
    UNROLL
    for (u32 first = 0; first < TILE_M; first += PIECE_ROWS) {
      if (first >= work.rows) break;
      row = work.row + first, rows = work.rows - first;
      Piece z = {};
      UNROLL
      for (u32 i = 0; i < PIECE_SUMS; ++i)
        if (first / 2 + i < TILE_M / 2) z[i] = columns[i / 2 % 2].z(sums[first / 2 + i], multiplier);
      emit<SECOND_T, false>(args, SECOND_RESULT, work.group, z);
      activate_piece(args, z);
      emit<OUT_T, GATED>(args, OUT, work.group, z);
    }
  }
};
