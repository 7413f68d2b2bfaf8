// Writes a weight's codes as plain rows, a thread for each byte. With two in a byte, the even column is the low half.
#include "ptx/pdl.cuh"
#include "weights/packed_weight.cuh"

constexpr u32 THREADS = 256;

struct Arguments {
  const u32* packed;
  u8* codes;
  double alpha, beta;
  i64 n, k, per_byte;
};

extern "C" __global__ void __launch_bounds__(THREADS) unpack_codes(const __grid_constant__ Arguments args) {
  const u64 byte = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 width = ceil_div(args.k, args.per_byte), row = byte / width, first_column = byte % width * args.per_byte;
  wait_for_previous_kernel();
  if (row >= args.n) return;

  u32 codes = 0;
  for (u32 i = 0; i < args.per_byte; ++i) {
    const CodePlace place(row, first_column + i, ceil_div(args.k, CHUNK));
    codes |= (args.packed[place.word] >> place.bit & ((1 << CODE_BITS) - 1)) << 4 * i;
  }
  args.codes[byte] = codes;
}
