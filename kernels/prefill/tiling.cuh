// How the prefill kernel divides its work and its shared memory.
//
// A tile is TILE_M rows of x by up to WARPGROUPS strips of the weight, one for each warpgroup of consumers. A cluster
// of SPLIT blocks divides a tile's K; without that, a block takes one tile after another. Settings beside ring.cuh's:
//   TEAMS         2 for ping-pong: two sets of WARPGROUPS take the block's tiles in turns, so that one's epilogue runs
//                 while the other multiplies. SPLIT is then 1
//   STAGED        1 if out and the side input have maps, and pass through shared memory
//   STORED_ROWS   in a box of a staged result
//   ACTIVATION    a constant here, since unrolling the epilogue for every one would be most of the compile time
//   SHARED_BYTES  as pycublaslt/routes/prefill/tilings.py works them out
#pragma once
#include "gemm/epilogue.cuh"
#include "prefill/ring.cuh"

struct Arguments {
  const float* x_scales;  // or null; aligned, and readable up to an even count
  const u8 *codes, *scales, *zeros;
  const float *factors, *units;
  float* column_sums;  // or null; with SAVED and STAGED, a row of N for each OWNED_ROWS rows of out
  EpiloguePointers pointers;
  double alpha, beta;
  u32 m, n, chunks;
  u32 row_tiles, column_tiles;
  u32 fewest_strips, wide_tiles;  // the first wide_tiles column tiles have one strip more than the rest
  u32 padding;
  EpilogueSteps steps;

  DEVICE Epilogue epilogue() const { return {pointers, steps, n}; }
};

struct Maps {
  TensorMap x;
  // For the last row tile, with a box that ends at M, because TMA's zero fill is slow. The rest of that
  // tile is stale shared memory, which reaches only the rows of the result past M.
  TensorMap x_tail;
  TensorMap codes;  // 8-bit ones, or a dense weight
  TensorMap side, out, second;
};

// A second result is always staged. It is the pre-activation or, with a SAVED one, the activation of that.
constexpr bool SECOND = present<SECOND_T>;
constexpr u32 CONSUMERS = TEAMS * WARPGROUPS, THREADS = 128 * (CONSUMERS + 1);
constexpr u32 EPILOGUE_WARPS = 3 / TEAMS;  // for each team, from the last warpgroup, whose first warp is the producer
constexpr u32 EPILOGUE_THREADS = 32 * EPILOGUE_WARPS;
constexpr u32 BAND_ROWS = 1024;             // of x, which stay in L2 while the weight streams by
constexpr u32 OWNED_ROWS = TILE_M / SPLIT;  // of the tile, which this block finishes
constexpr u32 OUT_BYTES = OWNED_ROWS * ROW_BYTES;
constexpr u32 PARTIAL_BYTES = OWNED_ROWS * STRIP * 4;  // a strip's sums, from one block to another

// The results' buffers are swizzled, and each starts on 1024 bytes.
constexpr u32 SECOND_AT = CONSUMERS * OUT_BYTES, RING_AT = (1 + SECOND) * SECOND_AT;
constexpr u32 INBOX_AT = RING_AT + RING_BYTES;
constexpr u32 COLUMNS_AT = INBOX_AT + WARPGROUPS * (SPLIT - 1) * PARTIAL_BYTES;  // each column's multiplier and bias
constexpr u32 BARRIERS_AT = COLUMNS_AT + CONSUMERS * STRIP * 8;

static_assert(BARRIERS_AT + 16 * TEAMS + 8 * CONSUMERS == SHARED_BYTES, "the host and the kernel must agree");
static_assert(OWNED_ROWS % 8 == 0, "the swizzle repeats every 8 rows");

// Every role walks the tiles in the same order: down a band of rows, then across it.
struct Work {
  u32 index, rank, first_stage, last_stage;
  u32 row = 0, strip = 0, strips = 0;

  DEVICE explicit Work(const Arguments& args) : index(blockIdx.x / SPLIT), rank(blockIdx.x % SPLIT) {
    first_stage = args.chunks * (CHUNK / STAGE_K) * rank / SPLIT;
    last_stage = args.chunks * (CHUNK / STAGE_K) * (rank + 1) / SPLIT;
  }

  DEVICE bool remains(const Arguments& args) const { return index < args.row_tiles * args.column_tiles; }
  DEVICE bool is_last(const Arguments& args) const {
    return index + gridDim.x / SPLIT >= args.row_tiles * args.column_tiles;
  }
  DEVICE void advance(const Arguments& args, u32 tiles = 1) { index += tiles * (gridDim.x / SPLIT), locate(args); }
  DEVICE u32 strip_of(u32 warpgroup) const { return strip + (TEAMS > 1 ? warpgroup % WARPGROUPS : warpgroup); }
  DEVICE u32 owned_row() const { return row + rank * OWNED_ROWS; }

  DEVICE void locate(const Arguments& args) {
    if (!remains(args)) return;
    constexpr u32 BAND = ceil_div(BAND_ROWS, TILE_M);
    const u32 band = index / (BAND * args.column_tiles), inside = index % (BAND * args.column_tiles);
    const u32 height = min(BAND, args.row_tiles - band * BAND), column = inside / height;
    row = (band * BAND + inside % height) * TILE_M;
    strip = column * args.fewest_strips + min(column, args.wide_tiles);
    strips = args.fewest_strips + (column < args.wide_tiles);
  }
};

// These two alternate, once for each tile: the epilogue warps have laid out the epilogue's inputs, and the consumers
// its results.
DEVICE u32 inputs_ready(u32 team) { return shared_address(BARRIERS_AT) + 16 * team; }
DEVICE u32 results_ready(u32 team) { return inputs_ready(team) + 8; }
DEVICE u32 inbox_full(u32 warpgroup) { return inputs_ready(TEAMS) + 8 * warpgroup; }
// The other team has reached its tile's last stage. It takes an inbox's barrier, since teams have none.
DEVICE u32 turn_has_come(u32 team) { return inbox_full(team); }

DEVICE void init_barriers() {
  Ring{shared_address(RING_AT)}.init_barriers(1);
  UNROLL
  for (u32 team = 0; team < TEAMS; ++team) {
    barrier_init(inputs_ready(team), EPILOGUE_WARPS);
    barrier_init(results_ready(team), 4 * WARPGROUPS);
    if (TEAMS > 1) barrier_init(turn_has_come(team), 4 * WARPGROUPS);
  }
  if (SPLIT > 1) {
    UNROLL
    for (u32 warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup) {
      barrier_init(inbox_full(warpgroup), 1);
      barrier_expect(inbox_full(warpgroup), (SPLIT - 1) * PARTIAL_BYTES);
    }
  }
  publish_barriers();
}
