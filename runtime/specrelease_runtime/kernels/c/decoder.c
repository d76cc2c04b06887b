/* What the library exports: its forms, and a whole forward pass in one call. */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define QUOTED(text) #text
#define EXPANDED(text) QUOTED(text)

EXPORT const char *source_digest(void) { return EXPANDED(SOURCE_DIGEST); }

/* Null if this processor lacks the instruction set. */
EXPORT const Form *find_form(const char *name) {
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (avx512 && !strcmp(name, "avx512")) return &avx512_form;
    if (avx2 && !strcmp(name, "avx2")) return &avx2_form;
#endif
    return strcmp(name, "portable") ? NULL : &portable_form;
}

EXPORT void noise_bits(uint64_t key, i64 count, i64 *out) {
    for (i64 token = 0; token < count; token++) out[token] = noise_word(key, token) >> 12;
}

/* The same steps as `Kernels.forward`. */
EXPORT bool forward(const Form *form, const Decoder *decoder, const Rows *rows, float *logits) {
    const Layer *layer = decoder->layers;
    i64 count = rows->count, width = decoder->embedding.inputs, attended = layer->output.inputs;
    i64 heads = attended / layer->pages.head_dim;
    i64 widest = MAX(layer->qkv.outputs, layer->gate.outputs);
    i64 bytes = count * (2 * width + attended + widest) * sizeof(float);
    float *hidden = aligned_alloc(64, CEIL_DIV(bytes, 64) * 64);
    if (!hidden) return false;
    float *normed = hidden + count * width, *queries = normed + count * width;
    float *wide = queries + count * attended;

    bool ok = true;
    form->embed(&decoder->embedding, rows->tokens, count, hidden);
    for (; ok && layer < decoder->layers + decoder->layer_count; layer++) {
        form->norm(hidden, count, width, &layer->attention_norm, normed);
        ok &= form->linear(normed, count, &layer->qkv, NULL, false, wide);
        form->rotate_and_store(wide, heads, decoder->rope, rows, &layer->pages, &layer->query_norm,
                               &layer->key_norm, queries);
        ok &= form->attend(queries, heads, rows, &layer->pages, layer->window, wide);
        ok &= form->linear(wide, count, &layer->output, NULL, true, hidden);
        form->norm(hidden, count, width, &layer->mlp_norm, normed);
        ok &= form->linear(normed, count, &layer->gate, &layer->up, false, wide);
        ok &= form->linear(wide, count, &layer->down, NULL, true, hidden);
    }
    for (i64 i = 0; i < rows->wanted_count; i++) {
        form->norm(hidden + rows->wanted[i] * width, 1, width, &decoder->norm, normed + i * width);
    }
    ok &= form->linear(normed, rows->wanted_count, &decoder->head, NULL, false, logits);
    free(hidden);
    return ok;
}
