// out = (activation(alpha * a_scale * b_scale * source + beta * c + bias) + residual) / out_scale, for any strides.
// With a source alone it is a copy or a cast. A source smaller than out is padded with zeros.
// The operands ALPHA and BETA are single values on the device. The first is a further factor, and the second is beta.
//
// Settings: a type for each operand (SOURCE_T and so on; Absent leaves its term out), REAL for the arithmetic,
// ACTIVATION, ALPHA_POWER (1 multiplies by alpha, -1 divides, 0 ignores it), ONE_OUT_SCALE if that has one value,
// AXES for the number of axes before the columns, and RUNS for the runs that a thread takes.
#include "common/activations.cuh"
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;
enum Role { SOURCE, A_SCALE, B_SCALE, ALPHA, C, BETA, BIAS, PREACTIVATION, RESIDUAL, OUT_SCALE, AMAX_OUT, OUT, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 sizes[AXES], columns, source_rows, source_columns;
  i64 fill;       // stands for an absent source
  i64 lines;      // the product of `sizes`
  i64 parts;      // groups of runs in a row
  i64 lane_bits;  // 2^lane_bits threads interleave their runs, so that scalar accesses still coalesce
  i64 downwards;  // neighbouring threads take neighbouring rows, for a source that is contiguous that way
  struct {
    i64 outer[AXES], column, vectorizable;
  } strides[ROLES];
};

struct Place {
  i64 index[AXES], column;
  bool exists;
};

DEVICE Place locate(const Arguments& args, int run) {
  u64 line, part, lane = 0;
  if (args.downwards) {
    const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
    line = thread % args.lines;
    part = thread / args.lines * RUNS + run;
  } else {
    const u64 thread = (u64(blockIdx.x) * RUNS + run) * THREADS + threadIdx.x, group = thread >> args.lane_bits;
    lane = thread - (group << args.lane_bits);
    line = group / args.parts;
    part = group - line * args.parts;
  }
  Place place;
  place.exists = line < args.lines;
  place.column = (part * RUN << args.lane_bits) + lane;
  UNROLL
  for (int axis = AXES - 1; axis > 0; --axis) {
    place.index[axis] = line % args.sizes[axis];
    line /= args.sizes[axis];
  }
  place.index[0] = line;
  return place;
}

template <class T> DEVICE Runs<T, RUNS> runs_of(const Arguments& args, Role role, const Place* places) {
  const auto& strides = args.strides[role];
  Runs<T, RUNS> runs;
  runs.step = strides.column << args.lane_bits;
  runs.vectorizable = strides.vectorizable;
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    const Place& place = places[r];
    runs.start[r] = args.base[role] + place.column * strides.column;
    UNROLL
    for (int axis = 0; axis < AXES; ++axis) runs.start[r] += place.index[axis] * strides.outer[axis];
    const bool inside = place.exists && (role != SOURCE || place.index[AXES - 1] < args.source_rows);
    const i64 left = (role == SOURCE ? args.source_columns : args.columns) - place.column;
    runs.length[r] = inside && left > 0 ? min(((left - 1) >> args.lane_bits) + 1, i64(RUN)) : 0;
  }
  return runs;
}

using Values = REAL[RUNS][RUN];

template <class Change> DEVICE void each(Values& values, Change change) {
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    UNROLL
    for (int i = 0; i < RUN; ++i) values[r][i] = change(values[r][i]);
  }
}

template <class T, class Combine>
DEVICE void combine(Values& values, const Arguments& args, Role role, const Place* places, Combine with) {
  if constexpr (present<T>) {
    Values others;
    runs_of<T>(args, role, places).load(others);
    UNROLL
    for (int r = 0; r < RUNS; ++r) {
      UNROLL
      for (int i = 0; i < RUN; ++i) values[r][i] = with(values[r][i], others[r][i]);
    }
  }
}

template <class T> DEVICE void store(const Values& values, const Arguments& args, Role role, const Place* places) {
  if constexpr (present<T>) runs_of<T>(args, role, places).store(values);
}

template <class T> DEVICE REAL single(const Arguments& args, Role role, REAL otherwise) {
  if constexpr (present<T>) return widen<REAL>(read_element<T>(args.base[role]));
  else return otherwise;
}

DEVICE void record_amax(const Values& values, const int* lengths, u32* amax) {
  u32 largest = 0;
  UNROLL
  for (int r = 0; r < RUNS; ++r) {
    UNROLL
    for (int i = 0; i < RUN; ++i)
      if (i < lengths[r]) largest = max(largest, magnitude_bits(values[r][i]));
  }
  largest = warp_max(largest);
  // Reading first spares most warps the atomic.
  if (threadIdx.x % 32 == 0 && largest > *static_cast<volatile u32*>(amax)) atomicMax(amax, largest);
}

extern "C" __global__ void __launch_bounds__(THREADS) finish(const __grid_constant__ Arguments args) {
  Place places[RUNS];
  UNROLL
  for (int r = 0; r < RUNS; ++r) places[r] = locate(args, r);
  const REAL alpha = args.alpha;
  const auto times = [](REAL x, REAL y) { return x * y; };
  const auto plus = [](REAL x, REAL y) { return x + y; };
  wait_for_previous_kernel();

  const REAL beta = single<BETA_T>(args, BETA, args.beta), factor = single<ALPHA_T>(args, ALPHA, 1);
  Values values = {};
  if (!present<SOURCE_T>) each(values, [&](REAL) { return REAL(args.fill); });
  combine<SOURCE_T>(values, args, SOURCE, places, [](REAL, REAL x) { return x; });
  combine<A_SCALE_T>(values, args, A_SCALE, places, times);
  combine<B_SCALE_T>(values, args, B_SCALE, places, times);
  if (ALPHA_POWER) each(values, [=](REAL x) { return ALPHA_POWER > 0 ? alpha * x : x / alpha; });
  if (present<ALPHA_T>) each(values, [=](REAL x) { return factor * x; });
  if (beta != 0) combine<C_T>(values, args, C, places, [=](REAL x, REAL c) { return x + beta * c; });
  combine<BIAS_T>(values, args, BIAS, places, plus);
  store<PREACTIVATION_T>(values, args, PREACTIVATION, places);
  each(values, [](REAL x) { return activate(ACTIVATION, x); });
  combine<RESIDUAL_T>(values, args, RESIDUAL, places, plus);

  const auto out = runs_of<OUT_T>(args, OUT, places);
  if (present<AMAX_OUT_T>) record_amax(values, out.length, reinterpret_cast<u32*>(args.base[AMAX_OUT]));
  if (present<OUT_SCALE_T> && ONE_OUT_SCALE) {
    const REAL scale = read_element<float>(args.base[OUT_SCALE]);
    each(values, [=](REAL x) { return x / scale; });
  } else {
    combine<OUT_SCALE_T>(values, args, OUT_SCALE, places, [](REAL x, REAL scale) { return x / scale; });
  }
  out.store(values);
}
