/* Vectors of LANES floats, for whichever instruction set includes this. */
#pragma once

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for
#define STRIP_VECTORS (STRIP / LANES)

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Each instruction set defines these. */
INLINE vec multiply_add(vec a, vec b, vec c);
INLINE vec load_float16(const uint16_t *from);
INLINE vec load_int8(const int8_t *from);

INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec value) { *(vec *)to = value; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* The `count` floats that remain of a row, which may be none or more than fit, and then `fill`. */
INLINE vec load_some(const float *from, i64 count, float fill) {
    if (count >= LANES) return load(from);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, i64 count, vec value) {
    if (count >= LANES) {
        store(to, value);
        return;
    }
    float lanes[LANES];
    store(lanes, value);
    for (int lane = 0; lane < count; lane++) to[lane] = lanes[lane];
}

INLINE float sum_strip(const vec sums[STRIP_VECTORS]) {
    float lanes[STRIP];
    UNROLLED(int v = 0; v < STRIP_VECTORS; v++) store(lanes + v * LANES, sums[v]);
    UNROLLED(int half = STRIP / 2; half; half /= 2) {
        UNROLLED(int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    }
    return lanes[0];
}

/* The largest that is not NaN, or minus infinity. */
INLINE float largest(const float *x, i64 count) {
    vec best = splat(-INFINITY);
    for (i64 i = 0; i < count; i += LANES) {
        vec value = load_some(x + i, count - i, -INFINITY);
        best = choose(value > best, value, best);
    }
    float result = -INFINITY;
    UNROLLED(int lane = 0; lane < LANES; lane++) result = MAX(best[lane], result);
    return result;
}

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. It is 0 below -80, short of the denormals. */
INLINE vec exp_negative(vec x) {
    const vec rounder = splat(0x1.8p23f);
    vec rounded = multiply_add(x, splat(1.44269504f), rounder), n = rounded - rounder;
    vec r = multiply_add(n, splat(-0x1.62e4p-1f), x);
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 5040);
    UNROLLED(int term = 0; term < 7; term++) series = multiply_add(series, r, splat(taylor[term]));
    vec power = (vec)(((uvec)rounded + 127) << 23);
    return choose(x < splat(-80), splat(0), series * power);
}

/* The sum of e^(x - top), which are also stored unless `out` is null. */
INLINE float sum_exp(const float *x, i64 count, float top, float *out) {
    vec sums[STRIP_VECTORS] = {0};
    for (i64 strip = 0; strip < count; strip += STRIP) {
        UNROLLED(int v = 0; v < STRIP_VECTORS; v++) {
            i64 i = strip + v * LANES;
            vec term = exp_negative(load_some(x + i, count - i, -INFINITY) - top);
            if (out) store_some(out + i, count - i, term);
            sums[v] += term;
        }
    }
    return sum_strip(sums);
}
