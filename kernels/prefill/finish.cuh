// Takes a warpgroup's sums through the cluster's reduction and the epilogue.
#pragma once
#include "prefill/tiling.cuh"

constexpr u32 OWNED_SUMS = OWNED_ROWS / 2;

// Each block pushes the others their rows, thread to same thread, and adds what it gets in a fixed order. The result is
// the front of `sums`. A block receives everything before it exits, so the cluster needs no closing barrier.
DEVICE void reduce(Sums& sums, u32 rank, u32 warpgroup) {
  constexpr u32 SUM_STRIDE = 128 * 4;
  const u32 inbox = INBOX_AT + warpgroup * (SPLIT - 1) * PARTIAL_BYTES + threadIdx.x % 128 * 16;
  UNROLL
  for (u32 owner = 0; owner < SPLIT; ++owner) {
    const float* part = sums + owner * OWNED_SUMS;
    const u32 to = shared_address(inbox + (rank - (rank > owner)) * PARTIAL_BYTES);
    if (owner == rank) {
      UNROLL
      for (u32 i = 0; i < OWNED_SUMS; ++i) sums[i] = part[i];
    } else {
      UNROLL
      for (u32 i = 0; i < OWNED_SUMS; i += 4)
        push_to_block(owner, to + i * SUM_STRIDE, {part[i], part[i + 1], part[i + 2], part[i + 3]},
                      inbox_full(warpgroup));
    }
  }
  barrier_wait<FROM_CLUSTER>(inbox_full(warpgroup), 0);
  UNROLL
  for (u32 i = 0; i != (SPLIT - 1) * OWNED_SUMS; i += 4) {
    const float4 quad = shared_at<float4>(inbox + i * SUM_STRIDE);
    float* own = sums + i % OWNED_SUMS;
    own[0] += quad.x, own[1] += quad.y, own[2] += quad.z, own[3] += quad.w;
  }
}

// In a strip, where sum i belongs.
DEVICE u32 row_of(u32 i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
DEVICE u32 column_of(u32 i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE bool is_result(u32 i) { return !GATED || i % 4 < 2; }  // the others are up projections

// Transposing accesses turn a warp's 16 weight rows by 8 rows of x into 8 rows of a result, swizzled as its map
// expects.
struct Staging {
  u32 first;

  DEVICE Staging(u32 buffers, u32 warpgroup) {
    const u32 thread = threadIdx.x % 128, row = thread % 8, piece = thread / 32 * 2 + thread / 8 % 2;
    first = shared_address(buffers + warpgroup * OUT_BYTES + row * ROW_BYTES + (piece ^ row) * 16);
  }

  // What belongs with the sums from i to i + 3.
  DEVICE void load(u32 i, float (&values)[4]) const {
    u32 words[2];
    OUT_T four[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(first + 2 * i * ROW_BYTES)
                 : "memory");
    memcpy(four, words, sizeof(words));
    UNROLL
    for (u32 j = 0; j < 4; ++j) values[j] = float(four[j]);
  }

  DEVICE void store(u32 i, const float* values) const {
    u32 words[2];
    OUT_T four[4];
    UNROLL
    for (u32 j = 0; j < 4; j += 2) round_pair(four + j, values[j], values[j + 1]);
    memcpy(words, four, sizeof(words));
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :
                 : "r"(first + 2 * i * ROW_BYTES), "r"(words[0]), "r"(words[1])
                 : "memory");
  }

  DEVICE void store_all(const Sums& sums) const {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; i += 4) store(i, sums + i);
  }
};

DEVICE void activate_all(Sums& sums, const Arguments& args, const Work& work, u32 warpgroup) {
  if (FP8 && args.x_scales) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; i += 4) {
      const u32 row = work.owned_row() + row_of(i);
      const float2 scales = row < args.m ? *reinterpret_cast<const float2*>(args.x_scales + row) : float2{};
      UNROLL
      for (u32 j = 0; j < 4; ++j) sums[i + j] *= j % 2 ? scales.y : scales.x;
    }
  }
  UNROLL
  for (u32 i = 0; i < OWNED_SUMS; ++i) {
    const float2 column = shared_at<float2>(COLUMNS_AT + (warpgroup * STRIP + column_of(i)) * 8);
    sums[i] = sums[i] * column.x + column.y;
  }
  if (SECOND && SIDE == RESIDUAL) Staging(SECOND_AT, warpgroup).store_all(sums);
  // The branch is always taken. Without it, ptxas mixes this with the code around it, and spills.
  if (SIDE == RESIDUAL && (ACTIVATION != IDENTITY || GATED) && args.m) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; ++i)
      if (is_result(i)) sums[i] = before_side(ACTIVATION, sums[i], sums[i ^ 2]);
  }
}

// Over the block's rows, of which those past M hold anything. Four neighbouring lanes share two columns.
DEVICE void store_column_sums(const Sums& sums, const Arguments& args, const Work& work, u32 warpgroup) {
  const int rows_left = args.m - work.owned_row() - row_of(0);
  float totals[2] = {};
  UNROLL
  for (u32 i = 0; i < OWNED_SUMS; ++i)
    if (int(i / 4 * 8 + i % 2) < rows_left) totals[i / 2 % 2] += sums[i];
  UNROLL
  for (u32 half = 0; half < 2; ++half) {
    totals[half] += __shfl_xor_sync(~0u, totals[half], 1);
    totals[half] += __shfl_xor_sync(~0u, totals[half], 2);
    const u32 column = work.strip_of(warpgroup) * STRIP + column_of(2 * half);
    if (threadIdx.x % 4 == 0 && column < args.n)
      args.column_sums[u64(work.owned_row() / OWNED_ROWS) * args.n + column] = totals[half];
  }
}

// The side input has arrived where the results replace it.
DEVICE void stage_results(Sums& sums, const Arguments& args, const Work& work, u32 warpgroup) {
  const Staging results(0, warpgroup), second(SECOND_AT, warpgroup);
  if (args.pointers.of[SIDE_INPUT]) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; i += 4) {
      float side[4];
      results.load(i, side);
      UNROLL
      for (u32 j = 0; j < 4; ++j) {
        sums[i + j] = with_side(ACTIVATION, sums[i + j], side[j]);
        side[j] = activate(ACTIVATION, side[j]);
      }
      if (SECOND && SIDE == SAVED) second.store(i, side);
    }
  }
  results.store_all(sums);
  if (SIDE == SAVED && args.column_sums) store_column_sums(sums, args, work, warpgroup);
}

// A warp has 8 columns of the result here, and a strip's row 64 bytes, whose swizzle changes with every second row.
DEVICE void stage_gated_results(const Sums& sums, u32 warpgroup) {
  const u32 thread = threadIdx.x % 128, row = thread % 8, piece = thread / 32;
  const u32 first = shared_address(warpgroup * OUT_BYTES + row * ROW_BYTES / 2 + (piece ^ row / 2) * 16);
  UNROLL
  for (u32 i = 0; i < OWNED_SUMS; i += 4) {
    OUT_T two[2];
    u32 word;
    round_pair(two, sums[i], sums[i + 1]);
    memcpy(&word, two, sizeof(word));
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};"
                 :
                 : "r"(first + i * ROW_BYTES), "r"(word)
                 : "memory");
  }
}

// For a float32 result, or rows that TMA cannot address.
DEVICE void store_directly(const Sums& sums, const Arguments& args, const Work& work, u32 warpgroup) {
  constexpr u32 TOGETHER =
      OWNED_SUMS % 8 ? 4 : 8;  // loads in flight; out may be the residual, so none can pass a store
  UNROLL
  for (u32 first = 0; first < OWNED_SUMS; first += TOGETHER) {
    Loaded<SIDE_T> sides[TOGETHER];
    UNROLL
    for (u32 pass = 0; pass < 2; ++pass) {
      UNROLL
      for (u32 i = 0; i < TOGETHER; ++i) {
        const u32 row = work.owned_row() + row_of(first + i), column = work.strip_of(warpgroup) * STRIP + column_of(i);
        const bool exists = is_result(i) && row < args.m && column < args.n;
        if (pass == 0) sides[i] = args.epilogue().side(row, column, exists);
        else if (exists)
          args.epilogue().store<OUT_T>(OUT, row, result_column(column),
                                       with_side(ACTIVATION, sums[first + i], sides[i].value()));
      }
    }
  }
}
