// FP4 with two bits of exponent. codes.cuh explains the members.
struct Code : CodeDefaults {
  static constexpr float LARGEST = 6;

  // The fields go to a half's places, and the product mends the exponent's bias.
  static DEVICE float value(u32 code, u32) {
    return float(__ushort_as_half((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
  }

  // It has steps of 0.5 up to 2, of 1 up to 4, then 6. Ties go to the even code.
  static DEVICE u32 encode(float steps, float) {
    const float size = min(abs(steps), 6.0f);
    return u32(size < 2   ? rintf(2 * size)
               : size < 4 ? rintf(size) + 2
                          : rintf(size / 2) + 4) |
           __float_as_uint(steps) >> 31 << 3;
  }

#ifdef FP16
  static constexpr float GAIN = FP16 ? 0x1p14f : 1, E4M3_GAIN = 0x1p6f;
  static constexpr int GAIN_BEFORE_SCALE = FP16 ? 14 : 0;

  static DEVICE u32 pair(u32 word, u32 i, u32) {
    constexpr u32 AT = FP16 ? 9 : 6;
    const u32 fields = 4 * i <= AT ? word << (AT - 4 * i) : word >> (4 * i - AT);
    return rebiased<1>(insert<0x00070007 << AT>(fields, word << (12 - 4 * i) & SIGNS));
  }

  static DEVICE u32 e4m3(u32 word, u32 half, u32) {
    return insert<0x1c1c1c1c>(half ? word >> 2 : word << 2, word << (half ? 0 : 4) & 0x80808080);
  }
#endif
};
