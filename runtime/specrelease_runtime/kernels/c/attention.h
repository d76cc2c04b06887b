/* Ragged paged attention, for prefill, decode and verification alike.
 *
 * A tile is up to TILE_QUERIES queries of one sequence that share a KV head, so that they share
 * its reads too. A score is a chain over the head's dimensions, an output is a chain over
 * positions, and softmax sums go by absolute position modulo STRIP. Positions that only a query's
 * neighbours see add exact zeros, so the tiling leaves no trace. */
#define TILE_QUERIES 6
#define SPAN (SPAN_VECTORS * LANES) /* positions scored, or dimensions mixed, at once */

typedef struct {
    i64 first, count; /* in units of row * group + the head's place in its group */
} Tile;

typedef struct {
    const float *queries;
    float *out;
    const Rows *rows;
    const Pages *pages;
    const Tile *tiles;
    float **scores; /* for each thread, [TILE_QUERIES][score_stride] */
    i64 heads, window, tile_count, score_stride;
    _Atomic bool *failed;
} AttendJob;

/* What a tile's queries see between them: positions `first` to `end` - 1 of one head. */
typedef struct {
    const Pages *pages;
    const int32_t *table;
    i64 head, first, end;
} Context;

INLINE i64 page_offset(const Context *context, i64 page) {
    return head_offset(context->pages, context->table[page], context->head);
}

/* The keys of STRIP positions, as [head_dim][stride]. Pages of odd sizes are gathered. */
INLINE const float *key_strip(const Context *context, i64 position, float *gathered) {
    const Pages *pages = context->pages;
    i64 size = pages->page_size;
    if (size % STRIP == 0) {
        /* A span may overhang the context. Any page will do for scores that get masked. */
        i64 page = MIN(position, context->end - 1) / size;
        return pages->keys + page_offset(context, page) + position % size;
    }
    for (int lane = 0; lane < STRIP; lane++) {
        i64 at = MIN(position + lane, context->end - 1);
        const float *key = pages->keys + page_offset(context, at / size) + at % size;
        for (i64 d = 0; d < pages->head_dim; d++) gathered[d * STRIP + lane] = key[d * size];
    }
    return gathered;
}

INLINE void score(const int count, const Context *context, const float *queries, float *scores,
                  i64 score_stride) {
    i64 dim = context->pages->head_dim, size = context->pages->page_size;
    i64 stride = size % STRIP ? STRIP : size;
    float gathered[SPAN / STRIP][MAX_HEAD_DIM * STRIP], scale = 1 / sqrtf(dim);
    for (i64 position = context->first / STRIP * STRIP; position < context->end; position += SPAN) {
        const float *keys[SPAN / STRIP], *next[SPAN / STRIP];
        UNROLLED(int strip = 0; strip < SPAN / STRIP; strip++) {
            i64 at = position + strip * STRIP;
            keys[strip] = key_strip(context, at, gathered[strip]);
            next[strip] = size % STRIP ? keys[strip] : key_strip(context, at + SPAN, NULL);
        }
        vec sums[TILE_QUERIES][SPAN_VECTORS] = {0};
        for (i64 d = 0; d < dim; d++) {
            vec key[SPAN_VECTORS];
            UNROLLED(int v = 0; v < SPAN_VECTORS; v++) {
                int strip = v / STRIP_VECTORS, lane = v % STRIP_VECTORS * LANES;
                if (!lane) __builtin_prefetch(next[strip] + d * stride, 0, 2);
                key[v] = load(keys[strip] + d * stride + lane);
            }
            UNROLLED(int q = 0; q < count; q++) {
                vec query = splat(queries[q * MAX_HEAD_DIM + d]);
                UNROLLED(int v = 0; v < SPAN_VECTORS; v++) {
                    sums[q][v] = multiply_add(query, key[v], sums[q][v]);
                }
            }
        }
        UNROLLED(int q = 0; q < count; q++) {
            UNROLLED(int v = 0; v < SPAN_VECTORS; v++) {
                store(scores + q * score_stride + position + v * LANES, sums[q][v] * scale);
            }
        }
    }
}

/* Weigh `vectors` vectors of each value, from dimension `d`, into [count][MAX_HEAD_DIM]. */
INLINE void mix(const int count, const int vectors, const Context *context, i64 d,
                const float *weights, i64 weight_stride, float *out) {
    const Pages *pages = context->pages;
    i64 dim = pages->head_dim, size = pages->page_size, last_page = (context->end - 1) / size;
    vec sums[TILE_QUERIES][SPAN_VECTORS] = {0};
    for (i64 position = context->first, page = position / size; page <= last_page; page++) {
        i64 offset = page_offset(context, page);
        i64 ahead = page_offset(context, MIN(page + 2, last_page)) - offset;
        i64 end = MIN((page + 1) * size, context->end);
        const float *from = pages->values + offset + (position - page * size) * dim + d;
        for (; position < end; position++, from += dim) {
            vec value[SPAN_VECTORS];
            UNROLLED(int v = 0; v < vectors; v++) {
                if (v % STRIP_VECTORS == 0) __builtin_prefetch(from + ahead + v * LANES, 0, 2);
                value[v] = vectors > 1 ? load(from + v * LANES) : load_some(from, dim - d, 0);
            }
            UNROLLED(int q = 0; q < count; q++) {
                vec weight = splat(weights[q * weight_stride + position]);
                UNROLLED(int v = 0; v < vectors; v++) {
                    sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
                }
            }
        }
    }
    UNROLLED(int q = 0; q < count; q++) {
        float *to = out + q * MAX_HEAD_DIM + d;
        UNROLLED(int v = 0; v < vectors; v++) store(to + v * LANES, sums[q][v]);
    }
}

INLINE i64 window_start(i64 position, i64 window) {
    return window ? MAX(0, position + 1 - window) : 0;
}

INLINE void attend_queries(const int count, const AttendJob *job, i64 first, i64 head,
                           float *scores) {
    const int32_t *positions = job->rows->positions;
    i64 dim = job->pages->head_dim, group = job->heads / job->pages->kv_heads;
    Context context = {job->pages, table_of(job->rows, first / group), head,
                       window_start(positions[first / group], job->window),
                       positions[(first + count - 1) / group] + 1};
    float vectors[TILE_QUERIES * MAX_HEAD_DIM], totals[TILE_QUERIES];
    i64 offsets[TILE_QUERIES];
    for (int q = 0; q < count; q++) {
        offsets[q] = ((first + q) / group * job->heads + head * group + (first + q) % group) * dim;
        memcpy(vectors + q * MAX_HEAD_DIM, job->queries + offsets[q], dim * sizeof(float));
    }
    score(count, &context, vectors, scores, job->score_stride);
    i64 start = context.first / STRIP * STRIP, end = CEIL_DIV(context.end, STRIP) * STRIP;
    for (int q = 0; q < count; q++) {
        float *mine = scores + q * job->score_stride;
        i64 position = positions[(first + q) / group];
        for (i64 i = start; i < window_start(position, job->window); i++) mine[i] = -INFINITY;
        for (i64 i = position + 1; i < end; i++) mine[i] = -INFINITY;
        mine += start;
        totals[q] = sum_exp(mine, end - start, largest(mine, end - start), mine);
    }
    i64 d = 0;
    for (; d + SPAN <= dim; d += SPAN) {
        mix(count, SPAN_VECTORS, &context, d, scores, job->score_stride, vectors);
    }
    for (; d < dim; d += LANES) mix(count, 1, &context, d, scores, job->score_stride, vectors);
    for (int q = 0; q < count; q++) {
        float *out = job->out + offsets[q];
        for (d = 0; d < dim; d++) out[d] = vectors[q * MAX_HEAD_DIM + d] / totals[q];
    }
}

static void attend_tile(const void *argument, i64 index, int thread) {
    const AttendJob *job = argument;
    float **scores = &job->scores[thread];
    if (!*scores) *scores = aligned_alloc(64, TILE_QUERIES * job->score_stride * sizeof(float));
    if (!*scores) {
        *job->failed = true;
        return;
    }
    Tile tile = job->tiles[index % job->tile_count];
#define QUERIES(n) \
    case n: attend_queries(n, job, tile.first, index / job->tile_count, *scores); break;
    switch (tile.count) { QUERIES(1) QUERIES(2) QUERIES(3) QUERIES(4) QUERIES(5) QUERIES(6) }
#undef QUERIES
}

static bool attend(const float *queries, i64 heads, const Rows *rows, const Pages *pages,
                   i64 window, float *out) {
    i64 group = heads / pages->kv_heads, tile_count = 0, longest = 0;
    Tile *tiles = malloc(rows->count * group * sizeof(Tile));
    if (!tiles) return false;
    for (i64 query = 0; query < rows->count * group; query++) {
        Tile *last = tile_count ? &tiles[tile_count - 1] : NULL;
        if (last && last->count < TILE_QUERIES &&
            rows->sequences[last->first / group] == rows->sequences[query / group]) {
            last->count++;
        } else {
            tiles[tile_count++] = (Tile){query, 1};
        }
        longest = MAX(longest, rows->positions[query / group] + 1);
    }
    float *scores[MAX_THREADS] = {0};
    _Atomic bool failed = false;
    /* An odd count of cache lines keeps the queries' scores out of each other's cache sets. */
    i64 score_stride = (CEIL_DIV(longest + SPAN, STRIP) | 1) * STRIP;
    AttendJob job = {queries, out, rows, pages, tiles, scores,
                     heads, window, tile_count, score_stride, &failed};
    run_tasks(attend_tile, &job, tile_count * pages->kv_heads,
              threads_for(rows->count * longest * heads * pages->head_dim));
    for (int thread = 0; thread < MAX_THREADS; thread++) free(scores[thread]);
    free(tiles);
    return !failed;
}
