/* How weights are held: in panels of PANEL outputs, each a run of lines with one weight an output.
 *
 * NARROW is bfloat16 in 12 bits, with nothing lost. Nearly all of an output's weights lie within 15
 * powers of two of its largest, so four bits of exponent do, and the output's scale restores the
 * rest. The bits that this frees in three lines hold a fourth. A weight outside the range is a
 * stray: it is zero in its line, and is listed apart. */
#define PANEL (PANEL_VECTORS * LANES)
#define NARROW_BITS 0x87FF /* the sign, the exponent's low four bits and the fraction */
#define PACKED_AT_ONCE 128

INLINE i64 padded_inputs(const Matrix *matrix) { return CEIL_DIV(matrix->inputs, STRIP) * STRIP; }
INLINE i64 line_bytes(i64 dtype) { return PANEL * (dtype == FLOAT32 ? 4 : dtype == INT8 ? 1 : 2); }

/* A quad holds the weights of four inputs. */
INLINE i64 quad_bytes(i64 dtype) { return line_bytes(dtype) * (dtype == NARROW ? 3 : 4); }
INLINE i64 panel_bytes(const Matrix *m) { return padded_inputs(m) / 4 * quad_bytes(m->dtype); }
INLINE char *panel_at(const Matrix *m, i64 i) { return (char *)m->data + i * panel_bytes(m); }

/* Two vectors of bfloat16 share each word, so that a shift and a mask widen them. */
INLINE int slot_in_line(i64 dtype, int column) {
    int pair = column / (2 * LANES), half = column / LANES % 2;
    bool paired = dtype == BFLOAT16 || dtype == NARROW;
    return paired ? (pair * LANES + column % LANES) * 2 + half : column;
}

/* Vector `v` of the weights of a quad's input `k`, unscaled. */
INLINE vec load_weights(i64 dtype, const char *quad, int k, int v) {
    const char *line = quad + k * line_bytes(dtype);
    if (dtype == FLOAT32) return load((const float *)line + v * LANES);
    if (dtype == FLOAT16) return load_float16((const uint16_t *)line + v * LANES);
    if (dtype == INT8) return load_int8((const int8_t *)line + v * LANES);
    uvec words;
    if (dtype == NARROW && k == 3) {
        const uvec *lines = (const uvec *)quad + v / 2;
        uvec a = lines[0], b = lines[PANEL_VECTORS / 2], c = lines[PANEL_VECTORS];
        words = (a >> 11 & 0x000F000F) | (b >> 7 & 0x00F000F0) | (c >> 3 & 0x07000700) |
                (c << 1 & 0x80008000);
    } else {
        words = ((const uvec *)line)[v / 2];
        if (dtype == NARROW) words &= NARROW_BITS * 0x10001u;
    }
    return v % 2 ? (vec)(words & 0xFFFF0000) : (vec)(words << 16);
}

INLINE uint16_t exponent_of(uint16_t weight) { return weight >> 7 & 0xFF; }

/* A narrowed exponent is the weight's, less `shift`. */
INLINE bool is_in_range(uint16_t weight, uint16_t shift) {
    return (uint16_t)(exponent_of(weight) - shift - 1) < 15;
}

INLINE bool is_stray(uint16_t weight, uint16_t shift) {
    return !is_in_range(weight, shift) & ((weight & 0x7FFF) != 0);
}

typedef struct {
    const Matrix *matrix;
    const void *weight;
} PackJob;

static void survey_output(const void *argument, i64 output, int thread) {
    const PackJob *job = argument;
    i64 inputs = job->matrix->inputs;
    const uint16_t *weights = (const uint16_t *)job->weight + output * inputs;
    uint16_t top = 15;
    for (i64 k = 0; k < inputs; k++) top = MAX(top, exponent_of(weights[k]));
    uint16_t shift = MIN(top - 15, 127);
    int32_t strays = 0;
    for (i64 k = 0; k < inputs; k++) strays += is_stray(weights[k], shift);
    job->matrix->scales[output] = ldexpf(1, shift);
    job->matrix->stray_starts[output + 1] = strays;
}

static i64 survey(const Matrix *matrix, const void *weight) {
    PackJob job = {matrix, weight};
    run_tasks(survey_output, &job, matrix->outputs, thread_count());
    i64 total = matrix->stray_starts[0] = 0;
    for (i64 output = 1; output <= matrix->outputs; output++) {
        matrix->stray_starts[output] = total += matrix->stray_starts[output];
    }
    return total;
}

/* Write one output's weights for inputs `first` to `end` - 1, and return the next free stray. */
static Stray *narrow(const PackJob *job, i64 output, i64 first, i64 end, Stray *stray,
                     uint16_t *to) {
    const uint16_t *from = (const uint16_t *)job->weight + output * job->matrix->inputs + first;
    uint16_t shift = ilogbf(job->matrix->scales[output]), strays = 0, kept[PACKED_AT_ONCE] = {0};
    for (i64 k = 0; k < end - first; k++) {
        kept[k] = from[k] & (is_in_range(from[k], shift) ? 0xFFFF : 0x8000);
        kept[k] -= is_in_range(from[k], shift) ? shift << 7 : 0;
        strays += is_stray(from[k], shift);
    }
    for (i64 k = 0; strays && k < end - first; k++) {
        if (!is_stray(from[k], shift)) continue;
        *stray++ = (Stray){output, first + k, {.bits = (uint32_t)from[k] << 16}};
    }
    for (i64 k = 0; k < end - first; k += 4, to += 3 * PANEL) {
        uint16_t fourth = kept[k + 3];
        to[0] = kept[k] | (fourth & 0x000F) << 11;
        to[PANEL] = kept[k + 1] | (fourth & 0x00F0) << 7;
        to[2 * PANEL] = kept[k + 2] | (fourth & 0x0700) << 3 | (fourth & 0x8000) >> 1;
    }
    return stray;
}

static void pack_panel(const void *argument, i64 panel, int thread) {
    const PackJob *job = argument;
    const Matrix *matrix = job->matrix;
    i64 inputs = matrix->inputs, columns = MIN(PANEL, matrix->outputs - panel * PANEL);
    void *to = panel_at(matrix, panel);
    Stray *strays[PANEL];
    for (i64 first = 0; first < inputs; first += PACKED_AT_ONCE) {
        i64 end = MIN(first + PACKED_AT_ONCE, inputs);
        for (int column = 0; column < columns; column++) {
            i64 output = panel * PANEL + column, row = output * inputs;
            i64 slot = slot_in_line(matrix->dtype, column);
            if (matrix->dtype == NARROW) {
                if (!first) strays[column] = matrix->strays + matrix->stray_starts[output];
                uint16_t *quads = (uint16_t *)to + first / 4 * 3 * PANEL + slot;
                strays[column] = narrow(job, output, first, end, strays[column], quads);
            } else if (matrix->dtype == FLOAT32) {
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

/* Where the strays of `output`, and of those after it, begin. */
INLINE const Stray *strays_from(const Matrix *matrix, i64 output) {
    return matrix->strays + matrix->stray_starts[MIN(output, matrix->outputs)];
}

static void embed(const Matrix *matrix, const int32_t *tokens, i64 rows, float *out) {
    for (i64 row = 0; row < rows; row++, out += matrix->inputs) {
        i64 token = tokens[row], column = token % PANEL;
        float scale = matrix->scales ? matrix->scales[token] : 1;
        for (i64 k = 0; k < matrix->inputs; k++) {
            const char *quad = panel_at(matrix, token / PANEL) + k / 4 * quad_bytes(matrix->dtype);
            vec weights = load_weights(matrix->dtype, quad, k % 4, column / LANES);
            out[k] = weights[column % LANES] * scale;
        }
        if (matrix->dtype != NARROW) continue;
        const Stray *stray = strays_from(matrix, token), *end = strays_from(matrix, token + 1);
        for (; stray < end; stray++) out[stray->input] = stray->weight;
    }
}
