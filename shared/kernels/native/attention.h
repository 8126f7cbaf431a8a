// Attention over a fixed sequence, as two 8-bit products: an encoder's own, and cross-attention.
#pragma once

#include "linear.h"

#define SHARE_BLOCK 128  // positions whose shares of attention, and whose values, have one scale

// One head's keys and values. Their means are taken out, which leaves less to round: softmax does
// not see the keys' mean, and the values' is a bias.
typedef struct {
    Matrix keys, values;
    size_t bytes;
} Head;

INLINE Head head_at(const char *memory, int positions, int head_dim) {
    int depth = round_up(head_dim, RUN);
    Head head = {{positions, head_dim, depth}, {head_dim, positions, SHARE_BLOCK}, 0};
    char *next = (char *)memory;
    head.keys.balance = take(&next, depth * sizeof(float));
    head.values.bias = take(&next, depth * sizeof(float));
    head.keys.panels = take(&next, matrix_bytes(&head.keys));
    head.values.panels = take(&next, matrix_bytes(&head.values));
    head.bytes = next - memory;
    return head;
}

EXPORT size_t head_bytes(int positions, int head_dim) {
    static const char nowhere;
    return head_at(&nowhere, positions, head_dim).bytes;
}

static void mean_row(const float *rows, size_t stride, int count, int size, float *mean) {
    for (int i = 0; i < round_up(size, RUN); i += LANES) store(mean + i, all(0));
    for (int row = 0; row < count; row++)
        for (int i = 0; i < size; i += LANES)
            store(mean + i, load(mean + i) + load_some(rows + row * stride + i, size - i));
    for (int i = 0; i < size; i += LANES) store(mean + i, load(mean + i) / (float)count);
}

static void pack_keys(const Matrix *m, const float *keys, size_t stride) {
    const int depth = depth_of(m);
    _Alignas(64) float mean[depth], ones[depth], values[depth];
    mean_row(keys, stride, m->outputs, m->inputs, mean);
    // Scores come out in powers of two, which is what the softmax computes.
    for (int i = 0; i < depth; i++) ones[i] = 1, m->balance[i] = LOG2_E;
    if (m->outputs % PANEL)
        __builtin_memset(m->panels + m->outputs / PANEL * panel_bytes(m), 0, panel_bytes(m));
    for (int position = 0; position < m->outputs; position++) {
        prepare(keys + position * stride, m->inputs, AS_IS, 0, values);
        for (int i = 0; i < depth; i += LANES) store(values + i, load(values + i) - load(mean + i));
        quantize_output(m, position, values, ones);
    }
}

// Here a lane is a channel, and the four bytes of its word are four positions.
static void pack_values(const Matrix *m, const float *values, size_t stride) {
    const int depth = depth_of(m);
    mean_row(values, stride, m->inputs, m->outputs, m->bias);
    for (int start = 0; start < depth; start += m->block)
        for (int channel = 0; channel < round_up(m->outputs, PANEL); channel += LANES) {
            int size = smaller(m->block, depth - start),
                real = channel < m->outputs ? smaller(size, m->inputs - start) : 0;
            Floats centred[SHARE_BLOCK], peaks = all(SMALLEST_PEAK), mean = load(m->bias + channel);
            for (int i = 0; i < real; i++) {
                centred[i] =
                    load_some(values + (start + i) * stride + channel, m->outputs - channel) - mean;
                peaks = larger_size(peaks, centred[i]);
            }
            for (int i = real; i < size; i++) centred[i] = all(0);
            char *place = m->panels + channel / PANEL * panel_bytes(m) + channel % PANEL * 4;
            place += start / m->block * PANEL * (m->block + sizeof(float));
            Floats factor = 127 / peaks;
            for (int i = 0; i < size; i += 4, place += 4 * PANEL) {
                Words word = {0};
                FOR_UNROLLED (int j = 0; j < 4; j++)
                    word |= (Words)((rounded(centred[i + j] * factor) + WEIGHT_OFFSET) & 255)
                            << 8 * j;
                store(place, (Floats)word);
            }
            store(place, peaks * (1.0f / 127));
        }
}

INLINE void pack_head(const Head *head, const float *keys, const float *values, size_t stride) {
    pack_keys(&head->keys, keys, stride);
    pack_values(&head->values, values, stride);
}

// Softmax, from `scores` [depth] to a row for the values' matrix. A block's top share is 127.
static void softmax_row(const Matrix *m, float *scores, char *row) {
    const int depth = depth_of(m), blocks = blocks_of(m);
    const size_t block_bytes = HEADER_BYTES + SHARE_BLOCK;
    _Alignas(64) float tops[round_up(blocks, LANES)], sums[round_up(blocks, LANES)];
    store(tops + (blocks - 1) / LANES * LANES, all(MINUS_INFINITY)),
        store(sums + (blocks - 1) / LANES * LANES, all(0));
    for (int i = m->inputs; i < depth; i++) scores[i] = MINUS_INFINITY;
    for (int block = 0; block < blocks; block++) {
        const float *own = scores + block * SHARE_BLOCK;
        Floats top = load(own);
        for (int start = 0; start < smaller(SHARE_BLOCK, depth - block * SHARE_BLOCK); start += RUN)
            FOR_UNROLLED (int i = 0; i < RUN; i += LANES) top = maximum(top, load(own + start + i));
        tops[block] = largest(top);
    }
    for (int block = 0; block < blocks; block++) {
        const float *own = scores + block * SHARE_BLOCK;
        const float shift = 6.98868468f - tops[block];  // log2(127)
        char *codes = row + block * block_bytes + HEADER_BYTES;
        Ints sum = {0}, v[4];
        for (int i = 0; i < smaller(SHARE_BLOCK, depth - block * SHARE_BLOCK); i += 4 * LANES) {
            FOR_UNROLLED (int j = 0; j < 4; j++)
                sum += v[j] = rounded(power_of_two(load(own + i + j * LANES) + shift, 1));
            store_bytes(codes + i, v);
        }
        sums[block] = total(as_floats(sum));
    }
    Floats top = all(MINUS_INFINITY), weighted = {0};
    for (int i = 0; i < blocks; i += LANES) top = maximum(top, load(tops + i));
    for (int i = 0; i < blocks; i += LANES) {
        store(tops + i, power_of_two(maximum(all(-60), load(tops + i) - largest(top)), 0));
        weighted += load(tops + i) * load(sums + i);
    }
    float factor = 1 / total(weighted);
    for (int block = 0; block < blocks; block++)
        *(BlockHeader *)(row + block * block_bytes) =
            (BlockHeader){tops[block] * factor, rounded(all(-WEIGHT_OFFSET * sums[block]))[0]};
}

INLINE size_t attention_bytes(int positions, int head_dim) {
    return TILE_ROWS * (6 * round_up(positions, RUN) + 6 * round_up(head_dim, RUN)) + 1024;
}

// Replace `count` queries, which are scaled already, by what they attend to.
// If `watched` is given, it gets their scores [count][positions].
static void attend(const Head *head, float *queries, size_t stride, int count, float *watched,
                   char *own) {
    const Matrix *keys = &head->keys, *values = &head->values;
    const int positions = keys->outputs, head_dim = keys->inputs, length = depth_of(values),
              depth = depth_of(keys);
    float *scores = take(&own, TILE_ROWS * length * sizeof(float)),
          *mixed = take(&own, TILE_ROWS * depth * sizeof(float));
    char *query_codes = take(&own, TILE_ROWS * row_bytes(keys)),
         *shares = take(&own, TILE_ROWS * row_bytes(values));
    for (int first = 0; first < count; first += TILE_ROWS) {
        int rows = smaller(TILE_ROWS, count - first);
        for (int r = 0; r < rows; r++) {
            prepare(queries + (first + r) * stride, head_dim, AS_IS, 0, mixed);
            quantize_row(keys, mixed, query_codes + r * row_bytes(keys));
        }
        const char *panel = keys->panels;
        for (int start = 0; start < positions; start += PANEL, panel += panel_bytes(keys))
            multiply_tile(rows, keys, panel, query_codes, scores + start, length,
                          first ? (Ahead){panel} : just_ahead(panel));
        for (int r = 0; r < rows; r++) {
            for (int i = 0; watched && i < positions; i += LANES)
                store_some(watched + (size_t)(first + r) * positions + i,
                           load(scores + r * length + i) / LOG2_E, positions - i);
            softmax_row(values, scores + r * length, shares + r * row_bytes(values));
        }
        panel = values->panels;
        for (int start = 0; start < head_dim; start += PANEL, panel += panel_bytes(values))
            multiply_tile(rows, values, panel, shares, mixed + start, depth,
                          first ? (Ahead){panel} : just_ahead(panel));
        for (int r = 0; r < rows; r++)
            for (int i = 0; i < head_dim; i += LANES)
                store_some(queries + (first + r) * stride + i,
                           load(mixed + r * depth + i) + load(values->bias + i), head_dim - i);
    }
}

typedef struct {
    const float *keys_and_values;
    char *out;
    int positions, heads, head_dim;
} HeadsArguments;

static void pack_heads_work(Team team, const void *arguments, char *shared, char *own) {
    const HeadsArguments *a = arguments;
    const int width = a->heads * a->head_dim;
    FOR_CLAIMED (number, team, a->heads) {
        Head head = head_at(a->out + number * head_bytes(a->positions, a->head_dim), a->positions,
                            a->head_dim);
        const float *keys = a->keys_and_values + number * a->head_dim;
        pack_head(&head, keys, keys + width, 2 * width);
    }
}

// From [positions][2][heads][head_dim] to `out` [heads][head_bytes].
EXPORT int pack_heads(const float *keys_and_values, int positions, int heads, int head_dim,
                      char *out, int threads) {
    HeadsArguments arguments = {keys_and_values, out, positions, heads, head_dim};
    return run(pack_heads_work, &arguments, threads, 0, 0);
}
