// Lets a GEMM of a few rows do without sort_pairs.cu, whose launch would take longer than this. Every warp counts the
// IDS for itself, and the blocks write the OFFSETS, SOURCES and PLACES that the next kernels read.
#pragma once
#include "common/shared_memory.cuh"
#include "grouped/tiles.cuh"

// As in pycublaslt/routes/grouped/decode.py.
constexpr u32 MOST_PAIRS = 256, MOST_COUNTED_GROUPS = 512;

// Each group's number of rows, in a warp's own shared memory.
struct Counts {
  u32 at;

  DEVICE u32& of(u32 group) const { return shared_at<u32>(at + 4 * group); }

  DEVICE void find_bounds(const Arguments& args, u32 first, u32 (&bounds)[EACH + 1]) const {
    alignas(16) u32 counts[EACH] = {};
    UNROLL
    for (u32 i = 0; i < EACH; i += 4)
      if (first < args.groups) *reinterpret_cast<uint4*>(counts + i) = shared_at<uint4>(at + 4 * (first + i));
    u32 own = 0;
    UNROLL
    for (const u32 count : counts) own += count;
    u32 end = bounds[0] + warp_scan(own, [](u32 a, u32 b) { return a + b; }) - own;
    UNROLL
    for (u32 i = 0; i <= EACH; ++i) {
      bounds[i] = first + i > args.groups ? args.m : end;
      if (i < EACH) end += counts[i];
    }
  }
};

struct OwnSort {
  static constexpr u32 ROUNDS = MOST_PAIRS / 32;
  Counts counts;
  u32 ids[ROUNDS];  // one that names no group is the number of groups, and past the last pair it is above that

  // `room` is the offset of 4 * MOST_COUNTED_GROUPS bytes that only this warp uses.
  DEVICE OwnSort(const Arguments& args, u32 room) : counts{room} {
    const Matrix& given = args.matrix[IDS];
    const u32 lane = threadIdx.x % 32, groups = args.groups;
    u64 wide[ROUNDS];
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i)
      wide[i] = 32 * i + lane < args.m ? read_index(element_at(args, IDS, 32 * i + lane, 0), given.columns) : 0;
    for (u32 group = 4 * lane; group < (groups + EACH - 1) / EACH * EACH; group += 4 * 32)
      shared_at<uint4>(room + 4 * group) = {};
    __syncwarp();
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i) {
      ids[i] = 32 * i + lane < args.m ? min(wide[i], u64(groups)) : groups + 1;
      if (ids[i] < groups) atomicAdd(&counts.of(ids[i]), 1);
    }
    __syncwarp();
  }

  // The next kernel may read them without waiting for this one, as soon as it is released.
  DEVICE void publish_offsets(const Arguments& args) const {
    const auto write = [&](u32 group, u32, u32 end, u32, u32) {
      if (group < args.groups) reinterpret_cast<u32*>(args.base[OFFSETS])[group] = end;
    };
    for (GroupWalk<1> walk; walk.next < args.groups;) walk.round(args, write, counts);
    __threadfence();
  }

  // Returns the pair of the tile's row that has the lane's number, or of its last. This overwrites the counts.
  DEVICE u32 pair_in(const Arguments& args, const Tile& tile) const {
    const u32 lane = threadIdx.x % 32;
    u32 before = -tile.skipped;
    __syncwarp();
    UNROLL
    for (u32 i = 0; i < ROUNDS; ++i) {
      if (32 * i >= args.m) break;
      const u32 found = __ballot_sync(~0u, ids[i] == tile.group), row = before + __popc(found & ((1u << lane) - 1));
      if (ids[i] == tile.group && row < tile.rows) counts.of(row) = 32 * i + lane;
      before += __popc(found);
    }
    __syncwarp();
    const u32 pair = counts.of(min(lane, tile.rows - 1));
    __syncwarp();
    return pair;
  }
};
