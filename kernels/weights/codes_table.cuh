// 4-bit codes for any 16 values up to 1 in size. codes.cuh explains the members, but `pair` rounds them. Settings:
//   CODE_TABLE       the values
//   ASCENDING_CODES  a nibble for each code, from that of the least value
__device__ const float CODE_VALUES[16] = {CODE_TABLE};

struct Code : CodeDefaults {
  static constexpr float LARGEST = 1;

  static DEVICE constexpr float constant(u32 code) {
    constexpr float VALUES[16] = {CODE_TABLE};
    return VALUES[code];
  }
  static DEVICE constexpr u32 ranked(u32 rank) { return u64(ASCENDING_CODES) >> 4 * rank & 15; }

  static DEVICE float value(u32 code, u32) { return CODE_VALUES[code]; }

  static DEVICE u32 encode(float steps, float) {
    u32 rank = 0;
    UNROLL
    for (u32 i = 0; i < 15; ++i) rank += steps > (constant(ranked(i)) + constant(ranked(i + 1))) / 2;
    return ranked(rank);
  }

#ifdef FP16
  static constexpr float GAIN = 1;

  // The nearest 16-bit float. No value is subnormal there.
  static DEVICE constexpr u32 bits_of(float value) {
    constexpr u32 MANTISSA = FP16 ? 10 : 7;
    double size = value < 0 ? -value : value;
    u32 exponent = FP16 ? 15 : 127;
    for (; size && size < 1; size *= 2) --exponent;
    return size ? (value < 0) << 15 | (exponent << MANTISSA) + u32((size - 1) * (1 << MANTISSA) + 0.5) : 0;
  }

  // That byte of the values of four codes from `first`.
  static DEVICE constexpr u32 bytes_of(u32 first, u32 byte) {
    u32 bytes = 0;
    for (u32 i = 0; i < 4; ++i) bytes |= (bits_of(constant(first + i)) >> 8 * byte & 255) << 8 * i;
    return bytes;
  }

  // Unlike __byte_perm, it does not mask the selector. A nibble with its top bit set spreads its byte's sign.
  static DEVICE u32 permute(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
  }

  // One permutation looks four codes up in half of the table. `upper` has all ones in the bytes of codes from 8.
  template <u32 BYTE> static DEVICE u32 look_up(u32 selector, u32 upper) {
    constexpr u32 A = bytes_of(0, BYTE), B = bytes_of(4, BYTE), C = bytes_of(8, BYTE), D = bytes_of(12, BYTE);
    return permute(A, B, selector) & ~upper | permute(C, D, selector) & upper;
  }

  // Registers 2 j and 2 j + 1 share all but the last step, for the codes in bytes j and j + 2.
  static DEVICE u32 pair(u32 word, u32 i, u32) {
    const u32 selector = permute(word & 0x77777777, 0, i / 2 ? 0x31 : 0x20);
    const u32 upper = permute(word << 4, word, i / 2 ? 0xfbd9 : 0xeac8);
    return permute(look_up<0>(selector, upper), look_up<1>(selector, upper), i % 2 ? 0x7351 : 0x6240);
  }

  // The same for a whole warp, whose lanes hold the table twice, since a shuffle reads five bits of its index.
  static DEVICE u32 shuffled_pair(u32 word, u32 i, u32 lane) {
    const u32 held = pair(lane % 16, 0, 0) & 0xffff;
    // One multiply-add joins the halves. A shift and an or would add to the ALU's work, which is the limit.
    return __shfl_sync(~0u, held, word >> 4 * i) + __shfl_sync(~0u, held, word >> 4 * (i + 4)) * 65536;
  }
#endif
};
