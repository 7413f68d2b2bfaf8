// The decode kernel's norm. Each block works it out for itself, while its first weights are on their way.
//
// The normed rows are rounded to x's type, as rms_norm.cu leaves them. Scaling the finished sums instead would be a
// little cheaper, but x * gain can overflow or underflow where the normed value does not.
#pragma once
#include "common/norm.cuh"
#include "common/vector.cuh"
#include "decode/tiling.cuh"

#if FP16
using Element = __half;
#else
using Element = __nv_bfloat16;
#endif

template <class Gain> struct NormedRows {
  static constexpr u32 CHUNK_RUNS = CHUNK / RUN;
  static constexpr u32 BATCH = sizeof(Gain) > 2 || MAX_ROWS * 256 <= THREADS ? 2 : 4;  // runs in flight for a thread

  const u8 *x, *gain;
  u32 m, k, row_bytes;
  NormOptions options;

  // It may still be written by the previous kernel, which a prefetch into L2 does not mind.
  DEVICE void prefetch_gain() const {
    NO_UNROLL
    for (u32 at = threadIdx.x * 128; at < k * sizeof(Gain); at += THREADS * 128)
      asm volatile("prefetch.global.L2 [%0];" : : "l"(gain + at));
  }

  // Puts the chunks from `first_chunk` up to `last_chunk` in their slots. Columns past K become zeros.
  DEVICE void lay_out(u32 first_chunk, u32 last_chunk, u32 warp, u32 lane) const {
    const u32 row_warps = MAX_ROWS == 1 ? WARPS : max(1, WARPS / m);
    NO_UNROLL
    for (u32 first_row = 0; first_row < (MAX_ROWS == 1 ? 1 : m); first_row += WARPS / row_warps)
      lay_out_row(first_row + warp / row_warps, row_warps, first_chunk * CHUNK_RUNS, last_chunk * CHUNK_RUNS, warp,
                  lane);
    __syncthreads();
  }

  // By `row_warps` neighbouring warps, which take it in parts of BATCH runs for each thread. Most rows are one part,
  // which stays in registers.
  DEVICE void lay_out_row(u32 row, u32 row_warps, u32 first_run, u32 last_run, u32 warp, u32 lane) const {
    const bool exists = MAX_ROWS == 1 || row < m;
    const u32 threads = 32 * row_warps, thread = warp % row_warps * 32 + lane, part_runs = BATCH * threads;
    const u32 runs = exists ? k / RUN : 0;
    const char* start = reinterpret_cast<const char*>(x) + u64(row) * row_bytes;
    Vector<Element> values[BATCH];
    Vector<Gain> gains[BATCH];
    const auto load = [&](u32 part_start) {
      UNROLL
      for (u32 i = 0; i < BATCH; ++i) {
        values[i] = {}, gains[i] = {};
        if (const u32 run = part_start + i * threads + thread; run < runs) {
          values[i].read(start + run * sizeof(values[i]));
          gains[i].read(reinterpret_cast<const char*>(gain) + run * sizeof(gains[i]));
        }
      }
    };

    float squares = 0, wide[RUN], wide_gain[RUN];
    u32 part_start = 0;
    NO_UNROLL
    do {
      load(part_start);
      UNROLL
      for (u32 i = 0; i < BATCH; ++i) {
        if (part_start + i * threads >= runs) break;
        values[i].unpack(wide);
        UNROLL
        for (float value : wide) squares += value * value;
      }
    } while ((part_start += part_runs) < runs);
    squares = warp_sum(squares);
    if (row_warps > 1) {
      if (lane == 0) shared_at<float>(SQUARES_AT + 4 * warp) = squares;
      __syncthreads();
      const u32 other = warp / row_warps * row_warps + lane;
      squares = warp_sum(exists && lane < row_warps ? shared_at<float>(SQUARES_AT + 4 * other) : 0);
    }
    if (!exists) return;
    const RowFactor<float> factor(squares, k, options.eps,
                                  [&](u32 i) { return float(reinterpret_cast<const Element*>(start)[i]); });

    const bool is_one_part = last_run <= part_runs && runs <= part_runs;
    const float offset = options.offset;
    NO_UNROLL
    for (part_start = is_one_part ? 0 : first_run; part_start < last_run; part_start += part_runs) {
      if (!is_one_part) load(part_start);
      UNROLL
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 run = part_start + i * threads + thread;
        if (run < first_run || run >= last_run) continue;
        values[i].unpack(wide), gains[i].unpack(wide_gain);
        UNROLL
        for (u32 j = 0; j < RUN; ++j) wide[j] = factor.normed(wide[j], wide_gain[j], offset);
        Vector<Element> normed = {};
        if (run < runs) normed.pack(wide);
        const u32 slot = (run - first_run) / CHUNK_RUNS, piece = run % CHUNK_RUNS ^ row % X_PERIOD;
        shared_at<Vector<Element>>(NORMED_X_AT + slot * X_SLOT + row * X_PITCH + piece * 16) = normed;
      }
    }
  }
};
