// The int8 section of the kernel table.
#include "gpu/formats.cuh"
#include "gpu/int8/int8.cuh"

// HIP would copy a constant table to the GPU, where the functions that it names do not exist.
#ifndef __HIP_DEVICE_COMPILE__

#define ROW(name) {"int8_" #name, name##_supports, name##_cost, name##_launch}

using namespace fb::int8;

const fb_kernel fb_int8_kernels[] = {ROW(few_fma),
#ifndef FB_HIP
                                     ROW(few_mma),
#endif
                                     {}};

#endif
