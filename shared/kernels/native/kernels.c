// The CPU's 8-bit kernels, as one library. It needs only malloc, memcpy and the like from libc.
#include "decoder.h"
#include "encoder.h"
