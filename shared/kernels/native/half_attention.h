// Attention in float32 over keys and values in float16, for a KV cache and for short texts.
#pragma once

#include "simd.h"

INLINE void to_halves(const float *from, int size, Half *to) {
    for (int i = 0; i < size; i += LANES)
        store_halves(to + i, load_some(from + i, size - i), size - i);
}

INLINE void attend_halves_of(const int size, float *query, float scale, const Half *keys,
                             const Half *values, int length, int beams, const uint8_t *ancestry,
                             float *scores) {
    const int vectors = count_of(size, LANES);
    Floats own[vectors], top = all(MINUS_INFINITY), sum = {0};
    FOR_UNROLLED (int i = 0; i < vectors; i++)
        own[i] = load_some(query + i * LANES, size - i * LANES) * (scale * LOG2_E);
    store(scores + length / LANES * LANES, top);
    for (int position = 0; position < length; position++) {
        size_t place =
            (size_t)(beams > 1 ? position * beams + ancestry[position] : position) * size;
        Floats products = {0};
        FOR_UNROLLED (int i = 0; i < vectors; i++)
            products += own[i] * load_halves(keys + place + i * LANES, size - i * LANES);
        FOR_UNROLLED (int i = 0; i < size; i += 32) __builtin_prefetch(values + place + i);
        scores[position] = total(products);
    }
    for (int i = 0; i < length; i += LANES) top = maximum(top, load(scores + i));
    const float highest = largest(top);
    for (int i = 0; i < length; i += LANES) {
        Floats shares = power_of_two(maximum(all(-60), load(scores + i) - highest), 0);
        store(scores + i, shares), sum += shares;
    }
    FOR_UNROLLED (int i = 0; i < vectors; i++) own[i] = all(0);
    for (int position = 0; position < length; position++) {
        size_t place =
            (size_t)(beams > 1 ? position * beams + ancestry[position] : position) * size;
        FOR_UNROLLED (int i = 0; i < vectors; i++)
            own[i] += scores[position] * load_halves(values + place + i * LANES, size - i * LANES);
    }
    const float factor = 1 / total(sum);
    FOR_UNROLLED (int i = 0; i < vectors; i++)
        store_some(query + i * LANES, own[i] * factor, size - i * LANES);
}

// Replace `query` [size] by what it attends to among the first `length` positions of `keys` and
// `values` [positions][beams][size]. With several beams, `ancestry` names the one at each position.
// `scores` is working memory for `length` + LANES values.
static void attend_halves(int size, float *query, float scale, const Half *keys, const Half *values,
                          int length, int beams, const uint8_t *ancestry, float *scores) {
#define OF(size) attend_halves_of(size, query, scale, keys, values, length, beams, ancestry, scores)
    size == 64 ? OF(64) : size == 128 ? OF(128) : size == 32 ? OF(32) : OF(size);
#undef OF
}
