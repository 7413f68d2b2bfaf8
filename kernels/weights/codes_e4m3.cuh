// FP8 with four bits of exponent. codes.cuh explains the members.
struct Code : CodeDefaults {
  static constexpr bool IS_E4M3 = true;
  static constexpr float LARGEST = 448;

  static DEVICE bool is_finite(u32 code) { return (code & 0x7f) != 0x7f; }
  // The fields go to a half's places, and the product mends the exponent's bias.
  static DEVICE float value(u32 code, u32) {
    return float(__ushort_as_half((code & 0x80) << 8 | (code & 0x7f) << 7)) * 0x1p8f;
  }
  static DEVICE u32 encode(float steps, float) { return __nv_fp8_e4m3(steps).__x; }

#ifdef FP16
  static constexpr float GAIN = FP16 ? 0x1p8f : 1;

  static DEVICE u32 pair(u32 word, u32 i, u32) {
    constexpr u32 AT = FP16 ? 7 : 4;
    u32 extended;  // each byte with its sign above it
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(i / 2 ? 0xb391 : 0xa280));
    return rebiased<7>(extended << AT & (SIGNS | 0x007f007f << AT));
  }
#endif
};
