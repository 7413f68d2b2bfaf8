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
  // The branch is always taken. Without it, ptxas mixes this with the code around it, and spills.
  if (ACTIVATION != IDENTITY && args.m) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; ++i)
      if (is_result(i)) sums[i] = activate(ACTIVATION, sums[i]);
  }
  if (GATED) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; i += 4) sums[i] *= sums[i + 2], sums[i + 1] *= sums[i + 3];
  }
}

// Transposing accesses turn a warp's 16 weight rows by 8 rows of x into 8 rows of the result, swizzled as its map
// expects.
DEVICE void stage_results(Sums& sums, const Arguments& args, u32 warpgroup) {
  const u32 thread = threadIdx.x % 128, row = thread % 8, piece = thread / 32 * 2 + thread / 8 % 2;
  const u32 first = shared_address(warpgroup * OUT_BYTES + row * ROW_BYTES + (piece ^ row) * 16);
  u32 words[2];
  RESULT_T four[4];
  if (args.pointers.residual) {
    UNROLL
    for (u32 i = 0; i < OWNED_SUMS; i += 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                   : "=r"(words[0]), "=r"(words[1])
                   : "r"(first + 2 * i * ROW_BYTES)
                   : "memory");
      memcpy(four, words, sizeof(four));
      UNROLL
      for (u32 j = 0; j < 4; ++j) sums[i + j] += float(four[j]);
    }
  }
  UNROLL
  for (u32 i = 0; i < OWNED_SUMS; i += 4) {
    UNROLL
    for (u32 j = 0; j < 4; j += 2) round_pair(four + j, sums[i + j], sums[i + j + 1]);
    memcpy(words, four, sizeof(four));
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 :
                 : "r"(first + 2 * i * ROW_BYTES), "r"(words[0]), "r"(words[1])
                 : "memory");
  }
}

// A warp has 8 columns of the result here, and a strip's row 64 bytes, whose swizzle changes with every second row.
DEVICE void stage_gated_results(const Sums& sums, u32 warpgroup) {
  const u32 thread = threadIdx.x % 128, row = thread % 8, piece = thread / 32;
  const u32 first = shared_address(warpgroup * OUT_BYTES + row * ROW_BYTES / 2 + (piece ^ row / 2) * 16);
  UNROLL
  for (u32 i = 0; i < OWNED_SUMS; i += 4) {
    RESULT_T two[2];
    u32 word;
    round_pair(two, sums[i], sums[i + 1]);
    memcpy(&word, two, sizeof(two));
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
    u16 residuals[TOGETHER];
    UNROLL
    for (u32 pass = 0; pass < 2; ++pass) {
      UNROLL
      for (u32 i = 0; i < TOGETHER; ++i) {
        const u32 row = work.owned_row() + row_of(first + i), column = (work.strip + warpgroup) * STRIP + column_of(i);
        const bool exists = is_result(i) && row < args.m && column < args.n;
        if (pass == 0) residuals[i] = load_residual(args.pointers, args.options, row, column, exists);
        else if (exists) store_result(args.pointers, args.options, row, column, sums[first + i], residuals[i]);
      }
    }
  }
}
