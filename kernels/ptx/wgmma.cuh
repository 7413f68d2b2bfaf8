// A warpgroup's asynchronous multiplication, with A in registers and B in shared memory. It needs sm_90a.
// Setting: FP8 is 1 for E4M3 operands, and 0 for those of pairs.cuh.
#pragma once
#include "common/pairs.cuh"

#if FP8
#define SHAPE_AND_TYPES "k32.f32.e4m3.e4m3"
#define MODIFIERS "1, 1"
#else
#define SHAPE_AND_TYPES "k16.f32." PTX_HALF "." PTX_HALF
#define MODIFIERS "1, 1, 0"
#endif

// Inline PTX needs every accumulator spelled out. The other operands pose as outputs, so that they can come first.
// clang-format off
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define D64(i) D32(i), D32(i + 32)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define TO_10 "%6,%7,%8,%9,"
#define TO_20 TO_10 TEN(1)
#define TO_30 TO_20 TEN(2)
#define TO_40 TO_30 TEN(3)
#define TO_50 TO_40 TEN(4)
#define TO_60 TO_50 TEN(5)
#define TO_70 TO_60 TEN(6)
#define TO_80 TO_70 TEN(7)
#define TO_90 TO_80 TEN(8)
#define TO_100 TO_90 TEN(9)
#define TO_110 TO_100 TEN(10)
#define TO_120 TO_110 TEN(11)
#define TO_130 TO_120 TEN(12)
#define WGMMA(n, sums, ...)                                                                                         \
  if constexpr (ROWS == n)                                                                                          \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"                                                               \
               "wgmma.mma_async.sync.aligned.m64n" #n SHAPE_AND_TYPES " {" sums "}, {%0,%1,%2,%3}, %4, p, " MODIFIERS \
               ";}" : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(b), "+r"(accumulate), __VA_ARGS__)

// d[4j + 2h + e] is row lane / 4 + 8h of the warp's part of A, times row 8j + 2 (lane % 4) + e of B.
template <u32 ROWS> DEVICE void wgmma(float* d, const u32 (&a)[4], u64 b, u32 accumulate) {
  u32 a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];
  WGMMA(8, "%6,%7,%8,%9", D4(0));
  else WGMMA(16, TO_10 "%10,%11,%12,%13", D8(0));
  else WGMMA(24, TO_10 "%10,%11,%12,%13,%14,%15,%16,%17", D8(0), D4(8));
  else WGMMA(32, TO_20 "%20,%21", D16(0));
  else WGMMA(40, TO_20 "%20,%21,%22,%23,%24,%25", D16(0), D4(16));
  else WGMMA(48, TO_20 "%20,%21,%22,%23,%24,%25,%26,%27,%28,%29", D16(0), D8(16));
  else WGMMA(56, TO_30 "%30,%31,%32,%33", D16(0), D8(16), D4(24));
  else WGMMA(64, TO_30 "%30,%31,%32,%33,%34,%35,%36,%37", D32(0));
  else WGMMA(72, TO_40 "%40,%41", D32(0), D4(32));
  else WGMMA(80, TO_40 "%40,%41,%42,%43,%44,%45", D32(0), D8(32));
  else WGMMA(88, TO_40 "%40,%41,%42,%43,%44,%45,%46,%47,%48,%49", D32(0), D8(32), D4(40));
  else WGMMA(96, TO_50 "%50,%51,%52,%53", D32(0), D16(32));
  else WGMMA(104, TO_50 "%50,%51,%52,%53,%54,%55,%56,%57", D32(0), D16(32), D4(48));
  else WGMMA(112, TO_60 "%60,%61", D32(0), D16(32), D8(48));
  else WGMMA(120, TO_60 "%60,%61,%62,%63,%64,%65", D32(0), D16(32), D8(48), D4(56));
  else WGMMA(128, TO_60 "%60,%61,%62,%63,%64,%65,%66,%67,%68,%69", D64(0));
  else WGMMA(136, TO_70 "%70,%71,%72,%73", D64(0), D4(64));
  else WGMMA(144, TO_70 "%70,%71,%72,%73,%74,%75,%76,%77", D64(0), D8(64));
  else WGMMA(152, TO_80 "%80,%81", D64(0), D8(64), D4(72));
  else WGMMA(160, TO_80 "%80,%81,%82,%83,%84,%85", D64(0), D16(64));
  else WGMMA(168, TO_80 "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89", D64(0), D16(64), D4(80));
  else WGMMA(176, TO_90 "%90,%91,%92,%93", D64(0), D16(64), D8(80));
  else WGMMA(184, TO_90 "%90,%91,%92,%93,%94,%95,%96,%97", D64(0), D16(64), D8(80), D4(88));
  else WGMMA(192, TO_100 "%100,%101", D64(0), D32(64));
  else WGMMA(224, TO_110 "%110,%111,%112,%113,%114,%115,%116,%117", D64(0), D32(64), D16(96));
  else WGMMA(256, TO_130 "%130,%131,%132,%133", D64(0), D64(64));
  else static_assert(ROWS == 0, "add a line for this many rows");
}

// 64 x 256 sums, with both operands in shared memory and the summed axis across their rows.
DEVICE void wgmma_transposed(float* d, u64 a, u64 b) {
  u32 unused[4] = {};
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." PTX_HALF "." PTX_HALF " {" TO_130 "%130,%131,%132,%133}, "
               "%0, %1, 1, 1, 1, 1, 1;"
               : "+l"(a), "+l"(b), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2]), "+r"(unused[3]), D64(0), D64(64));
}
// clang-format on

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_wait_for_all_but_last() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// Keeps the compiler from moving any use of these registers across this point.
template <u32 COUNT> DEVICE void pin(float* values) {
  UNROLL
  for (u32 i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <u32 COUNT> DEVICE void wgmma_wait_for(float* d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin<COUNT>(d);
}

// B with K contiguous, in rows of 128 swizzled bytes (bit 62), and 1024 bytes between groups of 8 rows. It counts in
// units of 16 bytes. The swizzle is a function of the address, so a step along a row is a plain offset.
DEVICE u64 swizzled_rows_at(u32 address) { return 1ull << 62 | u64(1024 / 16) << 32 | (address & 0x3ffff) / 16; }

// The same rows for `wgmma_transposed`, where the next 64 columns lie `box_bytes` further on.
DEVICE u64 swizzled_boxes_at(u32 address, u32 box_bytes) { return swizzled_rows_at(address) | box_bytes / 16 << 16; }
