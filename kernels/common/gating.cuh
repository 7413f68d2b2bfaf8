// What a gate does to its two halves. The settings CLAMP_MODE, CLAMP_LIMIT, CLAMP_UP_LIMIT, CLAMP_ALPHA and
// CLAMP_UP_OFFSET, if given, make it a clamped SwiGLU, for which pycublaslt/layers/experts.py has the formulas.
#pragma once
#include "common/activations.cuh"

enum ClampMode { CLAMPS_INPUT, CLAMPS_OUTPUT, CLAMPS_SOFTLY };

// The result is `activated * up`. Each slope is that factor's, by its own half.
template <class Real> struct Gating {
  Real activated, up, gate_slope, up_slope = 1;

  DEVICE Gating(int activation, Real gate, Real plain_up) : up(plain_up) {
#ifdef CLAMP_MODE
    constexpr Real LIMIT = CLAMP_LIMIT, UP_LIMIT = CLAMP_UP_LIMIT, ALPHA = CLAMP_ALPHA;
    if (CLAMP_MODE == CLAMPS_SOFTLY) {
      const Real ratio = tanh(gate * (1 / LIMIT)), up_ratio = tanh(up * (1 / UP_LIMIT)), share = sigmoid(ALPHA * gate);
      activated = LIMIT * ratio * share, up = UP_LIMIT * up_ratio;
      gate_slope = share * (1 - ratio * ratio) + activated * ALPHA * (1 - share), up_slope = 1 - up_ratio * up_ratio;
    } else {  // these comparisons keep a NaN
      const Real input = CLAMP_MODE == CLAMPS_INPUT && gate > LIMIT ? LIMIT : gate;
      activated = input * sigmoid(ALPHA * input);
      gate_slope = (CLAMP_MODE == CLAMPS_INPUT ? gate : activated) > LIMIT ? 0 : slope(SILU, ALPHA * input);
      if (CLAMP_MODE == CLAMPS_OUTPUT && activated > LIMIT) activated = LIMIT;
      up_slope = abs(up) > UP_LIMIT ? 0 : 1;
      up = up > UP_LIMIT ? UP_LIMIT : up < -UP_LIMIT ? -UP_LIMIT : up;
    }
    up += Real(CLAMP_UP_OFFSET);
#else
    activated = activate(activation, gate);
    gate_slope = slope(activation, gate);
#endif
  }
};
