/* Matrix products. An output is one chain of multiply-adds over its inputs, in order.
 *
 * Weights lie in panels of PANEL outputs, which are read once, front to back, for up to TILE_ROWS
 * rows. While that reading is what takes the time, more rows cost nothing. */
#define PANEL (PANEL_VECTORS * LANES)
#define BLOCK_ROWS (96 / TILE_ROWS * TILE_ROWS) /* so that a block's inputs stay in cache */
#define READ_AHEAD 4096

INLINE i64 padded_inputs(const Matrix *matrix) { return CEIL_DIV(matrix->inputs, STRIP) * STRIP; }
INLINE i64 line_bytes(i64 dtype) { return PANEL * (dtype == FLOAT32 ? 4 : dtype == INT8 ? 1 : 2); }
INLINE i64 panel_bytes(const Matrix *m) { return padded_inputs(m) * line_bytes(m->dtype); }

/* Two vectors of bfloat16 share each word, so that a shift and a mask widen them. */
INLINE int slot_in_line(i64 dtype, int column) {
    int pair = column / (2 * LANES), half = column / LANES % 2;
    return dtype == BFLOAT16 ? (pair * LANES + column % LANES) * 2 + half : column;
}

INLINE vec load_weights(i64 dtype, const char *line, int v) {
    if (dtype == FLOAT32) return load((const float *)line + v * LANES);
    if (dtype == FLOAT16) return load_float16((const uint16_t *)line + v * LANES);
    if (dtype == INT8) return load_int8((const int8_t *)line + v * LANES);
    uvec words = ((const uvec *)line)[v / 2];
    return v % 2 ? (vec)(words & 0xFFFF0000) : (vec)(words << 16);
}

typedef struct {
    const Matrix *matrix;
    const void *weight;
} PackJob;

static void pack_panel(const void *argument, i64 panel, int thread) {
    const PackJob *job = argument;
    const Matrix *matrix = job->matrix;
    i64 inputs = matrix->inputs, columns = MIN(PANEL, matrix->outputs - panel * PANEL);
    void *to = (char *)matrix->data + panel * panel_bytes(matrix);
    for (i64 first = 0; first < inputs; first += 128) {
        i64 end = MIN(first + 128, inputs);
        for (int column = 0; column < columns; column++) {
            i64 row = (panel * PANEL + column) * inputs, slot = slot_in_line(matrix->dtype, column);
            if (matrix->dtype == FLOAT32) {
                const uint32_t *from = (const uint32_t *)job->weight + row;
                for (i64 k = first; k < end; k++) ((uint32_t *)to)[k * PANEL + slot] = from[k];
            } else if (matrix->dtype == INT8) {
                const int8_t *from = (const int8_t *)job->weight + row;
                for (i64 k = first; k < end; k++) ((int8_t *)to)[k * PANEL + slot] = from[k];
            } else {
                const uint16_t *from = (const uint16_t *)job->weight + row;
                UNROLLED(i64 k = first; k < end; k++) ((uint16_t *)to)[k * PANEL + slot] = from[k];
            }
        }
    }
}

static void pack(const Matrix *matrix, const void *weight) {
    PackJob job = {matrix, weight};
    run_tasks(pack_panel, &job, CEIL_DIV(matrix->outputs, PANEL), thread_count());
}

static void embed(const Matrix *matrix, const int32_t *tokens, i64 rows, float *out) {
    for (i64 row = 0; row < rows; row++) {
        int column = tokens[row] % PANEL;
        float scale = matrix->scales ? matrix->scales[tokens[row]] : 1;
        const char *line = (char *)matrix->data + tokens[row] / PANEL * panel_bytes(matrix);
        for (i64 k = 0; k < matrix->inputs; k++, line += line_bytes(matrix->dtype)) {
            *out++ = load_weights(matrix->dtype, line, column / LANES)[column % LANES] * scale;
        }
    }
}

/* `x` is a tile, [strips][rows][STRIP], and `out` is [rows][PANEL]. */
INLINE void multiply_tile(const int dtype, const int rows, const float *x, const char *line,
                          i64 strips, i64 ahead, float *out) {
    vec sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED(int row = 0; row < rows; row++) {
        UNROLLED(int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = splat(0);
    }
    for (; strips; strips--, x += rows * STRIP) {
        _Pragma("GCC unroll 2") for (int k = 0; k < STRIP; k++, line += line_bytes(dtype)) {
            UNROLLED(int at = 0; at < line_bytes(dtype); at += 64) {
                __builtin_prefetch(line + ahead + at, 0, 2);
            }
            vec weights[PANEL_VECTORS];
            UNROLLED(int v = 0; v < PANEL_VECTORS; v++) weights[v] = load_weights(dtype, line, v);
            UNROLLED(int row = 0; row < rows; row++) {
                vec input = splat(x[row * STRIP + k]);
                UNROLLED(int v = 0; v < PANEL_VECTORS; v++) {
                    sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
                }
            }
        }
    }
    UNROLLED(int row = 0; row < rows; row++) {
        UNROLLED(int v = 0; v < PANEL_VECTORS; v++, out += LANES) store(out, sums[row][v]);
    }
}

/* The sums stay in registers only if the type and the row count are constants. */
static void multiply(const Matrix *matrix, i64 panel, const float *x, int rows, i64 ahead,
                     float *out) {
    const char *line = (char *)matrix->data + panel * panel_bytes(matrix);
    i64 strips = padded_inputs(matrix) / STRIP;
#define ROWS(n)                                                                                  \
    case n:                                                                                      \
        if (n > TILE_ROWS) break;                                                                \
        if (matrix->dtype == BFLOAT16) multiply_tile(BFLOAT16, n, x, line, strips, ahead, out);  \
        if (matrix->dtype == FLOAT16) multiply_tile(FLOAT16, n, x, line, strips, ahead, out);    \
        if (matrix->dtype == FLOAT32) multiply_tile(FLOAT32, n, x, line, strips, ahead, out);    \
        if (matrix->dtype == INT8) multiply_tile(INT8, n, x, line, strips, ahead, out);          \
        break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
#undef ROWS
    i64 first = panel * PANEL;
    for (int i = 0; matrix->scales && i < rows * PANEL; i += LANES) {
        i64 column = first + i % PANEL;
        vec scale = load_some(matrix->scales + column, matrix->outputs - column, 0);
        store(out + i, load(out + i) * scale);
    }
    for (int i = 0; matrix->bias && i < rows * PANEL; i += LANES) {
        i64 column = first + i % PANEL;
        vec bias = load_some(matrix->bias + column, matrix->outputs - column, 0);
        store(out + i, load(out + i) + bias);
    }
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
                store(to, load_some(job->x + row * inputs + k, inputs - k, 0));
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
