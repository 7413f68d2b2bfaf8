// Copies 16-bit rows into sorted order, padded with zeros and, with REORDERED, with their columns in the order of their
// group's weight, which its column section gives. With SCALED, they are of bfloat16, and each column is multiplied by
// the factor of the weight's row that it will meet. A block takes a row.
#include "grouped/tiles.cuh"
#include "ptx/pdl.cuh"

constexpr u32 THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) gather_rows(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  const u32 row = blockIdx.x, group = find_tile<1>(args, row).group;
  if (group == args.groups) return;
  const u32 source = source_of(args, row);
  for (u32 column = threadIdx.x; column < (args.k + RUN - 1) / RUN * RUN; column += THREADS) {
    u16 bits = 0;
    if (column < args.k) {
      const u32 from = REORDERED ? section_of<u32>(args, COLUMN_SECTION, group)[column] : column;
      bits = read_element<u16>(element_at(args, X, source, from));
      if (SCALED) {
        const float factor = section_of<float>(args, FACTOR_SECTION, group)[column];
        bits = __bfloat16_as_ushort(__nv_bfloat16(__uint_as_float(bits << 16) * factor));
      }
    }
    *reinterpret_cast<u16*>(args.epilogue().at<u16>(OUT, row, column)) = bits;
  }
}
