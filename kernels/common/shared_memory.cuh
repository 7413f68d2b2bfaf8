// A block's dynamic shared memory, by offsets in bytes.
#pragma once
#include "common/numbers.cuh"

extern __shared__ __align__(1024) u8 shared[];  // TMA's swizzle repeats every 1024 bytes

template <class T> DEVICE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared + offset); }
DEVICE u32 shared_address(u32 offset) { return __cvta_generic_to_shared(shared) + offset; }
DEVICE const u8* shared_pointer(u32 address) { return static_cast<const u8*>(__cvta_shared_to_generic(address)); }
template <class T> DEVICE T& at_address(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

// 16 bytes, asynchronously.
DEVICE void copy_or_zero(u32 to, const void* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

DEVICE void copy_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(to), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once at most this many of the thread's committed groups of copies are unfinished.
template <int GROUPS> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(GROUPS) : "memory");
}
