// out = activation(gate + gate_bias) * (up + up_bias) and, with dy, the gradients of gate and up. A thread takes a run.
//
// Settings: a type for each operand (Absent leaves it out), REAL, those of gating.cuh, and PAIRED, which is 1 if gate
// and up, and their gradients, are alternate runs of one array.
#include "common/gating.cuh"
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

constexpr int THREADS = 256;
enum Role { GATE, UP, GATE_BIAS, UP_BIAS, DY, OUT, GATE_GRAD, UP_GRAD, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 rows, columns;  // of one matrix of results
  i64 runs;           // in the whole batch
  Matrix matrix[ROLES];
};

using Values = REAL[1][RUN];

struct Place {
  i64 batch, row, column;

  template <class T> DEVICE Runs<T, 1> run_of(const Arguments& args, Role role) const {
    const Matrix& matrix = args.matrix[role];
    const bool paired = PAIRED && (role <= UP || role >= GATE_GRAD), is_bias = role == GATE_BIAS || role == UP_BIAS;
    Runs<T, 1> runs;
    matrix.aim(runs, 0, args.base[role] + batch * matrix.batch, is_bias ? 0 : row, paired ? 2 * column : column);
    return runs;
  }
  template <class T> DEVICE void load(Values& values, const Arguments& args, Role role) const {
    if constexpr (present<T>) run_of<T>(args, role).load(values);
  }
  template <class T> DEVICE void store(const Values& values, const Arguments& args, Role role) const {
    if constexpr (present<T>) run_of<T>(args, role).store(values);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gate(const __grid_constant__ Arguments args) {
  const i64 run = i64(blockIdx.x) * THREADS + threadIdx.x, row_runs = (args.columns + RUN - 1) / RUN;
  const i64 line = run / row_runs, batch = line / args.rows;
  const Place place{batch, line - batch * args.rows, (run - line * row_runs) * RUN};
  wait_for_previous_kernel();
  if (run >= args.runs) return;

  Values gates, ups, gate_biases = {}, up_biases = {}, dy = {}, out, gate_grad, up_grad;
  place.load<GATE_T>(gates, args, GATE);
  place.load<UP_T>(ups, args, UP);
  place.load<GATE_BIAS_T>(gate_biases, args, GATE_BIAS);
  place.load<UP_BIAS_T>(up_biases, args, UP_BIAS);
  place.load<DY_T>(dy, args, DY);
  UNROLL
  for (int i = 0; i < RUN; ++i) {
    const Gating<REAL> halves(ACTIVATION, gates[0][i] + gate_biases[0][i], ups[0][i] + up_biases[0][i]);
    out[0][i] = halves.activated * halves.up;
    gate_grad[0][i] = dy[0][i] * halves.up * halves.gate_slope;
    up_grad[0][i] = dy[0][i] * halves.activated * halves.up_slope;
  }
  place.store<OUT_T>(out, args, OUT);
  place.store<GATE_GRAD_T>(gate_grad, args, GATE_GRAD);
  place.store<UP_GRAD_T>(up_grad, args, UP_GRAD);
}
