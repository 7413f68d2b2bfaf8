// Lets a team of SPLIT consecutive blocks add up their partial results, always in the order of their ranks.
//
// With CLUSTERS, the team is a cluster, and the blocks send their parts into each other's shared memory. Without, the
// parts go through global memory, and the block that arrives last takes them all.
#pragma once
#include "ptx/barriers.cuh"

#if CLUSTERS
#define TEAM_OF_SPLIT CLUSTER_OF_SPLIT
#else
#define TEAM_OF_SPLIT
#endif

// Only the form without clusters uses these. A team has one counter, which is zero before and after the kernel.
struct Workspace {
  float4* parts;
  u32* counters;
};

struct Range {
  u32 start, stop;
};

// Each block has a part of QUADS float4s for each of ITEMS items. In a cluster, the first OWNERS blocks divide the
// items among themselves. An instance lives in shared memory.
template <u32 ITEMS, u32 QUADS, u32 OWNERS> struct Exchange {
  static constexpr bool IN_CLUSTER = CLUSTERS && SPLIT > 1, IN_WORKSPACE = !CLUSTERS && SPLIT > 1;
  static constexpr u32 SHARE = IN_CLUSTER ? (ITEMS + OWNERS - 1) / OWNERS : ITEMS;
  float4 inbox[IN_WORKSPACE ? 1 : SPLIT * SHARE * QUADS];
  u64 barrier;

  static DEVICE u32 rank() { return blockIdx.x % SPLIT; }
  static DEVICE u32 team() { return blockIdx.x / SPLIT; }
  static DEVICE u32 place(u32 sender, u32 item, u32 quad) { return (sender * QUADS + quad) * SHARE + item % SHARE; }
  static DEVICE u64 team_start() { return u64(team()) * SPLIT * ITEMS * QUADS; }
  static DEVICE Range own_items() { return {min(rank() * SHARE, ITEMS), min(rank() * SHARE + SHARE, ITEMS)}; }

  // The whole block calls this before it sends. It need not wait for the previous kernel.
  DEVICE void open() {
    if constexpr (IN_CLUSTER) {
      if (threadIdx.x == 0) {
        const Range own = own_items();
        barrier_init(__cvta_generic_to_shared(&barrier), 1);
        barrier_expect(__cvta_generic_to_shared(&barrier), (own.stop - own.start) * SPLIT * QUADS * sizeof(float4));
        publish_barriers();
      }
      __syncthreads();
      asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    }
  }

  DEVICE void send(Workspace workspace, u32 item, u32 quad, float4 value) {
    const u32 to = place(rank(), item, quad);
    if constexpr (IN_CLUSTER)
      push_to_block(item / SHARE, __cvta_generic_to_shared(inbox + to), value, __cvta_generic_to_shared(&barrier));
    else if constexpr (IN_WORKSPACE) workspace.parts[team_start() + to] = value;
    else inbox[to] = value;
  }

  // The whole block calls this after it has sent everything. Returns the items that this block must finish.
  DEVICE Range receive(Workspace workspace) {
    if constexpr (IN_CLUSTER) {
      barrier_wait<FROM_CLUSTER>(__cvta_generic_to_shared(&barrier), 0);
      return own_items();
    }
    if constexpr (IN_WORKSPACE) {
      __threadfence();
      __syncthreads();
      const bool is_last = threadIdx.x == 0 && atomicInc(workspace.counters + team(), SPLIT - 1) == SPLIT - 1;
      __threadfence();
      return {0, __syncthreads_or(is_last) ? ITEMS : 0};
    }
    __syncthreads();
    return {0, ITEMS};
  }

  DEVICE float4 part(Workspace workspace, u32 sender, u32 item, u32 quad) const {
    if constexpr (IN_WORKSPACE) return __ldcg(workspace.parts + team_start() + place(sender, item, quad));
    else return inbox[place(sender, item, quad)];
  }
};
