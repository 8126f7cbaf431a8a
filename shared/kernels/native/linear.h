// Products of 8-bit rows and an 8-bit matrix. A row's result never depends on the other rows.
#pragma once

#include "call.h"
#include "team.h"
#include "tile.h"

typedef struct {
    float *first;
    size_t stride;
    int count;
} Rows;

// `codes` has room for every row and one more float for each, and is the team's.
static void multiply(Team team, const Call *call, Rows x, Rows y, char *codes) {
    const Matrix *m = call->matrix;
    const size_t stride = row_bytes(m), bytes = panel_bytes(m);
    const int adds = call->adds;
    float *levels = m->mean_row ? (float *)(codes + x.count * stride) : 0;
    FOR_SHARE (row, team, x.count) {
        _Alignas(64) float values[depth_of(m)];
        prepare(x.first + row * x.stride, m->inputs, call->before, call->epsilon, values);
        Floats level = {0};
        for (int i = 0; levels && i < m->inputs; i += LANES)
            level += load(values + i) * load_some(m->mean_row + i, m->inputs - i);
        if (levels) levels[row] = total(level);
        quantize_row(m, values, codes + row * stride);
    }
    barrier(team);
    const int tiles = count_of(x.count, TILE_ROWS);
    FOR_SHARE (number, team, count_of(m->outputs, PANEL)) {
        const char *panel = m->panels + number * bytes;
        const int first = number * PANEL, width = smaller(PANEL, m->outputs - first);
        for (int tile = 0; tile < tiles; tile++) {
            // Several tiles share out the next panel, so that reading and arithmetic overlap.
            Ahead ahead = {panel + bytes + bytes * tile / tiles, count_of(sizeof(Ints), tiles)};
            int row = tile * TILE_ROWS, count = smaller(TILE_ROWS, x.count - row);
            _Alignas(64) float sums[TILE_ROWS][PANEL];
            multiply_tile(count, m, panel, codes + row * stride, *sums, PANEL,
                          tiles > 1 ? ahead : just_ahead(panel));
            for (int r = 0; r < count; r++) {
                float *out = y.first + (row + r) * y.stride + first,
                      level = levels ? levels[row + r] : 0;
                for (int c = 0; c < width; c += LANES) {
                    Floats v =
                        load(sums[r] + c) + load_some(m->bias + first + c, width - c) + level;
                    store_some(out + c, adds ? v + load_some(out + c, width - c) : v, width - c);
                }
            }
        }
    }
    barrier(team);
}

// A LayerNorm, in place.
static void normalize_rows(Team team, const Call *call, Rows rows) {
    const float *gain = call->gains, *bias = gain + call->width;
    FOR_SHARE (row, team, rows.count) {
        float *x = rows.first + row * rows.stride;
        normalize(x, call->width, 1, call->epsilon, x);
        for (int i = 0, left = call->width; left > 0; i += LANES, left -= LANES) {
            Floats v = load_some(x + i, left);
            store_some(x + i, v * load_some(gain + i, left) + load_some(bias + i, left), left);
        }
    }
    barrier(team);
}

typedef struct {
    const Matrix *matrix;
    const float *weights, *gain;
} PackArguments;

static void pack_work(Team team, const void *arguments, char *shared, char *own) {
    const PackArguments *a = arguments;
    const Matrix *m = a->matrix;
    const int depth = depth_of(m), inputs = m->inputs;
    float *scales = take(&shared, depth * sizeof(float)),
          *means = take(&shared, depth * sizeof(float));
    int first = depth / LANES * team.member / team.size * LANES,
        end = depth / LANES * (team.member + 1) / team.size * LANES;
    for (int i = first; i < end; i++) scales[i] = means[i] = m->balance[i] = 0;
    end = smaller(end, inputs);
    for (int output = 0; output < m->outputs; output++)
        for (int i = first; i < end; i += LANES) {
            Floats v = load_some(a->weights + (size_t)output * inputs + i, inputs - i);
            store(means + i, load(means + i) + v), store(scales + i, load(scales + i) + v * v);
        }
    for (int i = first; i < end; i++) {
        means[i] = m->mean_row ? m->mean_row[i] = means[i] / m->outputs : 0;
        float variance = scales[i] / m->outputs - means[i] * means[i],
              floor = 1e-6f * means[i] * means[i] + 1e-24f;
        // After a norm, a channel's size is about its gain. Giving the inputs and the weights the
        // same sizes makes the rounding error least. Elsewhere nothing is known of the inputs.
        float gain = a->gain ? a->gain[i] : 1,
              size = __builtin_sqrtf(variance < floor ? floor : variance);
        float share = a->gain ? __builtin_sqrtf(size / (__builtin_fabsf(gain) + 1e-6f)) : 1;
        m->balance[i] = gain * share, scales[i] = 1 / share;
    }
    barrier(team);
    float *values = (float *)own;
    FOR_SHARE (panel, team, count_of(m->outputs, PANEL))
        for (int output = panel * PANEL; output < (panel + 1) * PANEL; output++) {
            const float *weights = a->weights + (size_t)smaller(output, m->outputs - 1) * inputs;
            prepare(weights, inputs, AS_IS, 0, values);
            for (int i = 0; i < depth; i += LANES)
                store(values + i, load(values + i) - load(means + i));
            quantize_output(m, output, values, scales);
        }
}

// Fill the panels and the balance from `weights` [outputs][inputs], times each input's `gain`.
EXPORT int pack_matrix(const Matrix *m, const float *weights, const float *gain, int threads) {
    PackArguments arguments = {m, weights, gain};
    return run(pack_work, &arguments, threads, 2 * depth_of(m) * sizeof(float),
               depth_of(m) * sizeof(float));
}
