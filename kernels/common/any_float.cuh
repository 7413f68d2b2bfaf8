// Routing weights, whose type is chosen at run time, so that warming up need not know it.
#pragma once
#include "common/runs.cuh"

enum AnyFloat { FLOAT64, FLOAT32, FLOAT16, BFLOAT16 };  // as WIDE_FLOATS in pycublaslt/dtypes.py

// Calls `work` with a value of that type.
template <class Work> DEVICE void with_float_type(i64 type, Work work) {
  if (type == FLOAT32) work(float{});
  else if (type == BFLOAT16) work(__nv_bfloat16{});
  else if (type == FLOAT16) work(__half{});
  else work(double{});
}

template <class Real> DEVICE Real read_any_float(const char* from, i64 type) {
  Real value;
  with_float_type(type, [&](auto zero) { value = widen<Real>(read_element<decltype(zero)>(from)); });
  return value;
}
