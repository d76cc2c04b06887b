/* The kernels in which a task is a row: norm, rope with the KV write, sampling and log-softmax. */

static void normalise(const float *x, i64 width, const Norm *norm, float *out) {
    vec squares[STRIP_VECTORS] = {0};
    for (i64 strip = 0; strip < width; strip += STRIP) {
        UNROLLED(int v = 0; v < STRIP_VECTORS; v++) {
            i64 i = strip + v * LANES;
            vec value = load_some(x + i, width - i, 0);
            squares[v] = multiply_add(value, value, squares[v]);
        }
    }
    float inverse = 1 / sqrtf(sum_strip(squares) / width + norm->epsilon);
    for (i64 i = 0; i < width; i++) out[i] = x[i] * inverse * norm->scale[i];
}

typedef struct {
    const float *x;
    i64 width;
    const Norm *norm;
    float *out;
} NormJob;

static void norm_row(const void *argument, i64 row, int thread) {
    const NormJob *job = argument;
    normalise(job->x + row * job->width, job->width, job->norm, job->out + row * job->width);
}

static void norm(const float *x, i64 rows, i64 width, const Norm *norm, float *out) {
    NormJob job = {x, width, norm, out};
    run_tasks(norm_row, &job, rows, threads_for(rows * width));
}

static void rotate(const float *x, i64 dim, const Norm *norm, const float *rope, float *out) {
    float normed[MAX_HEAD_DIM];
    if (norm->scale) {
        normalise(x, dim, norm, normed);
        x = normed;
    }
    for (i64 low = 0, high = dim / 2; high < dim; low++, high++) {
        out[low] = x[low] * rope[low] - x[high] * rope[high];
        out[high] = x[high] * rope[low] + x[low] * rope[high];
    }
}

INLINE const int32_t *table_of(const Rows *rows, i64 row) {
    return rows->tables + rows->sequences[row] * rows->table_width;
}

/* Where one head's keys or values begin in a page. */
INLINE i64 head_offset(const Pages *pages, i64 page, i64 head) {
    return (page * pages->kv_heads + head) * pages->page_size * pages->head_dim;
}

typedef struct {
    const float *qkv, *rope;
    const Rows *rows;
    const Pages *pages;
    const Norm *query_norm, *key_norm;
    float *queries;
    i64 heads;
} RotateJob;

static void rotate_row(const void *argument, i64 row, int thread) {
    const RotateJob *job = argument;
    const Pages *pages = job->pages;
    i64 dim = pages->head_dim, size = pages->page_size, position = job->rows->positions[row];
    i64 page = table_of(job->rows, row)[position / size], slot = position % size;
    const float *x = job->qkv + row * (job->heads + 2 * pages->kv_heads) * dim;
    const float *rope = job->rope + position * dim;
    for (i64 head = 0; head < job->heads; head++, x += dim) {
        rotate(x, dim, job->query_norm, rope, job->queries + (row * job->heads + head) * dim);
    }
    for (i64 head = 0; head < pages->kv_heads; head++, x += dim) {
        float key[MAX_HEAD_DIM];
        i64 offset = head_offset(pages, page, head);
        rotate(x, dim, job->key_norm, rope, key);
        for (i64 d = 0; d < dim; d++) pages->keys[offset + d * size + slot] = key[d];
        memcpy(pages->values + offset + slot * dim, x + pages->kv_heads * dim, dim * sizeof(float));
    }
}

static void rotate_and_store(const float *qkv, i64 heads, const float *rope, const Rows *rows,
                             const Pages *pages, const Norm *query_norm, const Norm *key_norm,
                             float *queries) {
    RotateJob job = {qkv, rope, rows, pages, query_norm, key_norm, queries, heads};
    run_tasks(rotate_row, &job, rows->count, threads_for(rows->count * heads * pages->head_dim));
}

typedef struct {
    const float *logits;
    i64 stride, width;
    const double *temperatures;
    const uint64_t *keys;
    i64 *tokens;
    float *out;
} LogitsJob;

INLINE double perturbed(float logit, double temperature, uint64_t word) {
    return logit - temperature * log(-log(((double)(word >> 12) + 0.5) * 0x1p-52));
}

static void sample_row(const void *argument, i64 row, int thread) {
    const LogitsJob *job = argument;
    const float *logits = job->logits + row * job->stride;
    double temperature = job->temperatures[row];
    uint64_t key = job->keys[row];
    float top = largest(logits, job->width);
    i64 winner = top == -INFINITY ? -1 : 0;
    while (winner >= 0 && logits[winner] != top) winner++;
    if (winner >= 0 && temperature > 0) {
        double best = perturbed(top, temperature, noise_word(key, winner));
        for (i64 token = 0; token < job->width; token++) {
            /* After n leading ones the noise is below (n + 1) ln 2, which rules out nearly every
             * token without taking a logarithm. */
            uint64_t word = noise_word(key, token);
            double bound = 0.6932 * (__builtin_clzll(~word | 1) + 1);
            if (!(logits[token] + temperature * bound >= best)) continue;
            double score = perturbed(logits[token], temperature, word);
            if (score > best || (score == best && token < winner)) best = score, winner = token;
        }
    }
    job->tokens[row] = winner;
}

static void sample(const float *logits, i64 rows, i64 stride, i64 width,
                   const double *temperatures, const uint64_t *keys, i64 *tokens) {
    LogitsJob job = {logits, stride, width, temperatures, keys, tokens, NULL};
    run_tasks(sample_row, &job, rows, threads_for(rows * width));
}

static void log_softmax_row(const void *argument, i64 row, int thread) {
    const LogitsJob *job = argument;
    const float *logits = job->logits + row * job->stride;
    float top = largest(logits, job->width), total = logf(sum_exp(logits, job->width, top, NULL));
    for (i64 i = 0; i < job->width; i++) job->out[row * job->width + i] = logits[i] - top - total;
}

static void log_softmax(const float *logits, i64 rows, i64 stride, i64 width, float *out) {
    LogitsJob job = {logits, stride, width, NULL, NULL, NULL, out};
    run_tasks(log_softmax_row, &job, rows, threads_for(rows * width));
}
