// How the mma.sync prefill kernels divide a tile and their shared memory.
//
// A tile is TILE_M rows of x by some strips of the weight. Each of a block's WARPS warps takes all those rows, in bands
// of 8, and SLABS slabs, so no code is converted twice. Settings beside those of the headers:
//   STAGES        slots in the ring, each with 64 columns of x and of the strips
//   RESIDENT      blocks that must fit one multiprocessor, which caps the registers
//   SHARED_BYTES  as pycublaslt/routes/mma/tilings.py works them out
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/strips.cuh"

constexpr u32 THREADS = 32 * WARPS, STRIPS = WARPS * SLABS / 4, BANDS = TILE_M / 8;

// A slot has x, swizzled as a dense weight is, then each strip's codes, then each strip's records.
constexpr u32 CODES_AT = TILE_M * ROW_BYTES, RECORDS_AT = CODES_AT + STRIPS * CODE_BYTES;
constexpr u32 RECORD_BYTES = SCALE_BYTES + ZERO_BYTES;
constexpr u32 SLOT_BYTES = ceil_div(RECORDS_AT + STRIPS * RECORD_BYTES, 128) * 128;

static_assert(STAGES * SLOT_BYTES == SHARED_BYTES, "the host and the kernel must agree");
static_assert(STAGE_K == 64 && !FP8 && STAGES >= 3);
static_assert(THREADS % 128 == 0 && 4 % SLABS == 0 && TILE_M % 16 == 0 && ROW_STEP % 16 == 0);

// Sum i of a slab and band is in row 2 * (lane % 4) + i % 2 of the band, and in column lane / 4 + i / 2 * 8 of the
// slab.
using Sums = float[SLABS][BANDS][4];

// Where a warp is in its tile.
struct Warp {
  u32 index, lane, slab;

  // The broadcast tells the compiler that all that follows from the index is uniform.
  DEVICE Warp() : index(__shfl_sync(~0u, threadIdx.x / 32, 0)), lane(threadIdx.x % 32), slab(index * SLABS) {}
};

// Some stages of a tile. Without groups, `group` is 0.
struct Job {
  u32 group, row, rows, strip, first_stage, stages;
};

// The product's operands, as one job sees them.
struct Factors {
  const char* x;
  const u8 *codes, *up_codes, *scales, *zeros;
  const float* factors;
  u32 x_row_bytes, dense_row_bytes, n, k;
};
