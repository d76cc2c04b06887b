/* 128-bit vectors with no intrinsics, tiled for the 32 registers of 64-bit Arm. */
#define FORM portable_form
#define LANES 4
#define PANEL_VECTORS 4
#define TILE_ROWS 6
#define SPAN_VECTORS 4
#include "form.h"

INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
    return (vec){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                 fmaf(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

INLINE vec load_float16(const uint16_t *from) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    uvec bits = __builtin_convertvector(*(const halves *)from, uvec);
    uvec magnitude = (uvec)((vec)((bits & 0x7FFF) << 13) * 0x1p112f);
    uvec not_finite = (uvec)((bits & 0x7C00) == 0x7C00) & 0x7F800000;
    return (vec)(magnitude | not_finite | (bits & 0x8000) << 16);
}

INLINE vec load_int8(const int8_t *from) {
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(__builtin_convertvector(*(const bytes *)from, ivec), vec);
}
