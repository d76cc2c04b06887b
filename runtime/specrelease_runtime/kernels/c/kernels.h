/* The CPU kernels. `library.py` mirrors these structures for ctypes.
 *
 * Every result is a fixed sequence of fp32 operations on its own row: no sum is split between
 * threads, and the compiler may neither fuse nor reorder them. That makes them row-invariant. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* Reductions keep this many partial sums whatever the vector width, so x86 forms agree exactly. */
#define STRIP 16
#define MAX_HEAD_DIM 256

typedef int64_t i64;

enum dtype { BFLOAT16, FLOAT16, FLOAT32, INT8, NARROW };

typedef struct {
    int32_t output, input;
    union {
        uint32_t bits;
        float weight;
    };
} Stray;

typedef struct {
    void *data;           /* in the panels that `panels.h` describes, padded with zeros */
    float *bias, *scales; /* for each output, or null */
    Stray *strays;        /* in order of output */
    i64 *stray_starts;    /* [outputs + 1] */
    i64 outputs, inputs, dtype;
} Matrix;

typedef struct {
    const float *scale; /* null for a norm that the model lacks */
    float epsilon;
} Norm;

typedef struct {
    float *keys;   /* [pages][kv_heads][head_dim][page_size] */
    float *values; /* [pages][kv_heads][page_size][head_dim] */
    i64 kv_heads, page_size, head_dim;
} Pages;

typedef struct {
    const int32_t *tokens, *positions, *sequences, *tables, *wanted;
    i64 count, table_width, wanted_count;
} Rows;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix qkv, output, gate, up, down;
    Pages pages;
    i64 window;
} Layer;

typedef struct {
    Matrix embedding, head;
    Norm norm;
    const float *rope;
    const Layer *layers;
    i64 layer_count;
} Decoder;

/* One instruction set's kernels. Those that return a bool give false when memory runs out. */
typedef struct {
    i64 panel;
    /* Fill in the scales and stray starts of a narrow matrix, and count its strays. */
    i64 (*survey)(const Matrix *matrix, const void *weight);
    void (*pack)(const Matrix *matrix, const void *weight);
    void (*embed)(const Matrix *matrix, const int32_t *tokens, i64 rows, float *out);
    void (*norm)(const float *x, i64 rows, i64 width, const Norm *norm, float *out);
    /* With `up` this is SwiGLU, and `matrix` is its gate. */
    bool (*linear)(const float *x, i64 rows, const Matrix *matrix, const Matrix *up, bool add,
                   float *out);
    void (*rotate_and_store)(const float *qkv, i64 heads, const float *rope, const Rows *rows,
                             const Pages *pages, const Norm *query_norm, const Norm *key_norm,
                             float *queries);
    bool (*attend)(const float *queries, i64 heads, const Rows *rows, const Pages *pages,
                   i64 window, float *out);
    void (*sample)(const float *logits, i64 rows, i64 stride, i64 width,
                   const double *temperatures, const uint64_t *keys, i64 *tokens);
    void (*log_softmax)(const float *logits, i64 rows, i64 stride, i64 width, float *out);
} Form;

extern const Form avx512_form, avx2_form, portable_form;

static inline uint64_t noise_word(uint64_t key, i64 token) {
    uint64_t z = key + (uint64_t)(token + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}
