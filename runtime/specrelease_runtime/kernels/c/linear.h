/* Matrix products. An output is one chain of multiply-adds over its inputs, in order, and then
 * over its strays.
 *
 * A panel is read once, front to back, for up to TILE_ROWS rows. While that reading is what takes
 * the time, more rows cost nothing. */
#define BLOCK_ROWS (96 / TILE_ROWS * TILE_ROWS) /* so that a block's inputs stay in cache */
#define READ_AHEAD 4096
/* Unscaled narrow weights are near the least float, so inputs are raised to meet them. Being a
 * power of two, this changes no rounding. */
#define LIFT 0x1p64f

/* `x` is a tile, [strips][rows][STRIP], and `out` is [rows][PANEL]. */
INLINE void multiply_tile(const int dtype, const int rows, const float *x, const char *quad,
                          i64 strips, i64 ahead, float *out) {
    vec sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED(int row = 0; row < rows; row++) {
        UNROLLED(int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = splat(0);
    }
    for (; strips; strips--, x += (rows - 1) * STRIP) {
        _Pragma("GCC unroll 1")
        for (int i = 0; i < STRIP; i += 4, x += 4, quad += quad_bytes(dtype)) {
            UNROLLED(int at = 0; at < quad_bytes(dtype); at += 64) {
                __builtin_prefetch(quad + ahead + at, 0, 2);
            }
            UNROLLED(int k = 0; k < 4; k++) {
                vec weights[PANEL_VECTORS];
                UNROLLED(int v = 0; v < PANEL_VECTORS; v++) {
                    weights[v] = load_weights(dtype, quad, k, v);
                }
                UNROLLED(int row = 0; row < rows; row++) {
                    vec input = splat(x[row * STRIP + k]);
                    UNROLLED(int v = 0; v < PANEL_VECTORS; v++) {
                        sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
                    }
                }
                /* With AVX2's 16 registers, keeping lines for the fourth input would spill sums. */
                if (LANES == 8 && dtype == NARROW && rows == 6) __asm__ volatile("" ::: "memory");
            }
        }
    }
    UNROLLED(int row = 0; row < rows; row++) {
        UNROLLED(int v = 0; v < PANEL_VECTORS; v++, out += LANES) store(out, sums[row][v]);
    }
}

/* From a tile's sums to its outputs: the scales, the strays and the bias. */
static void finish(const Matrix *matrix, i64 panel, const float *x, int rows, float *out) {
    i64 first = panel * PANEL, left = matrix->outputs - first;
    for (int i = 0; i < PANEL; i += LANES) {
        vec scale = matrix->scales ? load_some(matrix->scales + first + i, left - i, 0) : splat(1);
        scale *= 1 / LIFT;
        for (float *to = out + i; to < out + rows * PANEL; to += PANEL) store(to, load(to) * scale);
    }
    if (matrix->dtype == NARROW) {
        const Stray *end = strays_from(matrix, first + PANEL);
        for (const Stray *stray = strays_from(matrix, first); stray < end; stray++) {
            const float *input = x + stray->input / STRIP * rows * STRIP + stray->input % STRIP;
            float *to = out + stray->output - first;
            for (int row = 0; row < rows; row++) {
                to[row * PANEL] += input[row * STRIP] * (1 / LIFT) * stray->weight;
            }
        }
    }
    for (int i = 0; matrix->bias && i < rows * PANEL; i += LANES) {
        vec bias = load_some(matrix->bias + first + i % PANEL, left - i % PANEL, 0);
        store(out + i, load(out + i) + bias);
    }
}

/* The sums stay in registers only if the type and the row count are constants. */
static void multiply(const Matrix *matrix, i64 panel, const float *x, int rows, i64 ahead,
                     float *out) {
    const char *quad = panel_at(matrix, panel);
    i64 strips = padded_inputs(matrix) / STRIP;
#define AS(type, n) if (matrix->dtype == type) multiply_tile(type, n, x, quad, strips, ahead, out);
#define ROWS(n)                                                                 \
    case n:                                                                     \
        if (n > TILE_ROWS) break;                                               \
        AS(NARROW, n) AS(BFLOAT16, n) AS(FLOAT16, n) AS(FLOAT32, n) AS(INT8, n) \
        break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
#undef ROWS
#undef AS
    finish(matrix, panel, x, rows, out);
}

INLINE vec silu(vec x) {
    ivec negative = x < splat(0);
    vec small = exp_negative(choose(negative, x, -x));
    return choose(negative, x * small, x) / (small + 1);
}

typedef struct {
    const float *x;
    float *tiles, *out;
    const Matrix *matrix, *up;
    i64 rows;
    bool add;
} LinearJob;

static void gather_tile(const void *argument, i64 tile, int thread) {
    const LinearJob *job = argument;
    i64 inputs = job->matrix->inputs, first = tile * TILE_ROWS;
    i64 end = MIN(first + TILE_ROWS, job->rows);
    float *to = job->tiles + first * padded_inputs(job->matrix);
    for (i64 strip = 0; strip < inputs; strip += STRIP) {
        for (i64 row = first; row < end; row++) {
            UNROLLED(int v = 0; v < STRIP_VECTORS; v++, to += LANES) {
                i64 k = strip + v * LANES;
                store(to, load_some(job->x + row * inputs + k, inputs - k, 0) * LIFT);
            }
        }
    }
}

static void multiply_block(const void *argument, i64 index, int thread) {
    const LinearJob *job = argument;
    const Matrix *matrix = job->matrix;
    i64 outputs = matrix->outputs, panels = CEIL_DIV(outputs, PANEL), panel = index % panels;
    i64 block = index / panels * BLOCK_ROWS, end = MIN(block + BLOCK_ROWS, job->rows);
    float sums[TILE_ROWS * PANEL], ups[TILE_ROWS * PANEL];
    for (i64 first = block; first < end; first += TILE_ROWS) {
        int rows = MIN(TILE_ROWS, end - first);
        const float *x = job->tiles + first * padded_inputs(matrix);
        /* Later tiles find this panel in cache, so they fetch the next. */
        i64 ahead = first == block ? READ_AHEAD : panel_bytes(matrix);
        multiply(matrix, panel, x, rows, ahead, sums);
        if (job->up) multiply(job->up, panel, x, rows, ahead, ups);
        for (int i = 0; i < rows * PANEL; i += LANES) {
            i64 column = panel * PANEL + i % PANEL;
            float *to = job->out + (first + i / PANEL) * outputs + column;
            vec result = load(sums + i);
            if (job->up) result = silu(result) * load(ups + i);
            if (job->add) result += load_some(to, outputs - column, 0);
            store_some(to, outputs - column, result);
        }
    }
}

static bool linear(const float *x, i64 rows, const Matrix *matrix, const Matrix *up, bool add,
                   float *out) {
    if (!rows) return true;
    i64 numbers = rows * padded_inputs(matrix);
    LinearJob job = {x, aligned_alloc(64, numbers * sizeof(float)), out, matrix, up, rows, add};
    if (!job.tiles) return false;
    run_tasks(gather_tile, &job, CEIL_DIV(rows, TILE_ROWS), threads_for(numbers));
    i64 blocks = CEIL_DIV(rows, BLOCK_ROWS) * CEIL_DIV(matrix->outputs, PANEL);
    run_tasks(multiply_block, &job, blocks, threads_for(numbers * matrix->outputs / 4));
    free(job.tiles);
    return true;
}
