// Stream-K, with sums in a fixed order. The blocks take whole tiles in turn while those fill the GPU. The stages of the
// remaining tiles are then shared evenly among `sharers` blocks, as consecutive ranges.
//
// The block that has a tile's first stage owns it, and adds the others' partial sums to its own, warp to same warp.
// Ranges go to blocks in descending order, and a block makes its one contribution before it waits for any. So it waits
// only for blocks that were launched before it, and the grid need not be resident at once.
#pragma once
#include "common/divisor.cuh"

// As in pycublaslt/routes/stream_k.py, which keeps shared_stages * sharers within 32 bits.
struct Sharing {
  u32 whole_tiles, shared_stages;
  Divisor sharers, tile_stages;

  static DEVICE u32 own_place() { return gridDim.x - 1 - blockIdx.x; }
  DEVICE u32 start_of(u32 place) const { return sharers.quotient(min(place, u32(sharers.value)) * shared_stages); }
  DEVICE u32 stages() const { return tile_stages.value; }
};

// A block's walk over its segments, each of which is some stages of one tile.
struct Segments {
  u32 tile, first_stage, last_stage;
  u32 next_whole = blockIdx.x, next_shared, end;

  DEVICE explicit Segments(const Sharing& sharing)
      : next_shared(sharing.start_of(Sharing::own_place())), end(sharing.start_of(Sharing::own_place() + 1)) {}

  DEVICE bool advance(const Sharing& sharing) {
    if (next_whole < sharing.whole_tiles) {
      tile = next_whole, first_stage = 0, last_stage = sharing.stages();
      next_whole += gridDim.x;
      return true;
    }
    tile = sharing.whole_tiles + sharing.tile_stages.quotient(next_shared);
    first_stage = sharing.tile_stages.remainder(next_shared);
    last_stage = min(sharing.stages(), first_stage + end - next_shared);
    next_shared += last_stage - first_stage;
    return first_stage < last_stage;
  }
};

// Room for the sums of every warp of every sharer, and a flag for each.
//
// The workspace is not cleared beforehand, which would cost a launch. A flag is therefore raised to a 64-bit value that
// other data does not have, and its reader clears it again.
struct PartialSums {
  float4* sums;
  u64* flags;

  static DEVICE u64 raised(const u64* flag) { return 0xc7a1'5e3d'9b64'f028 ^ reinterpret_cast<u64>(flag); }

  // For a whole warp, the `warp`-th of BLOCK_WARPS. Returns whether it now holds the tile's complete sums.
  template <u32 BLOCK_WARPS, u32 COUNT>
  DEVICE bool exchange(const Sharing& sharing, const Segments& segment, u32 warp, float* own) const {
    if (segment.first_stage > 0) {
      contribute<COUNT>(Sharing::own_place() * BLOCK_WARPS + warp, own);
      return false;
    }
    if (segment.last_stage < sharing.stages()) {
      const u32 place = Sharing::own_place() + 1 + threadIdx.x % 32;
      const bool contributes = sharing.start_of(place) < (segment.tile - sharing.whole_tiles + 1) * sharing.stages();
      if (contributes) await(flags + place * BLOCK_WARPS + warp);
      __syncwarp();
      add<BLOCK_WARPS, COUNT>((Sharing::own_place() + 1) * BLOCK_WARPS + warp, __popc(__ballot_sync(~0u, contributes)),
                              own);
    }
    return true;
  }

  template <u32 COUNT> DEVICE float4* sums_of(u32 slot) const { return sums + slot * COUNT * 8 + threadIdx.x % 32; }

  template <u32 COUNT> DEVICE void contribute(u32 slot, const float* own) const {
    UNROLL
    for (u32 i = 0; i < COUNT; i += 4)
      __stcg(sums_of<COUNT>(slot) + i * 8, {own[i], own[i + 1], own[i + 2], own[i + 3]});
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(flags + slot), "l"(raised(flags + slot)) : "memory");
  }

  // It gives up after a minute or more, which only another stream's write to the workspace can cause.
  static DEVICE void await(u64* flag) {
    u64 seen;
    u32 tries = 0;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      if (++tries == 1 << 28) __trap();
    } while (seen != raised(flag));
    *flag = 0;
  }

  // Several contributions are in flight together where the registers allow, since each costs a trip to L2.
  template <u32 BLOCK_WARPS, u32 COUNT> DEVICE void add(u32 slot, u32 contributors, float* own) const {
    constexpr u32 TOGETHER = COUNT <= 32 ? 3 : COUNT <= 64 ? 2 : 1;
    NO_UNROLL
    for (u32 first = 0; first < contributors; first += TOGETHER) {
      UNROLL
      for (u32 other = first; other != first + TOGETHER; ++other) {
        const float4* const from = sums_of<COUNT>(slot + other * BLOCK_WARPS);
        UNROLL
        for (u32 i = 0; i < COUNT; i += 4) {
          const float4 quad = TOGETHER == 1 || other < contributors ? __ldcg(from + i * 8) : float4{};
          own[i] += quad.x, own[i + 1] += quad.y, own[i + 2] += quad.z, own[i + 3] += quad.w;
        }
      }
    }
  }
};
