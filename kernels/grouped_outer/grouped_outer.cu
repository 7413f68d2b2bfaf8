// The product of outer.cuh on tensor cores, for 16-bit operands with aligned rows.
//
// A block takes one tile of the result after another, and each of its first eight warps 16 of a tile's rows. A group
// starts at any row and b may be gathered, so threads copy the operands, and not TMA. With HAS_WGMMA a further
// warpgroup does, and otherwise the same warps. The copies run ahead across tiles, through a ring of STAGES slots. A
// slot has DEPTH rows of both operands, as swizzled boxes of 64 columns, which the tensor cores read transposed.
// Further settings: FP16, and VECTOR_STORES for an aligned 16-bit out that is only written.
#include "common/shared_memory.cuh"
#include "grouped_outer/outer.cuh"
#include "ptx/barriers.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 CONSUMERS = 256, LOADERS = HAS_WGMMA ? 128 : 256, THREADS = CONSUMERS + HAS_WGMMA * LOADERS;
constexpr u32 TILE_ROWS = 128, TILE_COLUMNS = 256, DEPTH = 32, BOX = 64, BOX_BYTES = DEPTH * BOX * 2;
constexpr u32 A_BOXES = TILE_ROWS / BOX, BOXES = A_BOXES + TILE_COLUMNS / BOX, SLOT_BYTES = BOXES * BOX_BYTES;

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

struct Slot {
  u32 index = 0, parity = 0;

  DEVICE u32 box(u32 box) const { return shared_address(index * SLOT_BYTES + box * BOX_BYTES); }
  DEVICE u32 full() const { return shared_address(STAGES * SLOT_BYTES + 16 * index); }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

// Eight threads copy a row, each one run from every box.
struct Loader {
  static constexpr int ROWS_AT_ONCE = LOADERS / 8;
  Tile tile;
  Slot slot;
  int row = 0, end = 0;

  DEVICE void find_rows(const Arguments& args) {
    for (; tile.locate(args); tile.index += gridDim.x)
      if ((row = tile.group.start) < (end = tile.group.end)) return;
    row = end = 0;
  }

  DEVICE void copy_stage(const Arguments& args) {
    const Matrix &a = args.matrix[A], &b = args.matrix[B];
    const int first = threadIdx.x % LOADERS / 8, run = threadIdx.x % 8;
    if (sources_of(args) && row + 3 * DEPTH < end)
      asm volatile("prefetch.global.L1 [%0];" : : "l"(sources_of(args) + row + 3 * DEPTH));
    int sources[DEPTH / ROWS_AT_ONCE];
    UNROLL
    for (int i = 0; i < DEPTH / ROWS_AT_ONCE; ++i)
      sources[i] = row_of_b(args, min(row + first + i * ROWS_AT_ONCE, end - 1));
    UNROLL
    for (int i = 0; i < DEPTH / ROWS_AT_ONCE; ++i) {
      const int line = first + i * ROWS_AT_ONCE;
      const char *of_a = args.base[A] + min(row + line, end - 1) * a.row, *of_b = args.base[B] + sources[i] * b.row;
      UNROLL
      for (int box = 0; box < BOXES; ++box) {
        const bool is_a = box < A_BOXES;
        const int column = (is_a ? tile.row + box * BOX : tile.column + (box - A_BOXES) * BOX) + run * RUN;
        const bool exists = row + line < end && column < int(is_a ? a.columns : b.columns);
        copy_or_zero(slot.box(box) + place_in_box(line, run), (is_a ? of_a : of_b) + (exists ? 2 * column : 0), exists);
      }
    }
    if ((row += DEPTH) >= end) tile.index += gridDim.x, find_rows(args);
  }
};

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

#if HAS_WGMMA
DEVICE void multiply(Sums& sums, const Group& group, Slot& slot) {
  u32 previous = 0;
  pin<TILE_COLUMNS / 2>(sums);
  NO_UNROLL
  for (int first = group.start; first < group.end; first += DEPTH, slot.advance()) {
    barrier_wait(slot.full(), slot.parity);
    fence_before_tma();  // wgmma reads as TMA does, and ordinary copies wrote the operands
    const u64 a = swizzled_boxes_at(slot.box(threadIdx.x / 128), BOX_BYTES),
              b = swizzled_boxes_at(slot.box(A_BOXES), BOX_BYTES);
    wgmma_fence();
    UNROLL
    for (u32 row = 0; row < DEPTH; row += 16) wgmma_transposed(sums, a + row * BOX / 8, b + row * BOX / 8);
    wgmma_commit();
    wgmma_wait_for_all_but_last();
    if (previous) barrier_arrive_warp(previous);
    previous = slot.empty();
  }
  wgmma_wait_for<TILE_COLUMNS / 2>(sums);
  if (previous) barrier_arrive_warp(previous);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) grouped_outer(const __grid_constant__ Arguments args) {
  if (threadIdx.x < STAGES)
    barrier_init(Slot{threadIdx.x}.full(), LOADERS), barrier_init(Slot{threadIdx.x}.empty(), CONSUMERS / 32);
  __syncthreads();
  wait_for_previous_kernel();
  if (__shfl_sync(~0u, threadIdx.x, 0) >= CONSUMERS) {
    Loader loader;
    for (loader.find_rows(args); loader.row < loader.end; loader.slot.advance()) {
      barrier_wait(loader.slot.empty(), loader.slot.parity ^ 1);  // passes at once on the first lap
      loader.copy_stage(args);
      barrier_arrive_after_copies(loader.slot.full());
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    return;
  }
  Slot slot;
  for (Tile tile; tile.locate(args); tile.index += gridDim.x) {
    Sums sums = {};
    multiply(sums, tile.group, slot);
    store(sums, args, tile);
  }
}
#else
DEVICE void multiply(Sums& sums, const Slot& slot) {
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL
  for (u32 row = 0; row < DEPTH; row += 16) {
    u32 left[4], right[4];
    load_matrices_transposed(
        left, slot.box(warp / 4) + place_in_box(row + lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2));
    UNROLL
    for (u32 run = 0; run < TILE_COLUMNS / RUN; run += 2) {
      load_matrices_transposed(right, slot.box(A_BOXES + run / 8) + place_in_box(row + lane % 16, run % 8 + lane / 16));
      mma(sums + 4 * run, left, right), mma(sums + 4 * run + 4, left, right + 2);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) grouped_outer(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  Loader loader;
  const auto load = [&] {
    if (loader.row < loader.end) loader.copy_stage(args);
    commit_copies(), loader.slot.advance();
  };
  loader.find_rows(args);
  NO_UNROLL
  for (u32 stage = 1; stage < STAGES; ++stage) load();
  Slot slot;
  for (Tile tile; tile.locate(args); tile.index += gridDim.x) {
    Sums sums = {};
    NO_UNROLL
    for (int row = tile.group.start; row < tile.group.end; row += DEPTH, slot.advance()) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      load();
      multiply(sums, slot);
    }
    store(sums, args, tile);
  }
}
#endif
