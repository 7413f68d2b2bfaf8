// Packs a strided matrix of one code a byte, a thread for each word, and reports the first code that is not valid.
#include "packed_weight.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
  const u8* codes;
  u32* packed;
  u64* first_invalid;  // row * K + column; all ones to begin with
  double alpha, beta;
  i64 row_step, column_step, n, k;
};

extern "C" __global__ void __launch_bounds__(THREADS) pack_codes(const __grid_constant__ Arguments args) {
  const u32 chunks = ceil_div(args.k, CHUNK), row_words = chunks * CHUNK / 4;
  const u64 word = u64(blockIdx.x) * THREADS + threadIdx.x, tile = word / 512;
  const u32 first_row = CODE_BITS == 8 ? word / row_words : tile / (2 * chunks) * 64 + word / 128 % 4 * 16 + word / 16 % 8;
  const u32 first_column = CODE_BITS == 8 ? word % row_words / 4 * 16 + word % 4 * 2
                                          : tile % (2 * chunks) * 64 + word % 4 * 16 + word / 4 % 4 * 2;
  wait_for_previous_kernel();

  u32 packed = 0;
  UNROLL for (u32 i = 0; i < 32 / CODE_BITS; ++i) {
    const u32 row = first_row + (CODE_BITS == 4) * (i % 2 * 8);
    const u32 column = first_column + (CODE_BITS == 8 ? i % 2 * 8 + i / 2 : i / 2 % 2 * 8 + i / 4);
    const u32 code = row < args.n && column < args.k ? args.codes[row * args.row_step + column * args.column_step] : 0;
    if (code >> CODE_BITS || (CODE == FP8_E4M3 && (code & 0x7f) == 0x7f)) atomicMin(args.first_invalid, row * args.k + column);
    packed |= code << i * CODE_BITS;
  }
  args.packed[word] = packed;
}
