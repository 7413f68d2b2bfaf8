// A stage of one strip of the weight in a prefill kernel's shared memory, and the readers that turn it into the tensor
// cores' A operand. Its scales and zero points, the records, lie apart from its codes. Settings:
//   STAGE_K  columns in a stage, 64 or 128
//   K_FIRST  1 if the weight's rows are along the result's columns, as a backward pass sees it
//
// 4-bit codes and the records lie as in the packed weight. Other codes lie as 64 rows, whose pieces of 16 bytes are
// swizzled: in a row r of 128 bytes piece p is at p ^ r % 8, and in one of 64 bytes at p ^ r / 2 % 4.
#pragma once
#include "common/shared_memory.cuh"
#include "gemm/scaled_fragments.cuh"

constexpr u32 STEP_K = FP8 ? 32 : 16;  // one instruction takes 32 bytes of each row of x
constexpr u32 STEPS = STAGE_K / STEP_K, SLICES = STAGE_K / 16, STEP_SLICES = STEP_K / 16;
constexpr u32 RECORDS = GROUP && GROUP < STAGE_K ? STAGE_K / (GROUP ? GROUP : 1) : 1;

constexpr u32 ROW_BYTES = 128;  // of x, of a dense weight or of the result, in shared memory
constexpr u32 CODE_BYTES = STRIP * STAGE_K * CODE_BITS / 8;
constexpr u32 SCALE_BYTES = GROUP ? RECORDS * STRIP * sizeof(SCALE_T) : 0, ZERO_BYTES = ZERO_POINTS * RECORDS * STRIP;
constexpr u32 STRIP_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;

static_assert((!FP8 || STAGE_K == CHUNK) && (!DENSE || STAGE_K == CHUNK / 2), "a row is 128 bytes");
static_assert(!K_FIRST || STAGE_K == STRIP, "a stage is then a strip of the weight's rows");

// The first record of a stage of a strip. `index` counts the stages of all strips.
DEVICE u64 first_record(u32 strip, u32 index) {
  return !GROUP ? strip : GROUP > STAGE_K ? index / 2 : u64(index) * RECORDS;
}

// A lane's part of one of a strip's four slabs.
struct StripReader {
  static constexpr u32 SLICES_IN_A_LOAD = 16 / CODE_BITS;
  u32 codes_at, scales_at, zeros_at;
  float2 row_factors;
  u32 words[SLICES * CODE_BITS / 4];
  Group group;

  StripReader() = default;
  DEVICE StripReader(u32 codes, u32 records, u32 slab, u32 lane, float2 row_factors) : row_factors(row_factors) {
    const u32 swizzle = STAGE_K == 128 ? lane % 8 : lane / 2 % 4;
    const u32 own = CODE_BITS == 4 ? lane * 16 : lane % 16 * STAGE_K + (lane / 16 ^ swizzle) * 16;
    codes_at = codes + (DENSE ? dense_place(slab, lane) : slab * (CODE_BITS == 4 ? 512 : 16 * STAGE_K) + own);
    scales_at = records + (slab * 16 + lane / 4 * 2) * sizeof(SCALE_T);
    zeros_at = records + SCALE_BYTES + slab * 16 + lane / 4 * 2;
  }

  // Of the 8 elements whose address a lane gives in the first slice. With two weights, a strip's first half is the
  // gate's.
  DEVICE static u32 dense_place(u32 slab, u32 lane) {
    const u32 row = K_FIRST       ? lane / 16 * 8 + lane % 8
                    : TWO_WEIGHTS ? lane / 8 % 2 * (STRIP / 2) + slab * 8 + lane % 8
                                  : slab * 16 + lane % 16;
    return row * ROW_BYTES + ((K_FIRST ? slab * 2 + lane / 8 % 2 : lane / 16) ^ lane % 8) * 16;
  }

  DEVICE void load_codes(u32 first_slice, u32 slices) {
    UNROLL
    for (u32 slice = first_slice; slice < first_slice + slices; slice += SLICES_IN_A_LOAD)
      if (K_FIRST) load_matrices_transposed(words + 4 * slice, codes_at + slice * 16 * ROW_BYTES);
      else if (DENSE) load_matrices(words + 4 * slice, codes_at ^ slice * 32);
      else if (CODE_BITS == 4)
        *reinterpret_cast<uint4*>(words + slice) =
            *reinterpret_cast<const uint4*>(shared_pointer(codes_at + slice * 512));
      else load_matrices(words + 2 * slice, codes_at ^ slice * 16);
  }

  DEVICE void convert(u32 step, u32 (&a)[4]) {
    UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 slice = step * STEP_SLICES + i / 2 * FP8, record = slice / (SLICES / RECORDS);
      if (slice % (SLICES / RECORDS) == 0 && (FP8 ? i % 2 : i) == 0)
        group.load(shared_pointer(scales_at) + record * STRIP * sizeof(SCALE_T),
                   shared_pointer(zeros_at) + record * STRIP, row_factors);
      const u32 word = words[DENSE ? 4 * slice + i : CODE_BITS == 4 ? slice : 2 * slice + i % 2];
      a[i] = FP8 ? group.quad(word, i % 2) : group.pair(word, i);
      asm volatile("" : "+r"(a[i]));  // or the conversion may sink to between two wgmmas, which serialises them
    }
  }
};

// The same where the sum runs along a quantized weight's rows. A slot then has 64 columns of one strip. A warp takes
// one slice of those, converts a slab of it for each step, and transposes that.
struct TurnedReader {
  static constexpr u32 SLICES_IN_A_LOAD = SLICES;
  u32 codes_at, scales_at, zeros_at;
  u32 words[STEPS * CODE_BITS / 4];

  TurnedReader() = default;
  DEVICE TurnedReader(u32 codes, u32 records, u32 slice, u32 lane, float2) {
    const u32 record = slice / (SLICES / RECORDS) * STRIP + lane / 4 * 2;
    codes_at = codes + (CODE_BITS == 4 ? lane * 16 + slice * 4 : lane * STAGE_K + (slice ^ lane / 2 % 4) * 16);
    scales_at = records + record * sizeof(SCALE_T);
    zeros_at = records + SCALE_BYTES + record;
  }

  DEVICE void load_codes(u32, u32) {
    UNROLL
    for (u32 slab = 0; slab < STEPS; slab += CODE_BITS / 4)
      if (CODE_BITS == 4) words[slab] = at_address<u32>(codes_at + slab * 512);
      else load_matrices(words + 2 * slab, codes_at + slab * 16 * STAGE_K);
  }

  DEVICE void convert(u32 slab, u32 (&a)[4]) {
    Group group;
    group.load(shared_pointer(scales_at) + slab * 16 * sizeof(SCALE_T), shared_pointer(zeros_at) + slab * 16, {1, 1});
    UNROLL
    for (u32 i = 0; i < 4; ++i)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(a[i % 2 * 2 + i / 2])
                   : "r"(group.pair(words[CODE_BITS == 4 ? slab : 2 * slab + i % 2], i)));
  }
};

#if K_FIRST && CODE_BITS < 16
using Reader = TurnedReader;
#else
using Reader = StripReader;
#endif

// What a group's scales are multiplied by, for the thread's two rows in a slab of the weight.
DEVICE float2 row_factors_of(const float* all_factors, const float* units, u32 slab) {
  float factors[2] = {1, 1};
  if (INCLUDES_FACTOR) {
    UNROLL
    for (u32 half = 0; half < 2; ++half) {
      const u32 row = slab * 16 + threadIdx.x % 32 / 4 + 8 * half;
      if (FACTORS) factors[half] = all_factors[row];
      if (FP8) factors[half] = __fdividef(factors[half], units[row]);
    }
  }
  return {factors[0], factors[1]};
}

// Whether the epilogue applies the rows' factors. With K_FIRST, they are in x already.
constexpr bool APPLIES_FACTORS = FACTORS && !INCLUDES_FACTOR && !K_FIRST;
