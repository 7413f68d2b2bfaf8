// What the kernels share that go between tokens and their experts' sorted rows. Settings: REAL, and a type for each
// operand but the routing weights and their gradient; Absent leaves it out.
#pragma once
#include "common/runs.cuh"

// As in pycublaslt/steps/routing.py.
enum Role { ROWS, PLACES, WEIGHTS, RESIDUAL, DY, OUT, WEIGHTS_GRAD, ROLES };
enum WeightType { FLOAT64, FLOAT32, FLOAT16, BFLOAT16 };

struct Arguments {
  char* base[ROLES];
  double alpha, beta;
  i64 tokens, top_k, columns;
  i64 weights_type;  // chosen at run time, so that warming up need not know it
  Matrix matrix[ROLES];
};

using Values = REAL[1][RUN];

// Negative for a pair that is skipped.
DEVICE int place_of(const Arguments& args, i64 token, i64 slot) {
  return reinterpret_cast<const int*>(args.base[PLACES])[token * args.top_k + slot];
}

// Calls `work` with a value of the routing weights' type.
template <class Work> DEVICE void with_weights_type(const Arguments& args, Work work) {
  if (args.weights_type == FLOAT32) work(float{});
  else if (args.weights_type == BFLOAT16) work(__nv_bfloat16{});
  else if (args.weights_type == FLOAT16) work(__half{});
  else work(double{});
}

DEVICE char* of_pair(const Arguments& args, Role role, i64 token, i64 slot) {
  return args.base[role] + token * args.matrix[role].row + slot * args.matrix[role].column;
}

// Without routing weights, it is 1.
DEVICE REAL weight_of(const Arguments& args, i64 token, i64 slot) {
  REAL weight = 1;
  if (args.base[WEIGHTS])
    with_weights_type(args, [&](auto type) {
      weight = widen<REAL>(read_element<decltype(type)>(of_pair(args, WEIGHTS, token, slot)));
    });
  return weight;
}

template <class T> DEVICE Runs<T, 1> run_at(const Arguments& args, Role role, i64 row, i64 column) {
  Runs<T, 1> runs;
  args.matrix[role].aim(runs, 0, args.base[role], row, column);
  return runs;
}
