// What the kernels share that go between tokens and their experts' sorted rows. Settings: REAL, and a type for each
// operand but the routing weights and their gradient; Absent leaves it out.
#pragma once
#include "common/any_float.cuh"

// As in pycublaslt/steps/routing.py.
enum Role { ROWS, PLACES, WEIGHTS, RESIDUAL, DY, OUT, WEIGHTS_GRAD, ROLES };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tokens, top_k, columns;
  i64 weights_type;
  Matrix matrix[ROLES];
};

using Values = REAL[1][RUN];

// Negative for a pair that is skipped.
DEVICE int place_of(const Arguments& args, i64 token, i64 slot) {
  return reinterpret_cast<const int*>(args.base[PLACES])[token * args.top_k + slot];
}

DEVICE char* of_pair(const Arguments& args, Role role, i64 token, i64 slot) {
  return args.base[role] + token * args.matrix[role].row + slot * args.matrix[role].column;
}

// Without routing weights, it is 1.
DEVICE REAL weight_of(const Arguments& args, i64 token, i64 slot) {
  return args.base[WEIGHTS] ? read_any_float<REAL>(of_pair(args, WEIGHTS, token, slot), args.weights_type) : 1;
}

template <class T> DEVICE Runs<T, 1> run_at(const Arguments& args, Role role, i64 row, i64 column) {
  Runs<T, 1> runs;
  args.matrix[role].aim(runs, 0, args.base[role], row, column);
  return runs;
}
