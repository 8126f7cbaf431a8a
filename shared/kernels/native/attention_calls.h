// The three attention operators. Each replaces the queries by what they attend to.
#pragma once

#include "attention.h"
#include "call.h"
#include "half_attention.h"

// Up to this length, attention costs little beside the matrices, and is worth the precision.
#define SHORT_SEQUENCE 96

INLINE Half *cached_keys(const Call *c, const Inputs *in, int sequence, int kv_head) {
    return in->cache + 2 * c->cache_index * in->cache_stride +
           (sequence * c->kv_heads + kv_head) * in->capacity * in->beams * c->head_dim;
}

// Finish a row's queries and keys, and put its keys and values into the cache.
static void write_cache(const Call *c, const Inputs *in, int row, float *qkv) {
    const int size = c->head_dim, sequence = row / (in->tokens * in->beams), beam = row % in->beams;
    const int64_t position = in->starts[sequence] + row % in->tokens;
    for (int head = 0; (c->gains || c->rotary) && head < c->heads + c->kv_heads; head++) {
        float *own = qkv + head * size;
        if (c->gains) normalize(own, size, 0, c->epsilon, own);
        for (int i = 0, left = size; i < size; i += LANES, left -= LANES) {
            Floats v = load_some(own + i, left);
            if (c->gains) v *= load_some(c->gains + head * size + i, left);
            if (c->rotary) {
                const float *cosines = c->rotary + position * 2 * size + i;
                v = v * load_some(cosines, left) + SWAP(v, 1) * load_some(cosines + size, left);
            }
            store_some(own + i, v, left);
        }
    }
    for (int head = 0; head < c->kv_heads; head++) {
        Half *place = cached_keys(c, in, sequence, head) + (position * in->beams + beam) * size;
        const float *key = qkv + (c->heads + head) * size, *value = key + c->kv_heads * size;
        to_halves(key, size, place), to_halves(value, size, place + in->cache_stride);
    }
    if (in->beams > 1) in->ancestry[row * in->capacity + position] = beam;
}

static void cached_attention(Team team, const Call *c, const Inputs *in, float *qkv, char *own) {
    const size_t stride = in->strides[QUERIES];
    FOR_SHARE (row, team, in->rows) write_cache(c, in, row, qkv + row * stride);
    barrier(team);
    FOR_SHARE (task, team, c->heads * in->rows) {
        int head = task / in->rows, row = task % in->rows,
            sequence = row / (in->tokens * in->beams);
        const Half *keys = cached_keys(c, in, sequence, head / (c->heads / c->kv_heads));
        attend_halves(c->head_dim, qkv + row * stride + head * c->head_dim, c->scale, keys,
                      keys + in->cache_stride, in->starts[sequence] + row % in->tokens + 1,
                      in->beams, in->ancestry + row * in->capacity, (float *)own);
    }
}

// A sequence's rows attend together, so its keys and values are read once for all its beams.
static void cross_attention(Team team, const Call *c, const Inputs *in, float *queries, char *own) {
    const size_t count = in->tokens * in->beams, stride = in->strides[QUERIES];
    FOR_SHARE (task, team, c->heads * in->sequences) {
        int sequence = task % in->sequences, head = task / in->sequences,
            number = c->cache_index * c->heads + head, window = in->windows[sequence];
        const char *packed = in->cross[sequence] + number * head_bytes(window, c->head_dim);
        Head keys = head_at(packed, window, c->head_dim);
        attend(&keys, queries + sequence * count * stride + head * c->head_dim, stride, count,
               in->watched ? in->watched[number] : 0, own);
    }
}

// One head of one sequence, for its queries from `first` to `end`.
static void attend_sequence(const Call *c, float *queries, size_t stride, int length, int first,
                            int end, char *own) {
    const int size = c->head_dim, width = c->heads * size;
    if (length > SHORT_SEQUENCE) {
        Head head = head_at(own, length, size);
        pack_head(&head, queries + width, queries + 2 * width, stride);
        return attend(&head, queries + first * stride, stride, end - first, 0, own + head.bytes);
    }
    Half *keys = take(&own, 2 * length * size * sizeof(Half)), *values = keys + length * size;
    for (int row = 0; row < length; row++) {
        to_halves(queries + row * stride + width, size, keys + row * size);
        to_halves(queries + row * stride + 2 * width, size, values + row * size);
    }
    for (int row = first; row < end; row++)
        attend_halves(size, queries + row * stride, 1, keys, values, length, 1, 0, (float *)own);
}

// Over sequences that lie end to end.
static void packed_attention(Team team, const Call *c, const Inputs *in, float *qkv, char *own) {
    const size_t stride = in->strides[QUERIES];
    // Each part packs its head again, so heads are divided only to keep every thread busy.
    int parts = 1;
    while (in->sequences < team.size && in->sequences * c->heads * parts % team.size && parts < 4)
        parts++;
    FOR_CLAIMED (task, team, in->sequences * c->heads * parts) {
        int part = task % parts, head = task / parts % c->heads, sequence = task / parts / c->heads;
        int length = in->starts[sequence + 1] - in->starts[sequence];
        attend_sequence(c, qkv + in->starts[sequence] * stride + head * c->head_dim, stride, length,
                        length * part / parts, length * (part + 1) / parts, own);
    }
}
