// A decoder's whole pass: one token for each beam of several slots, or a prompt's tokens for one.
#pragma once

#include "attention.h"
#include "half_attention.h"

typedef struct {
    Matrix qkv_proj, o_proj, up_proj, down_proj, cross_q_proj, cross_o_proj;
    const float *qk_norm;  // gains [heads + kv_heads][head_dim], if it has them
    // [positions][2][head_dim]: cosines, and sines that are negated at even places.
    const float *rotary;
} DecoderLayer;

typedef struct {
    int32_t layer_count, width, heads, kv_heads, head_dim;
    Before norm, activation;
    float epsilon, attention_scale;
    const DecoderLayer *layers;
    // The mean row is applied apart, in float32: that leaves less to round, and a repetition
    // penalty depends on a logit's sign and size.
    Matrix head;
    const float *mean_row;
} Decoder;

typedef struct {
    float *x;                      // [slots][tokens][beams][width], which is overwritten
    int32_t slots, tokens, beams;  // one of the last two is 1
    const int64_t *positions;      // of each slot's first token
    // [2 * layers][slots][kv_heads][capacity][beams][head_dim]. A slot's beams write side by side.
    Half *cache;
    int64_t layer_stride, capacity;
    // [slots][beams][capacity]: the beam that holds each position of a beam's past.
    uint8_t *ancestry;
    const char *const *cross;  // for each slot, [layers][heads][head_bytes]
    const int32_t *windows;    // and its encoder positions
    float *logits;             // [scored][vocabulary], for the last rows
    int32_t scored;
    // For each layer and head, null or where to write its cross-attention scores.
    float *const *watched;
} Pass;

INLINE Half *cached(const Decoder *d, const Pass *p, int layer, int slot, int kv_head) {
    return p->cache + 2 * layer * p->layer_stride +
           (slot * d->kv_heads + kv_head) * p->capacity * p->beams * d->head_dim;
}

// Finish a row's queries and keys, and put its keys and values into the cache.
static void write_cache(const Decoder *d, const Pass *p, int layer, int row, float *qkv) {
    const DecoderLayer *l = d->layers + layer;
    const int size = d->head_dim, slot = row / (p->tokens * p->beams), beam = row % p->beams;
    const int64_t position = p->positions[slot] + row % p->tokens;
    for (int head = 0; (l->qk_norm || l->rotary) && head < d->heads + d->kv_heads; head++) {
        float *own = qkv + head * size;
        if (l->qk_norm) normalize(own, size, 0, d->epsilon, own);
        for (int i = 0, left = size; i < size; i += LANES, left -= LANES) {
            Floats v = load_some(own + i, left);
            if (l->qk_norm) v *= load_some(l->qk_norm + head * size + i, left);
            if (l->rotary) {
                const float *cosines = l->rotary + position * 2 * size + i;
                v = v * load_some(cosines, left) + SWAP(v, 1) * load_some(cosines + size, left);
            }
            store_some(own + i, v, left);
        }
    }
    for (int head = 0; head < d->kv_heads; head++) {
        Half *place = cached(d, p, layer, slot, head) + (position * p->beams + beam) * size;
        const float *key = qkv + (d->heads + head) * size, *value = key + d->kv_heads * size;
        to_halves(key, size, place), to_halves(value, size, place + p->layer_stride);
    }
    if (p->beams > 1) p->ancestry[row * p->capacity + position] = beam;
}

// Each query in `qkv` is replaced by what it attended to.
static void self_attention(Team team, const Decoder *d, const Pass *p, int layer, float *qkv,
                           float *scores) {
    const int rows = p->slots * p->tokens * p->beams, groups = d->heads / d->kv_heads;
    const size_t stride = d->layers[layer].qkv_proj.outputs;
    FOR_SHARE (row, team, rows) write_cache(d, p, layer, row, qkv + row * stride);
    barrier(team);
    FOR_SHARE (task, team, d->heads * rows) {
        int head = task / rows, row = task % rows, slot = row / (p->tokens * p->beams);
        int length = p->positions[slot] + row % p->tokens + 1;
        float *query = qkv + row * stride + head * d->head_dim;
        const Half *keys = cached(d, p, layer, slot, head / groups);
        const uint8_t *ancestry = p->beams > 1 ? p->ancestry + row * p->capacity : 0;
        attend_halves(d->head_dim, query, d->attention_scale, keys, keys + p->layer_stride, length,
                      p->beams, ancestry, scores);
    }
    barrier(team);
}

// A slot's rows attend together, so its keys and values are read once for all its beams.
static void cross_attention(Team team, const Decoder *d, const Pass *p, int layer, float *queries,
                            char *own) {
    const int count = p->tokens * p->beams;
    FOR_SHARE (task, team, d->heads * p->slots) {
        int slot = task % p->slots, number = layer * d->heads + task / p->slots,
            window = p->windows[slot];
        Head head =
            head_at(p->cross[slot] + number * head_bytes(window, d->head_dim), window, d->head_dim);
        float *first = queries + (size_t)slot * count * d->width + task / p->slots * d->head_dim;
        attend(&head, first, d->width, count, p->watched ? p->watched[number] : 0, own);
    }
    barrier(team);
}

typedef struct {
    const Decoder *decoder;
    const Pass *pass;
    size_t widest;  // of any layer's outputs
} DecoderArguments;

static void decoder_work(Team team, const void *arguments, char *shared, char *own) {
    const DecoderArguments *a = arguments;
    const Decoder *d = a->decoder;
    const Pass *p = a->pass;
    const int rows = p->slots * p->tokens * p->beams;
    float *inner = take(&shared, rows * a->widest * sizeof(float));
    const Product from_stream = {p->x, d->width, inner, rows, d->norm, d->epsilon};
    for (int layer = 0; layer < d->layer_count; layer++) {
        const DecoderLayer *l = d->layers + layer;
        multiply(team, &l->qkv_proj, from_stream, shared);
        self_attention(team, d, p, layer, inner, (float *)own);
        multiply(team, &l->o_proj, (Product){inner, l->qkv_proj.outputs, p->x, rows, .adds = 1},
                 shared);
        if (p->cross) {
            multiply(team, &l->cross_q_proj, from_stream, shared);
            cross_attention(team, d, p, layer, inner, own);
            multiply(team, &l->cross_o_proj, (Product){inner, d->width, p->x, rows, .adds = 1},
                     shared);
        }
        multiply(team, &l->up_proj, from_stream, shared);
        multiply(team, &l->down_proj,
                 (Product){inner, l->up_proj.outputs, p->x, rows, d->activation, .adds = 1},
                 shared);
    }
    if (!p->scored) return;
    float *scored = p->x + (size_t)(rows - p->scored) * d->width, *levels = inner;
    FOR_SHARE (row, team, p->scored) {
        float *x = scored + (size_t)row * d->width;
        Floats level = {0};
        normalize(x, d->width, d->norm == LAYER_NORM, d->epsilon, x);
        for (int i = 0; i < d->width; i += LANES)
            level += load_some(x + i, d->width - i) * load_some(d->mean_row + i, d->width - i);
        levels[row] = total(level);
    }
    barrier(team);
    multiply(team, &d->head, (Product){scored, d->width, p->logits, p->scored, .levels = levels},
             shared);
}

EXPORT int decode(const Decoder *d, const Pass *p, int threads) {
    size_t rows = p->slots * p->tokens * p->beams, widest = d->width, window = 0;
    for (const DecoderLayer *l = d->layers; l < d->layers + d->layer_count; l++) {
        if (l->qkv_proj.outputs > widest) widest = l->qkv_proj.outputs;
        if (l->up_proj.outputs > widest) widest = l->up_proj.outputs;
    }
    for (int slot = 0; p->cross && slot < p->slots; slot++)
        if (p->windows[slot] > window) window = p->windows[slot];
    DecoderArguments arguments = {d, p, widest};
    size_t for_rows = rows * (widest * sizeof(float) + 2 * round_up(widest, RUN));
    return run(decoder_work, &arguments, threads, for_rows,
               p->capacity * sizeof(float) + attention_bytes(window, d->head_dim));
}
