// Unsigned integers of 4 or 8 bits, less a zero point. codes.cuh explains the members.
struct Code : CodeDefaults {
  static constexpr u32 FIXED_ZERO = 1 << (CODE_BITS - 1);
  static constexpr bool IS_INTEGER = true;
  static constexpr float LARGEST = FIXED_ZERO - 1;

  static DEVICE float value(u32 code, u32 zero) {
    return __uint_as_float(0x4b000000 | code) - __uint_as_float(0x4b000000 | zero);  // a conversion is slower
  }

  static DEVICE u32 encode(float steps, float zero) {
    return min(max(rintf(steps) + zero, 0.0f), float((1 << CODE_BITS) - 1));
  }

#ifdef FP16
  // An integer OR-ed into the mantissa of 1024 (float16) or 128 (bfloat16) is added exactly. Eight bits do not fit the
  // latter, but by themselves they read as a multiple of 2^-133, which one multiplication brings into range.
  static constexpr bool AS_SUBNORMAL = CODE_BITS == 8 && !FP16;
  static constexpr u32 MAGIC = AS_SUBNORMAL ? 0 : power_pair(FP16 ? 10 : 7),
                       FACTOR = power_pair(AS_SUBNORMAL ? 126 : 0);
  static constexpr float GAIN = AS_SUBNORMAL ? 0x1p7f : 1, E4M3_GAIN = 0x1p9f;

  // The addend that takes off the zero point in byte `which` of `zeros`.
  static DEVICE u32 minus_zero(u32 zeros, u32 which) {
    if (!ZERO_POINTS) return SIGNS | (AS_SUBNORMAL ? power_pair(0) : MAGIC | FIXED_ZERO * 0x10001u);
    const u32 pair = __byte_perm(zeros, MAGIC | SIGNS, which ? 0x5151 : 0x5050);
    return AS_SUBNORMAL ? fma_pair(pair, FACTOR, SIGNS) : pair;
  }

  static DEVICE u32 pair(u32 word, u32 i, u32 zero) {
    if (CODE_BITS == 4) return fma_pair(insert<0x000f000f>(word >> 4 * i, MAGIC), FACTOR, zero);
    return fma_pair(__byte_perm(word, MAGIC, i / 2 ? 0x5351 : 0x5250), FACTOR, zero);
  }

  // For 4 bits. The E4M3 with bits b <= 15 is b * 2^-9, so an integer needs only its sign and magnitude.
  static DEVICE u32 e4m3(u32 word, u32 half, u32 zeros) {
    const u32 codes = word >> 4 * half & 0x0f0f0f0f;
    const u32 signs = ZERO_POINTS ? zeros + 0x7f7f7f7f - codes : ~(word << (half ? 0 : 4));
    return signs & 0x80808080 | __vabsdiffu4(codes, zeros);
  }
#endif
};
