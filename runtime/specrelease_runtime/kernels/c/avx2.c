#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,lzcnt"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,lzcnt")
#endif

#define FORM avx2_form
#define LANES 8
#define PANEL_VECTORS 2
#define TILE_ROWS 6
#define SPAN_VECTORS 2
#include "form.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vec load_float16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

INLINE vec load_int8(const int8_t *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
