// The decode kernel's asynchronous copies into its rings.
#pragma once
#include "decode/tiling.cuh"

// Weights are read once, so they should leave L2 before activations do. Scales too: otherwise they would stay in L2
// through a benchmark's rotation, and flatter it.
DEVICE u64 evicting_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void copy_evict_first(u32 to, const u8* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "l"(evicting_first())
               : "memory");
}

DEVICE void copy_evict_first_or_zero(u32 to, const u8* from, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :
               : "r"(to), "l"(from), "r"(inside ? 16 : 0), "l"(evicting_first())
               : "memory");
}

DEVICE void wait_for_oldest_chunk(u32 team) {
  wait_for_copies<DEPTH - 1>();
  if (WARPS_N == 1 || NORMED) __syncwarp();
  else asm volatile("bar.sync %0, %1;" : : "r"(team + 1), "n"(WARPS_N * 32) : "memory");
}

// Finds a warp's slabs in a packed array. Slabs past the end repeat the last ones; their sums are never stored.
// Where SLABS divides a strip, they lie at a fixed distance.
struct Slabs {
  static constexpr bool IN_ONE_STRIP = 4 % SLABS == 0;
  u32 first, count;

  DEVICE Slabs(u32 wanted, u32 n) : count(ceil_div(n, 64) * 4) {
    first = min(wanted, count - (IN_ONE_STRIP ? SLABS : 1));
  }
  DEVICE u64 start(u32 strip_size, u32 slab_size) const { return u64(first / 4) * strip_size + first % 4 * slab_size; }
  DEVICE u32 offset(u32 s, u32 strip_size, u32 slab_size) const {
    if (IN_ONE_STRIP) return s * slab_size;
    const u32 slab = min(first + s, count - 1);
    return (slab / 4 - first / 4) * strip_size + (slab % 4 - first % 4) * slab_size;
  }
};

// Copies a chunk's scales or zero points, of SIZE bytes each, for each call.
template <u32 SIZE, u32 AT> struct RecordStream {
  static constexpr u32 PIECES = SLABS * GROUPS * SIZE, ROUNDS = PIECES ? ceil_div(PIECES, 32) : 1;
  const u8* from[ROUNDS];

  DEVICE RecordStream(const u8* all, Slabs slabs, u32 chunks, u32 chunk, u32 lane) {
    if constexpr (PIECES > 0) {
      UNROLL
      for (u32 round = 0; round < ROUNDS; ++round) {
        const u32 piece = round * 32 + lane, record = piece / SIZE, strip = chunks * GROUPS * 64;
        const u32 within = slabs.offset(record / GROUPS, strip, 16) + (chunk * GROUPS + record % GROUPS) * 64;
        from[round] = all + (slabs.start(strip, 16) + within) * SIZE + piece % SIZE * 16;
      }
    }
  }

  DEVICE void next(u32 to, u32 lane) {
    if constexpr (PIECES > 0) {
      UNROLL
      for (u32 round = 0; round < ROUNDS; ++round) {
        if (round * 32 + lane < PIECES) copy_evict_first(to + AT + round * PIECE, from[round]);
        from[round] += CHUNK_STRIDE * GROUPS * 64 * SIZE;
      }
    }
  }
};

// Copies one warp's codes, scales and zero points into its ring, a chunk for each call.
// A slab of 8-bit codes arrives as [16 rows][8 parts of 16 bytes], with part p of row r at p ^ r % 8.
struct WeightStream {
  static constexpr bool ROW_MAJOR = CODE_BITS == 8;
  static constexpr u32 CHUNK_STEP = ROW_MAJOR ? CHUNK : 64 * CHUNK / 2;
  const u8* codes;
  RecordStream<sizeof(SCALE_T), SCALES_AT> scales;
  RecordStream<ZERO_POINTS, ZEROS_AT> zeros;
  u32 slab_offset[SLABS], piece_step, ring, to, lane;

  DEVICE WeightStream(const u8* all_codes, const u8* all_scales, const u8* all_zeros, Slabs slabs, u32 chunks,
                      u32 chunk, u32 ring_offset, u32 lane)
      : scales(all_scales, slabs, chunks, chunk, lane), zeros(all_zeros, slabs, chunks, chunk, lane), lane(lane) {
    const u32 pitch = chunks * CHUNK, strip_size = pitch * 8 * CODE_BITS, slab_size = ROW_MAJOR ? 16 * pitch : PIECE;
    piece_step = ROW_MAJOR ? 4 * pitch : 4 * PIECE;
    codes = all_codes + slabs.start(strip_size, slab_size) +
            (chunk * CHUNK_STEP + (ROW_MAJOR ? lane / 8 * pitch + lane % 8 * 16 : lane * 16));
    UNROLL
    for (u32 s = 0; s < SLABS; ++s) slab_offset[s] = slabs.offset(s, strip_size, slab_size);
    // The shuffle changes nothing, but hides the uniform part of the address from ptxas 13.0, which otherwise can
    // encode a cp.async with a cache hint as an illegal instruction.
    ring = shared_address(ring_offset) + lane * 16;
    to = __shfl_sync(~0u, ring, lane);
  }

  DEVICE void next() {
    UNROLL
    for (u32 p = 0; p < SLAB_PIECES; ++p) {
      UNROLL
      for (u32 s = 0; s < SLABS; ++s) {
        const u32 swizzled = ROW_MAJOR ? to ^ (lane / 8 + p % 2 * 4) * 16 : to;
        copy_evict_first(swizzled + (s * SLAB_PIECES + p) * PIECE, codes + slab_offset[s] + p * piece_step);
      }
    }
    codes += CHUNK_STRIDE * CHUNK_STEP;
    scales.next(to, lane);
    zeros.next(to, lane);
    to += W_SLOT;
    if (to == ring + W_RING) to = ring;
  }
};

// Copies one warp's rows of a dense weight into its ring, a chunk for each call, laid out as x is. Rows past N repeat
// the last one, and columns past K become zeros. With two weights, the up projection's is `to_up` bytes further.
struct DenseStream {
  const u8* from;
  u32 row_bytes, first_row, last_row, ring, to, lane;
  int columns_left;
  i64 to_up;

  DEVICE DenseStream(const u8* weight, u32 row_bytes, u32 n, u32 k, u32 slab, u32 chunk, u32 ring_offset, u32 lane,
                     i64 to_up = 0)
      : row_bytes(row_bytes),
        first_row((slab * 16 >> TWO_WEIGHTS) + lane / 16),
        last_row((n >> TWO_WEIGHTS) - 1),
        lane(lane),
        to_up(to_up) {
    const u32 column = chunk * CHUNK + lane % 16 * 8;
    columns_left = k - column;
    from = weight + column * 2;
    ring = shared_address(ring_offset) + lane * 16;
    to = __shfl_sync(~0u, ring, lane);  // as in WeightStream
  }

  DEVICE const u8* in_row(u32 row) const {
    const u32 own = TWO_WEIGHTS ? row / 16 * 8 + row % 8 : row;
    return from + (TWO_WEIGHTS && row / 8 % 2 ? to_up : 0) + u64(min(first_row + own, last_row)) * row_bytes;
  }

  // Into L2, which sees the previous kernel's writes. A lane takes the line that its own column is in.
  DEVICE void prefetch(u32 turns) const {
    NO_UNROLL
    for (int ahead = 0; ahead < int(turns * CHUNK_STRIDE * CHUNK) && ahead < columns_left;
         ahead += CHUNK_STRIDE * CHUNK) {
      UNROLL
      for (u32 s = 0; s < SLABS; ++s)
        asm volatile("prefetch.global.L2 [%0];" : : "l"(in_row(s * 16 + lane % 8 * 2) + ahead * 2));
    }
  }

  DEVICE void next() {
    UNROLL
    for (u32 row = 0; row < 16 * SLABS; row += 2)
      copy_evict_first_or_zero((to ^ (row + lane / 16) % 8 * 16) + row * X_PITCH, in_row(row), columns_left > 0);
    from += CHUNK_STRIDE * CHUNK * 2;
    columns_left -= CHUNK_STRIDE * CHUNK;
    to += W_SLOT;
    if (to == ring + W_RING) to = ring;
  }
};

// Copies a team's x into its ring, a chunk for each call; 16 threads take one row. Columns past K become zeros.
struct ActivationStream {
  const u8* from;
  u32 to, row_bytes, first_row;
  int rows_left, columns_left;

  DEVICE ActivationStream(const u8* x, u32 m, u32 k, u32 row_bytes, u32 chunk, u32 ring_offset, u32 thread)
      : row_bytes(row_bytes), first_row(thread / 16), rows_left(m - first_row) {
    const u32 column = chunk * CHUNK + thread % 16 * 8;
    columns_left = k - column;
    from = x + u64(first_row) * row_bytes + column * 2;
    to = shared_address(ring_offset) + first_row * X_PITCH + thread % 16 * 16;
  }

  DEVICE void next(u32 slot) {
    next(slot, [this](int row) { return u64(row) * row_bytes; });
  }

  // `offset_of` gives the bytes to the thread's row that is so many after its first.
  template <class OffsetOf> DEVICE void next(u32 slot, OffsetOf offset_of) {
    UNROLL
    for (int row = 0; row < MAX_ROWS; row += 2 * WARPS_N) {
      const u32 at = (to ^ (first_row + row) % X_PERIOD * 16) + slot * X_SLOT + row * X_PITCH;
      if (row < rows_left) copy_or_zero(at, from + offset_of(row), columns_left > 0);
    }
    from += CHUNK_STRIDE * CHUNK * 2;
    columns_left -= CHUNK_STRIDE * CHUNK;
  }
};
