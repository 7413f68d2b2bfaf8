from tests.support import emulation

if emulation.EMULATED:  # here, so that it reaches pytest's workers and the fuzzers' alike
    emulation.emulate(emulation.EMULATED)
