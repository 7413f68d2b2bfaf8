// Packs a strided matrix of codes, a thread for each word, and reports the first code that is not valid.
#include "ptx/pdl.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 THREADS = 256;

// How the given codes lie in their words; pycublaslt/quant/fields.py explains it.
struct Fields {
  i64 row_step, column_step, row_shift, column_shift, bits;
  u64 order;
  i64 flip;

  DEVICE u32 read(const u8* words, u32 row, u32 column) const {
    const u32 position = row & ((1 << row_shift) - 1) | column & ((1 << column_shift) - 1);
    const u32 bit = (order >> 4 * position & 15) * bits;
    const u32 byte = words[(row >> row_shift) * row_step + (column >> column_shift) * column_step + bit / 8];
    return (byte >> bit % 8 & ((1 << bits) - 1)) ^ flip;
  }
};

struct Arguments {
  const u8* codes;
  const int* column_order;  // or null, if the codes are in that order already
  u32* packed;
  u64* first_invalid;  // or null; row * K + column, and all ones to begin with
  double alpha, beta;
  i64 n, k;
  Fields fields;
};

extern "C" __global__ void __launch_bounds__(THREADS) pack_codes(const __grid_constant__ Arguments args) {
  const u32 chunks = ceil_div(args.k, CHUNK), row_words = chunks * CHUNK / 4;
  const u64 word = u64(blockIdx.x) * THREADS + threadIdx.x, tile = word / 512;
  const u32 first_row =
      CODE_BITS == 8 ? word / row_words : tile / (2 * chunks) * 64 + word / 128 % 4 * 16 + word / 16 % 8;
  const u32 first_column = CODE_BITS == 8 ? word % row_words / 4 * 16 + word % 4 * 2
                                          : tile % (2 * chunks) * 64 + word % 4 * 16 + word / 4 % 4 * 2;
  wait_for_previous_kernel();

  u32 packed = 0;
  UNROLL
  for (u32 i = 0; i < 32 / CODE_BITS; ++i) {
    const u32 row = first_row + (CODE_BITS == 4) * (i % 2 * 8);
    const u32 column = first_column + (CODE_BITS == 8 ? i % 2 * 8 + i / 2 : i / 2 % 2 * 8 + i / 4);
    if (row >= args.n || column >= args.k) continue;
    const u32 code = args.fields.read(args.codes, row, args.column_order ? args.column_order[column] : column);
    if (args.first_invalid && (code >> CODE_BITS || !Code::is_finite(code)))
      atomicMin(args.first_invalid, row * args.k + column);
    packed |= code << i * CODE_BITS;
  }
  args.packed[word] = packed;
}
