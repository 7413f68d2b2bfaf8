// How the grouped wgmma kernel divides its shared memory. Settings beside those of the headers:
//   PIECE_ROWS    of a result, which pass through shared memory together
//   SHARED_BYTES  but for the table, as pycublaslt/routes/grouped/prefill.py works them out
#pragma once
#include "grouped/table.cuh"
#include "prefill/ring.cuh"

struct Maps {
  TensorMap weight, up_weight;  // stacks of 8-bit codes, or dense ones
};

constexpr u32 THREADS = 128 * (WARPGROUPS + 1);
constexpr u32 PIECE_BYTES = PIECE_ROWS * ROW_BYTES;
constexpr u32 RING_AT = WARPGROUPS * 2 * PIECE_BYTES;
constexpr u32 X_SCALE_BYTES = FP8 ? TILE_M * 4 : 0;  // for each slot; they come with a tile's last stage

static_assert(RING_AT + RING_BYTES + STAGES * X_SCALE_BYTES == SHARED_BYTES, "the host and the kernel must agree");
static_assert(PIECE_ROWS % 32 == 0, "a store of a warp has 32 rows");

using Work = GroupedWork<WARPGROUPS>;

DEVICE u32 stages_of(const Arguments& args) { return ceil_div(args.k, STAGE_K); }
DEVICE u32 x_scales_in(const Ring& ring) { return ring.base + RING_BYTES + ring.slot * X_SCALE_BYTES; }
