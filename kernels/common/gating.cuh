// What a gate does to its two halves. The settings CLAMP_LIMIT and CLAMP_ALPHA, if given, make it a clamped SwiGLU.
#pragma once
#include "common/activations.cuh"

// The result is `activated * up`. Each slope is that factor's, by its own half.
template <class Real> struct Gating {
  Real activated, up, gate_slope, up_slope = 1;

  DEVICE Gating(int activation, Real gate, Real plain_up) : up(plain_up) {
#ifdef CLAMP_LIMIT
    constexpr Real LIMIT = CLAMP_LIMIT, ALPHA = CLAMP_ALPHA;
    const Real clamped = gate > LIMIT ? LIMIT : gate;  // these comparisons keep a NaN
    activated = clamped * sigmoid(ALPHA * clamped);
    gate_slope = gate > LIMIT ? 0 : slope(SILU, ALPHA * clamped);
    up_slope = abs(up) > LIMIT ? 0 : 1;
    up = (up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1;
#else
    activated = activate(activation, gate);
    gate_slope = slope(activation, gate);
#endif
  }
};
