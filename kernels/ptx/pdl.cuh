// Programmatic dependent launch (PDL): a kernel may start before the previous one has finished.
#pragma once
#include "common/numbers.cuh"

// Returns once the previous kernel has finished, and its writes are visible.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and run up to its own wait.
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
