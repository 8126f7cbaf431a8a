// Products of 8-bit rows and an 8-bit matrix. A row's result never depends on the other rows.
#pragma once

#include "team.h"
#include "tile.h"

typedef struct {
    const float *x;
    size_t x_stride;  // in floats. Rows may overlap, as a convolution's do
    float *out;       // [rows][outputs]
    int32_t rows;
    Before before;
    float epsilon;
    int32_t adds;         // to what `out` holds
    const float *levels;  // if given, one more bias for each row
} Product;

// `codes` has room for every row, and is the team's.
static void multiply(Team team, const Matrix *m, Product p, char *codes) {
    const size_t stride = row_bytes(m), bytes = panel_bytes(m);
    FOR_SHARE (row, team, p.rows) {
        _Alignas(64) float values[depth_of(m)];
        prepare(p.x + row * p.x_stride, m->inputs, p.before, p.epsilon, values);
        quantize_row(m, values, codes + row * stride);
    }
    barrier(team);
    const int tiles = count_of(p.rows, TILE_ROWS);
    FOR_SHARE (number, team, count_of(m->outputs, PANEL)) {
        const char *panel = m->panels + number * bytes;
        const int first = number * PANEL, width = smaller(PANEL, m->outputs - first);
        for (int tile = 0; tile < tiles; tile++) {
            // Several tiles share out the next panel, so that reading and arithmetic overlap.
            Ahead ahead = {panel + bytes + bytes * tile / tiles, count_of(sizeof(Ints), tiles)};
            int row = tile * TILE_ROWS, count = smaller(TILE_ROWS, p.rows - row);
            _Alignas(64) float sums[TILE_ROWS][PANEL];
            multiply_tile(count, m, panel, codes + row * stride, *sums, PANEL,
                          tiles > 1 ? ahead : just_ahead(panel));
            for (int r = 0; r < count; r++) {
                float *out = p.out + (size_t)(row + r) * m->outputs + first,
                      level = p.levels ? p.levels[row + r] : 0;
                for (int c = 0; c < width; c += LANES) {
                    Floats v =
                        load(sums[r] + c) + load_some(m->bias + first + c, width - c) + level;
                    store_some(out + c, p.adds ? v + load_some(out + c, width - c) : v, width - c);
                }
            }
        }
    }
    barrier(team);
}

// With many rows, a thread takes this many through a layer by itself, and they stay in its cache.
#define ROW_BLOCK 96

// The rows in a block, so that every member gets as many blocks.
INLINE int block_rows(Team team, int rows) {
    return round_up(count_of(rows, round_up(count_of(rows, ROW_BLOCK), team.size)), TILE_ROWS);
}

typedef struct {
    const Matrix *matrix;
    Product product;
} LinearArguments;

static void linear_work(Team team, const void *arguments, char *shared, char *own) {
    const Matrix *m = ((const LinearArguments *)arguments)->matrix;
    const Product whole = ((const LinearArguments *)arguments)->product;
    if (whole.rows <= ROW_BLOCK) return multiply(team, m, whole, shared);
    int size = block_rows(team, whole.rows);
    FOR_CLAIMED (block, team, count_of(whole.rows, size)) {
        Product part = whole;
        part.x += block * size * whole.x_stride, part.out += (size_t)block * size * m->outputs;
        part.rows = smaller(size, whole.rows - block * size);
        multiply(ALONE, m, part, own);
    }
}

EXPORT int linear(const Matrix *m, const float *x, size_t x_stride, int rows, Before before,
                  float *out, int threads) {
    LinearArguments arguments = {m, {x, x_stride, out, rows, before}};
    return run(linear_work, &arguments, threads, ROW_BLOCK * row_bytes(m),
               ROW_BLOCK * row_bytes(m));
}

typedef struct {
    const Matrix *matrix;
    const float *weights, *gain;
    float *centre;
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
        means[i] = a->centre ? a->centre[i] = means[i] / m->outputs : 0;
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
// If `centre` is given, the mean row is taken out of the weights, and written there.
EXPORT int pack_matrix(const Matrix *m, const float *weights, const float *gain, float *centre,
                       int threads) {
    PackArguments arguments = {m, weights, gain, centre};
    return run(pack_work, &arguments, threads, 2 * depth_of(m) * sizeof(float),
               depth_of(m) * sizeof(float));
}
