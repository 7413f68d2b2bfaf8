// The activations, numbered as in pycublaslt/steps/activations.py.
#pragma once
#include "common/numbers.cuh"

enum Activation { IDENTITY, RELU, GELU, GELU_ERF, SILU, RELU2 };

// `__expf` and `__fdividef` would each spend three more instructions on subnormals, which vanish beside the 1 here.
DEVICE float sigmoid(float x) {
  float power, gate;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gate) : "f"(1.0f + power));
  return gate;
}
DEVICE double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

// GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)), which does not cancel for negative x.
constexpr double GELU_LINEAR = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double GELU_CUBIC = GELU_LINEAR * 0.044715;

template <class Real> DEVICE Real normal_cdf(Real x) {
  return Real(0.5) + Real(0.5) * erf(x * Real(0.7071067811865476));
}

template <class Real> DEVICE Real activate(int activation, Real x) {
  switch (activation) {
    case RELU: return x < 0 ? Real(0) : x;  // keeps a NaN, as cuBLASLt does
    case GELU: return x * sigmoid(x * (Real(GELU_LINEAR) + Real(GELU_CUBIC) * x * x));
    case GELU_ERF: return x * normal_cdf(x);
    case SILU: return x * sigmoid(x);
    case RELU2: return x < 0 ? Real(0) : x * x;
    default: return x;
  }
}

// The derivative. Far from zero, the gate's own slope is an exact 0 that a huge x must not turn into NaN.
template <class Real> DEVICE Real slope(int activation, Real x) {
  const Real near = min(max(x, Real(-64)), Real(64));  // a NaN goes on through the gate
  switch (activation) {
    case RELU: return x > 0 ? Real(1) : x <= 0 ? Real(0) : x;
    case GELU: {
      const Real gate = sigmoid(x * (Real(GELU_LINEAR) + Real(GELU_CUBIC) * x * x));
      return gate + gate * (1 - gate) * near * (Real(GELU_LINEAR) + Real(3 * GELU_CUBIC) * near * near);
    }
    case GELU_ERF: return normal_cdf(x) + near * Real(0.3989422804014327) * exp(Real(-0.5) * near * near);
    case SILU: {
      const Real gate = sigmoid(x);
      return gate + gate * (1 - gate) * near;
    }
    case RELU2: return x < 0 ? Real(0) : 2 * x;
    default: return 1;
  }
}

// Branches once on an activation chosen at run time, and passes `work` a constant.
template <class Work> DEVICE void with_activation(int activation, Work work) {
  if (activation == IDENTITY) work(IDENTITY);
  else if (activation == SILU) work(SILU);
  else if (activation == GELU) work(GELU);
  else if (activation == RELU) work(RELU);
  else if (activation == RELU2) work(RELU2);
  else work(GELU_ERF);
}
