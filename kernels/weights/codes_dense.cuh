// A dense weight of 16 bits, which the decode and prefill kernels read where the caller has it.
struct Code : CodeDefaults {
  static constexpr float GAIN = 1;
  static DEVICE u32 pair(u32 word, u32, u32) { return word; }
};
