// The cross entropy of each row of logits, by a block. With GRADIENTS, the logits are then replaced by `gain` times
// any factor of the row times the loss's derivative. Columns from `classes` on are padding, and get zeros.
//
// A logit z counts as scale * z or, with CAPPED, as cap * tanh(scale * z / cap). A row whose target is `ignored` gets
// zeros, and one whose target names no class gets NaN. Further settings: REAL and LOGITS_T.
#include "common/indices.cuh"
#include "common/norm.cuh"
#include "ptx/pdl.cuh"
#include "steps/block_rows.cuh"

enum Role { LOGITS, TARGETS, FACTORS, LOSSES, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  double scale, cap, gain;
  i64 classes, ignored;
  Matrix matrix[ROLES];
};

using Row = BlockRow<Arguments>;

DEVICE float power(float x) { return __expf(x); }
DEVICE double power(double x) { return exp(x); }

struct Score {
  REAL value, slope;

  DEVICE Score(const Arguments& args, REAL logit) : value(logit * REAL(args.scale)), slope(args.scale) {
    if (CAPPED) {
      const REAL ratio = tanh(logit * REAL(args.scale / args.cap));
      value = ratio * REAL(args.cap), slope *= 1 - ratio * ratio;
    }
  }
};

// The sum of exp(value - largest). `largest` starts finite, so that a logit of minus infinity adds nothing.
struct Softmax {
  REAL largest = -0x1p127, sum = 0;

  DEVICE void raise_to(REAL value) {
    if (value > largest) sum *= power(largest - value), largest = value;
  }
  DEVICE void join_lanes() {
    REAL top = largest;
    UNROLL
    for (int distance = 16; distance; distance /= 2) top = max(top, __shfl_xor_sync(~0u, top, distance));
    raise_to(top);
    sum = warp_sum(sum);
  }
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS) cross_entropy(const __grid_constant__ Arguments args) {
  const Row row{args, 0, blockIdx.x};
  const u32 parts = parts_of(args.matrix[LOGITS]);
  const int classes = args.classes;
  const REAL nan = __uint_as_float(0x7fc00000), minus_infinity = __uint_as_float(0xff800000);
  wait_for_previous_kernel();
  const i64 target = read_index(row.start(TARGETS), args.matrix[TARGETS].columns);
  const bool is_ignored = target == args.ignored, is_known = target >= 0 && target < classes;
  const REAL chosen = is_known ? widen<REAL>(reinterpret_cast<const LOGITS_T*>(row.start(LOGITS))[target]) : nan;

  Values values;
  Softmax softmax;
  NO_UNROLL
  for (u32 part = 0; part < parts && !is_ignored; ++part) {
    row.runs<LOGITS_T>(LOGITS, part).load(values);
    REAL largest = minus_infinity;
    each_element([&](int r, int i) {
      values[r][i] = int(Row::column(part, r)) + i < classes ? Score(args, values[r][i]).value : minus_infinity;
      largest = max(largest, values[r][i]);
    });
    softmax.raise_to(largest);
    each_element([&](int r, int i) { softmax.sum += power(values[r][i] - softmax.largest); });
  }
  const REAL chosen_score = Score(args, chosen).value;  // the barriers below keep its read ahead of any write
  softmax.join_lanes();
  softmax = {one_from_each_warp(softmax.largest, Softmax{}.largest), one_from_each_warp<1>(softmax.sum)};
  softmax.join_lanes();
  if (threadIdx.x == 0)
    *reinterpret_cast<REAL*>(row.start(LOSSES)) = is_ignored ? 0 : softmax.largest - chosen_score + log(softmax.sum);
  if (!GRADIENTS) return;

  REAL factor = is_known ? REAL(args.gain) : nan;
  if (args.base[FACTORS]) factor *= *reinterpret_cast<const REAL*>(row.start(FACTORS));
  const REAL inverse = 1 / softmax.sum;
  NO_UNROLL
  for (u32 part = parts; part--;) {  // backwards, since the end is likeliest to be in L2
    const auto runs = row.runs<LOGITS_T>(LOGITS, part);
    runs.load(values);
    each_element([&](int r, int i) {
      const int column = int(Row::column(part, r)) + i;
      const Score score(args, values[r][i]);
      const REAL error = power(score.value - softmax.largest) * inverse - (column == int(target));
      values[r][i] = column < classes && !is_ignored ? error * score.slope * factor : 0;
    });
    runs.store(values);
  }
}
