// The Tensor Memory Accelerator (TMA): bulk copies between global and shared memory, which one thread issues. They need
// sm_90.
#pragma once
#include "common/numbers.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};  // as pycublaslt/runtime/tensor_maps.py makes it

// True for one lane of a warp, in a way that lets the compiler keep that lane's work on the uniform path.
DEVICE bool elect() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map)); }

// ONCE says that nothing will read the bytes again, so that L2 may evict them first.
template <bool ONCE = false> DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  constexpr u64 EVICT_FIRST = 0x12F0000000000000;  // what createpolicy gives
  if (ONCE)
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(EVICT_FIRST)
        : "memory");
  else
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
                 : "memory");
}

// What lies outside the matrix arrives as zeros.
DEVICE void load_box(u32 to, const TensorMap& map, u32 row, u32 column, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}

// The same from one matrix of a stack.
DEVICE void load_box(u32 to, const TensorMap& map, u32 matrix, u32 row, u32 column, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(to), "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(barrier)
      : "memory");
}

// What lies outside the matrix is dropped.
DEVICE void store_box(const TensorMap& map, u32 row, u32 column, u32 from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :
               : "l"(&map), "r"(column), "r"(row), "r"(from)
               : "memory");
}

DEVICE void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders this thread's own accesses to shared memory before TMA's.
DEVICE void fence_before_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
