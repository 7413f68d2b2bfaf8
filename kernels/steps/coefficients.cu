// Writes alpha and beta in the type that cuBLASLt reads, which takes both from the device if it takes one from there.
// One that is Absent has the value that the launch gives, with its real part in `alpha` and the other in `beta`.
//
// Settings: ALPHA_T and BETA_T for the types of their parts, REAL, and PARTS, which is 2 for complex numbers.
#include "common/runs.cuh"
#include "ptx/pdl.cuh"

struct Arguments {
  char* given[2];
  REAL* out[2];
  double alpha, beta;
  double imaginary_sign[2];
};

template <class T> DEVICE void write(const Arguments& args, int which) {
  UNROLL
  for (int part = 0; part < PARTS; ++part) {
    REAL value = part ? args.beta : args.alpha;
    if constexpr (present<T>) value = widen<REAL>(read_element<T>(args.given[which] + part * sizeof(T)));
    args.out[which][part] = part ? value * REAL(args.imaginary_sign[which]) : value;
  }
}

extern "C" __global__ void coefficients(const __grid_constant__ Arguments args) {
  wait_for_previous_kernel();
  write<ALPHA_T>(args, 0), write<BETA_T>(args, 1);
}
