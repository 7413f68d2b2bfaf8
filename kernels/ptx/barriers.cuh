// Barriers in shared memory, which count arrivals and bytes. They need sm_90.
#pragma once
#include "common/numbers.cuh"

// For a kernel whose setting SPLIT is the number of blocks in a cluster.
#if SPLIT > 1
#define CLUSTER_OF_SPLIT __cluster_dims__(SPLIT)
#else
#define CLUSTER_OF_SPLIT
#endif

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Counts as an arrival too.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

// Does not.
DEVICE void barrier_add_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

// The thread arrives once all its `cp.async` copies so far have.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
}

// One lane arrives for its warp, which must have synchronised since the accesses that this announces.
DEVICE void barrier_arrive_warp(u32 barrier) {
  if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

enum Scope { FROM_BLOCK, FROM_CLUSTER };

template <Scope SCOPE = FROM_BLOCK> DEVICE void barrier_wait(u32 barrier, u32 parity) {
#define TRY_WAIT(scope)                                                 \
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.acquire." scope \
               ".shared::cta.b64 p, [%1], %2;"                          \
               "selp.u32 %0, 1, 0, p;}"                                 \
               : "=r"(done)                                             \
               : "r"(barrier), "r"(parity)                              \
               : "memory")
  u32 done;
  do {
    if (SCOPE == FROM_CLUSTER) TRY_WAIT("cluster");
    else TRY_WAIT("cta");
  } while (!done);
}

// Stores into the shared memory of a block of the cluster, and counts the 16 bytes on its barrier.
DEVICE void push_to_block(u32 rank, u32 address, float4 quad, u32 barrier) {
  asm volatile(
      "{.reg .b32 to, barrier;"
      "mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 barrier, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier];}"
      :
      : "r"(address), "r"(barrier), "r"(rank), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w)
      : "memory");
}
