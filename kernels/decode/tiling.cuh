// How the decode kernel divides its work and its shared memory.
//
// A warp multiplies SLABS slabs, which it copies into a ring of its own. A team is WARPS_N warps that take the same
// chunks and share one ring of x. A block's TEAMS teams take chunks in turn, and meet only for the final sum. A
// cluster of SPLIT blocks divides K again. Further settings:
//   MAX_ROWS      of x
//   DEPTH         chunks in flight for each warp
//   EARLY         how many of those are requested before the previous kernel has finished; of a dense weight, into L2
//   MIN_BLOCKS    that must fit one multiprocessor, which caps the registers
//   PORTABLE      1 does without clusters and PDL
//   GAIN_T        the type of a norm's gain, or Absent. With a norm, the block's part of x replaces x's rings
//   SHARED_BYTES  but for that part, as pycublaslt/routes/decode/tilings.py works them out
#pragma once
#include "common/shared_memory.cuh"
#include "weights/packed_weight.cuh"

// Where a block adds up so many products, each has its share of the teams.
#ifndef PRODUCTS
#define PRODUCTS 1
#endif

constexpr u32 CHUNK_STRIDE = TEAMS / PRODUCTS;
constexpr bool NORMED = present<GAIN_T>;
constexpr u32 WARPS = TEAMS * WARPS_N, THREADS = WARPS * 32;
constexpr u32 M_TILES = ceil_div(MAX_ROWS, 8);
constexpr u32 SPAN = GROUP ? GROUP : CHUNK;
constexpr u32 GROUPS = GROUP ? CHUNK / SPAN : 0;  // scales for each row and chunk
constexpr u32 PIECE = 32 * 16;                    // bytes in one warp-wide copy
constexpr u32 SLAB_PIECES = CODE_BITS / 2;        // in a chunk
constexpr u32 SCALE_RECORD = 16 * sizeof(SCALE_T);

// One slot of a warp's ring: codes [SLABS][SLAB_PIECES], then scales and zeros [SLABS][GROUPS].
constexpr u32 SCALES_AT = SLABS * SLAB_PIECES * PIECE;
constexpr u32 ZEROS_AT = SCALES_AT + SLABS * GROUPS * SCALE_RECORD;
constexpr u32 W_SLOT = ceil_div(ZEROS_AT + ZERO_POINTS * SLABS * GROUPS * 16, 128) * 128;
// Piece p of x's row r, of 16 bytes, is at p ^ r % X_PERIOD, which spreads a load's rows over all banks. Padded rows
// would too, but copies into them are slower.
constexpr u32 X_PITCH = CHUNK * 2, X_PERIOD = MAX_ROWS > 1 ? 8 : 1;
constexpr u32 X_SLOT = MAX_ROWS > 1 || NORMED ? MAX_ROWS * X_PITCH : 384;  // 256 lets in a block more, which is slower
constexpr u32 SLOTS = DEPTH + 1;
constexpr u32 W_RING = SLOTS * W_SLOT;

// A quad is one lane's accumulator: weight rows r and r + 8, by x rows 2c and 2c + 1.
constexpr u32 QUAD_COLUMNS = MAX_ROWS < 8 ? ceil_div(MAX_ROWS, 2) : 4;
constexpr u32 WARP_QUADS = SLABS * M_TILES * 8 * QUAD_COLUMNS;
constexpr u32 BLOCK_QUADS = WARPS_N * WARP_QUADS;
constexpr u32 OWNED_QUADS = ceil_div(BLOCK_QUADS, SPLIT);

// Shared memory: weight rings, x rings, then the cluster's inbox [SPLIT][OWNED_QUADS] and its barrier. A norm adds a
// sum of squares for each warp, and a slot of x for each of the block's chunks.
constexpr u32 X_RINGS_AT = TEAMS * WARPS_N * W_RING;
constexpr u32 INBOX_AT = X_RINGS_AT + (NORMED ? 0 : TEAMS * SLOTS * X_SLOT);
constexpr u32 BARRIER_AT = INBOX_AT + (SPLIT > 1 ? SPLIT * OWNED_QUADS * 16 : 0);
constexpr u32 SQUARES_AT = BARRIER_AT + 8;
constexpr u32 NORMED_X_AT = ceil_div(SQUARES_AT + 4 * WARPS, 128) * 128;

static_assert((NORMED ? NORMED_X_AT : SQUARES_AT) == SHARED_BYTES, "the host and the kernel must agree");
static_assert(EARLY <= DEPTH, "early chunks are part of the first fill");
static_assert(WARP_QUADS * 16 <= W_RING, "partial sums reuse the warp's ring");
static_assert(WARPS_N == 1 || TEAMS < 16, "each team needs a named barrier");
static_assert(PORTABLE ? SPLIT == 1 : __CUDA_ARCH__ >= 900, "clusters and PDL need sm_90");

using Sums = float[SLABS][M_TILES][4];
