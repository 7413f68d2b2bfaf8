// Copies the matrices at the addresses in `table` into one dense `stack` or, with TO_LIST, back. A thread moves one
// WORD_T. A matrix has `rows` x `columns` runs of `words` contiguous ones.
#include "common/numbers.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;

struct Arguments {
  char** table;
  WORD_T* stack;
  double alpha, beta;
  i64 total, rows, columns, words, row_step, column_step;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_listed(const __grid_constant__ Arguments args) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 run = index / args.words, line = run / args.columns, matrix = line / args.rows;
  wait_for_previous_kernel();
  if (index >= args.total) return;
  char* start =
      args.table[matrix] + (line - matrix * args.rows) * args.row_step + (run - line * args.columns) * args.column_step;
  WORD_T& listed = reinterpret_cast<WORD_T*>(start)[index - run * args.words];
  if (TO_LIST) listed = args.stack[index];
  else args.stack[index] = listed;
}
