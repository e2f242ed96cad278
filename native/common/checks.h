/* A second line of defence: Python has already refused bad input in its callers' terms. */
#ifndef FEWBITS_COMMON_CHECKS_H
#define FEWBITS_COMMON_CHECKS_H

#include "fewbits.h"

fb_status fb_check_dtype(fb_dtype dtype);
fb_status fb_check_tiles(const fb_format* format); /* of trellis codes */
fb_status fb_check_shape(int64_t rows, int64_t cols);

/* The format, shape and block sizes; not the addresses. */
fb_status fb_check_layout(const fb_weight* weight);

/* The layout, and that every part it needs has an address. */
fb_status fb_check_weight(const fb_weight* weight);

/* A plan that has been made, and what fb_multiply is given for it. */
struct fb_operands;
fb_status fb_check_operands(const fb_plan* plan, const struct fb_operands* operands);

#endif
