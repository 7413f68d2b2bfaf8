// The ring in shared memory through which a wgmma kernel's operands pass. Each of its STAGES slots has TILE_M rows of
// x, and a strip of the weight for each of the WARPGROUPS warpgroups of consumers.
#pragma once
#include "gemm/strips.cuh"
#include "ptx/barriers.cuh"
#include "ptx/tma.cuh"

constexpr u32 X_BOXES = STEPS / 4, X_BOX_BYTES = TILE_M * ROW_BYTES;

// From the ring's base. The boxes of x and the codes are swizzled, and each of their buffers starts on 1024 bytes.
constexpr u32 CODES_AT = STAGES * X_BOXES * X_BOX_BYTES;
constexpr u32 RECORDS_AT = CODES_AT + STAGES * WARPGROUPS * CODE_BYTES;
constexpr u32 RING_BARRIERS_AT = CODES_AT + STAGES * WARPGROUPS * STRIP_BYTES;
constexpr u32 RING_BYTES = RING_BARRIERS_AT + 16 * STAGES;

using Sums = float[TILE_M / 2];

struct Ring {
  u32 base, slot = 0, parity = 0;

  DEVICE u32 x() const { return base + slot * X_BOXES * X_BOX_BYTES; }
  DEVICE u32 codes(u32 warpgroup) const { return base + CODES_AT + (slot * WARPGROUPS + warpgroup) * CODE_BYTES; }
  DEVICE u32 scales(u32 warpgroup) const {
    return base + RECORDS_AT + (slot * WARPGROUPS + warpgroup) * (SCALE_BYTES + ZERO_BYTES);
  }
  DEVICE u32 zeros(u32 warpgroup) const { return scales(warpgroup) + SCALE_BYTES; }
  DEVICE Reader reader(u32 warpgroup, float2 row_factors) const {
    return {codes(warpgroup), scales(warpgroup), threadIdx.x / 32 % 4, threadIdx.x % 32, row_factors};
  }
  DEVICE u32 full() const { return base + RING_BARRIERS_AT + 16 * slot; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, parity ^= 1;
  }

  DEVICE void skip(u32 stages) { parity ^= (slot + stages) / STAGES % 2, slot = (slot + stages) % STAGES; }

  // For one thread: the instruction takes a uniform address, so a lane for each barrier would be a slow loop.
  DEVICE void init_barriers(u32 producers) const {
    UNROLL
    for (u32 each = 0; each < STAGES; ++each) {
      barrier_init(Ring{base, each}.full(), producers);
      barrier_init(Ring{base, each}.empty(), 4 * WARPGROUPS);
    }
  }

  // Requests what is packed of a stage of a quantized weight's strip: all but 8-bit codes, which come as a box.
  template <bool ONCE = false>
  DEVICE void load_packed(u32 warpgroup, const u8* all_codes, const u8* all_scales, const u8* all_zeros, u32 chunks,
                          u32 strip, u32 stage) const {
    const u32 index = strip * chunks * (CHUNK / STAGE_K) + stage;
    if (CODE_BITS == 4) load_bytes<ONCE>(codes(warpgroup), all_codes + u64(index) * CODE_BYTES, CODE_BYTES, full());
    const u64 record = first_record(strip, index);
    if (GROUP) load_bytes<ONCE>(scales(warpgroup), all_scales + record * STRIP * sizeof(SCALE_T), SCALE_BYTES, full());
    if (ZERO_POINTS) load_bytes<ONCE>(zeros(warpgroup), all_zeros + record * STRIP, ZERO_BYTES, full());
  }
};
