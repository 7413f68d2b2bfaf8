// The scalar steps of loss scaling, for one thread. Setting: UPDATE is 0 to turn the gradients' largest magnitude
// into the overflow flag, and 1 to move the scale by that flag.
#include "common/numbers.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  float *flag, *scale;
  int* clean_steps;
  double alpha, beta;
  float growth, backoff;
  i64 interval;
};

extern "C" __global__ void loss_scale(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  if (!UPDATE) {
    *args.flag = !isfinite(*args.flag);
  } else if (*args.flag != 0) {
    *args.scale = max(*args.scale * args.backoff, 1.0f);
    *args.clean_steps = 0;
  } else if (++*args.clean_steps >= args.interval) {
    if (isfinite(*args.scale * args.growth)) *args.scale *= args.growth;
    *args.clean_steps = 0;
  }
}
