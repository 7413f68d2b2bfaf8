// The product of outer.cuh on tensor cores, for 16-bit operands with aligned rows.
//
// A block takes one tile of the result after another, and a warp 16 of its rows. Every thread copies: a group starts
// at any row and b may be gathered, which rules TMA out. The copies run ahead across tiles, through a ring of STAGES
// slots. A slot has DEPTH rows of both operands, as swizzled boxes of 64 columns, which the tensor cores read
// transposed. Further settings: FP16, HAS_WGMMA, and VECTOR_STORES for an aligned 16-bit out that is only written.
#include "common/shared_memory.cuh"
#include "grouped_outer/outer.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 THREADS = 256, TILE_ROWS = 128, TILE_COLUMNS = 256, DEPTH = 32, BOX = 64, BOX_BYTES = DEPTH * BOX * 2;
constexpr u32 A_BOXES = TILE_ROWS / BOX, BOXES = A_BOXES + TILE_COLUMNS / BOX, SLOT_BYTES = BOXES * BOX_BYTES;
constexpr u32 AHEAD = STAGES - 2;  // the two other slots are being multiplied

using Sums = float[TILE_COLUMNS / 2];

DEVICE u32 place_in_box(u32 row, u32 run) { return row * BOX * 2 + (run ^ row % 8) * 16; }

struct Tile {
  u32 index = blockIdx.x;
  int row, column;
  Group group;

  DEVICE bool locate(const Arguments& args) {
    if (index >= args.tiles) return false;
    const u32 inside = index % u32(args.tiles_in_group), across = args.tiles_across;
    row = inside / across * TILE_ROWS, column = inside % across * TILE_COLUMNS;
    group.move_to(args, index / u32(args.tiles_in_group));
    return true;
  }
};

// A thread copies one run from each box of one row.
struct Loader {
  Tile tile;
  int row = 0, end = 0;
  u32 slot = 0;

  DEVICE void find_rows(const Arguments& args) {
    for (; tile.locate(args); tile.index += gridDim.x)
      if ((row = tile.group.start) < (end = tile.group.end)) return;
    row = end = 0;
  }

  DEVICE void copy_stage(const Arguments& args) {
    if (row < end) {
      const int own = row + threadIdx.x / 8, run = threadIdx.x % 8;
      const Matrix &a = args.matrix[A], &b = args.matrix[B];
      const char* const of_a = args.base[A] + min(own, end - 1) * a.row;
      const char* const of_b = args.base[B] + row_of_b(args, min(own, end - 1)) * b.row;
      if (sources_of(args) && own + 2 * DEPTH < end)
        asm volatile("prefetch.global.L1 [%0];" : : "l"(sources_of(args) + own + 2 * DEPTH));
      const u32 to = shared_address(slot * SLOT_BYTES + place_in_box(threadIdx.x / 8, run));
      UNROLL
      for (int box = 0; box < BOXES; ++box) {
        const bool is_a = box < A_BOXES;
        const int column = (is_a ? tile.row + box * BOX : tile.column + (box - A_BOXES) * BOX) + run * RUN;
        const bool exists = own < end && column < int(is_a ? a.columns : b.columns);
        copy_or_zero(to + box * BOX_BYTES, (is_a ? of_a : of_b) + (exists ? 2 * column : 0), exists);
      }
      if ((row += DEPTH) >= end) tile.index += gridDim.x, find_rows(args);
    }
    commit_copies();
    slot = slot + 1 == STAGES ? 0 : slot + 1;
  }
};

DEVICE void multiply(Sums& sums, u32 slot) {
  const u32 warp = threadIdx.x / 32, a = shared_address(slot * SLOT_BYTES + warp / 4 * BOX_BYTES);
  const u32 b = shared_address(slot * SLOT_BYTES + A_BOXES * BOX_BYTES);
#if HAS_WGMMA
  wgmma_fence();
  UNROLL
  for (u32 row = 0; row < DEPTH; row += 16)
    wgmma_transposed(sums, swizzled_boxes_at(a + row * BOX * 2, BOX_BYTES),
                     swizzled_boxes_at(b + row * BOX * 2, BOX_BYTES));
  wgmma_commit();
#else
  const u32 lane = threadIdx.x % 32;
  UNROLL
  for (u32 row = 0; row < DEPTH; row += 16) {
    u32 left[4], right[4];
    load_matrices_transposed(left, a + place_in_box(row + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
    UNROLL
    for (u32 run = 0; run < TILE_COLUMNS / RUN; run += 2) {
      load_matrices_transposed(right, b + run / 8 * BOX_BYTES + place_in_box(row + lane % 16, run % 8 + lane / 16));
      mma(sums + 4 * run, left, right), mma(sums + 4 * run + 4, left, right + 2);
    }
  }
#endif
}

// Four neighbouring lanes each hold a pair from each of four runs. Afterwards each holds one whole run.
DEVICE void trade_pairs(u32 (&words)[4]) {
  UNROLL
  for (u32 distance = 1; distance < 4; distance *= 2) {
    const bool upper = threadIdx.x & distance;
    UNROLL
    for (u32 low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const u32 traded = __shfl_xor_sync(~0u, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? traded : words[low], words[low + distance] = upper ? words[low + distance] : traded;
    }
  }
}

// sums[4j + 2h + e] is in row lane / 4 + 8h of the warp's, and in column 8j + 2 (lane % 4) + e.
DEVICE void store(const Sums& sums, const Arguments& args, const Tile& tile) {
  const Matrix& out = args.matrix[OUT];
  UNROLL
  for (u32 half = 0; half < 2; ++half) {
    const int row = tile.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    char* const line = result_at(args, tile.group.index, row, 0);
    UNROLL
    for (u32 first = 0; first < TILE_COLUMNS / RUN; first += 4) {
      const float* const own = sums + 4 * first + 2 * half;
      if constexpr (VECTOR_STORES) {
        u32 words[4];
        UNROLL
        for (u32 j = 0; j < 4; ++j) round_pair(reinterpret_cast<OUT_T*>(words + j), own[4 * j], own[4 * j + 1]);
        trade_pairs(words);
        const int column = tile.column + (first + threadIdx.x % 4) * RUN;
        if (row < int(out.rows) && column < int(out.columns))
          __stcs(reinterpret_cast<uint4*>(line + 2 * column), uint4{words[0], words[1], words[2], words[3]});
      } else {
        UNROLL
        for (u32 i = 0; i < 8; ++i)
          store_result(args, tile.group.index, row, tile.column + (first + i / 2) * RUN + threadIdx.x % 4 * 2 + i % 2,
                       own[i / 2 * 4 + i % 2]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) grouped_outer(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  Loader loader;
  loader.find_rows(args);
  NO_UNROLL
  for (u32 stage = 0; stage < AHEAD; ++stage) loader.copy_stage(args);
  u32 slot = 0;
  for (Tile tile; tile.locate(args); tile.index += gridDim.x) {
    Sums sums = {};
    if (HAS_WGMMA) pin<TILE_COLUMNS / 2>(sums);
    NO_UNROLL
    for (int row = tile.group.start; row < tile.group.end; row += DEPTH, slot = slot + 1 == STAGES ? 0 : slot + 1) {
      wait_for_copies<AHEAD - 1>();
      if constexpr (HAS_WGMMA) fence_before_tma();  // wgmma reads shared memory as TMA does
      __syncthreads();
      multiply(sums, slot);
      loader.copy_stage(args);
      if constexpr (HAS_WGMMA) wgmma_wait_for_all_but_last();
    }
    if constexpr (HAS_WGMMA) wgmma_wait_for<TILE_COLUMNS / 2>(sums);
    store(sums, args, tile);
  }
}
