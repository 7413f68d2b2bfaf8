// Adds up the decode kernel's partial sums in a fixed order: over a block's teams, then over a cluster's blocks.
//
// Quads are numbered [WARPS_N][SLABS][M_TILES][8][QUAD_COLUMNS]. Each block of a cluster owns a share of them, and the
// others push their sums to its inbox. A barrier that counts bytes tells the owner when all have come.
// `base` is the address of the block's shared memory.
#pragma once
#include "decode/tiling.cuh"
#include "ptx/barriers.cuh"

constexpr u32 OWNER_ROUNDS = ceil_div(OWNED_QUADS, THREADS);

DEVICE u32 owned_quads(u32 rank) {
  return min(BLOCK_QUADS, (rank + 1) * OWNED_QUADS) - min(BLOCK_QUADS, rank * OWNED_QUADS);
}

// The row of x and the row of the weight that a quad's first sum belongs to.
DEVICE uint2 corner_of(u32 first_slab, u32 quad) {
  const u32 fragment = quad / (8 * QUAD_COLUMNS);
  return {fragment % M_TILES * 8 + quad % QUAD_COLUMNS * 2,
          (first_slab + fragment / M_TILES) * 16 + quad / QUAD_COLUMNS % 8};
}

template <u32 COUNT> DEVICE float4 add_quads(u32 address, u32 stride) {
  float4 sum = at_address<float4>(address);
  UNROLL
  for (u32 i = 1; i < COUNT; ++i) {
    const float4 quad = at_address<float4>(address + i * stride);
    sum = {sum.x + quad.x, sum.y + quad.y, sum.z + quad.z, sum.w + quad.w};
  }
  return sum;
}

DEVICE float4 block_sum(u32 base, u32 quad) {
  return add_quads<TEAMS>(base + quad / WARP_QUADS * W_RING + quad % WARP_QUADS * 16, WARPS_N * W_RING);
}

DEVICE void open_inbox(u32 rank) {
  if constexpr (SPLIT > 1) {
    if (threadIdx.x == 0) {
      barrier_init(shared_address(BARRIER_AT), 1);
      barrier_expect(shared_address(BARRIER_AT), SPLIT * owned_quads(rank) * 16);
      publish_barriers();
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
}

// Each warp leaves its sums in its own, now idle, ring, so that one block barrier is enough.
DEVICE void share_sums(const Sums& sums, u32 base, u32 rank, u32 w_ring, u32 lane) {
  __syncwarp();
  if (lane % 4 < QUAD_COLUMNS) {
    UNROLL
    for (u32 fragment = 0; fragment < SLABS * M_TILES; ++fragment) {
      const float* s = sums[fragment / M_TILES][fragment % M_TILES];
      at_address<float4>(base + w_ring + ((fragment * 8 + lane / 4) * QUAD_COLUMNS + lane % 4) * 16) = {s[0], s[1],
                                                                                                        s[2], s[3]};
    }
  }
  if constexpr (SPLIT > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // all inboxes are open
  __syncthreads();

  if constexpr (SPLIT > 1) {
    UNROLL
    for (u32 round = 0; round < ceil_div(BLOCK_QUADS, THREADS); ++round) {
      const u32 quad = round * THREADS + threadIdx.x;
      if (quad >= BLOCK_QUADS) break;
      const u32 place = INBOX_AT + (rank * OWNED_QUADS + quad % OWNED_QUADS) * 16;
      push_to_block(quad / OWNED_QUADS, base + place, block_sum(base, quad), base + BARRIER_AT);
    }
  }
}

// The whole sum of this block's i-th quad.
DEVICE float4 owned_sum(u32 base, u32 i) {
  if constexpr (SPLIT > 1) {
    barrier_wait<FROM_CLUSTER>(base + BARRIER_AT, 0);
    return add_quads<SPLIT>(base + INBOX_AT + i * 16, OWNED_QUADS * 16);
  }
  return block_sum(base, i);
}
