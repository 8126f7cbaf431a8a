// From float32 to 8 bits. Each block of a row, of weights or of activations, has its own scale.
#pragma once

#include "simd.h"

#define RUN 64  // channels that are rotated together. A row is padded to whole runs, its `depth`
#define RUN_VECTORS (RUN / LANES)

// A PANEL of a matrix's outputs lies together in memory, and meets TILE_ROWS rows at a time.
#define VECTOR_ROWS 6  // as many as have their sums in vector registers
#ifdef WITH_AMX
#define TILE_ROWS 32
#define HEADER_BYTES 64  // AMX loads codes twice as fast from the start of a cache line
#else
#define TILE_ROWS VECTOR_ROWS
#define HEADER_BYTES sizeof(BlockHeader)
#endif
#ifdef __AVX512VNNI__
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif
#define PANEL (PANEL_VECTORS * LANES)

// In a panel, each block has its codes [block / 4][PANEL][4], and then its PANEL scales.
typedef struct {
    int32_t outputs, inputs, block;
    char *panels;
    float *balance;  // [depth], which the inputs are multiplied by and the weights divided by
    float *bias;     // [outputs]
    // If not null, [inputs]: the mean row, which is left out of the panels and applied in float32.
    float *mean_row;
} Matrix;

// In a row of activations, each block has this and then its codes.
typedef struct {
    float scale;
    int32_t offset;  // undoes WEIGHT_OFFSET
} BlockHeader;

INLINE int depth_of(const Matrix *m) { return round_up(m->inputs, RUN); }
INLINE int blocks_of(const Matrix *m) { return count_of(depth_of(m), m->block); }
INLINE size_t row_bytes(const Matrix *m) { return depth_of(m) + blocks_of(m) * HEADER_BYTES; }
INLINE size_t panel_bytes(const Matrix *m) {
    return PANEL * (depth_of(m) + blocks_of(m) * sizeof(float));
}
EXPORT size_t matrix_bytes(const Matrix *m) { return count_of(m->outputs, PANEL) * panel_bytes(m); }

// What is done to a row on its way into a matrix. A norm's gain and bias are in the matrix already.
typedef enum { AS_IS, LAYER_NORM, RMS_NORM, GELU, GELU_TANH, SWIGLU } Before;

static void normalize(const float *x, int size, int centred, float epsilon, float *out) {
    Floats sums = {0}, squares = {0};
    if (centred)
        for (int i = 0; i < size; i += LANES) sums += load_some(x + i, size - i);
    float mean = total(sums) / size;
    for (int i = 0; i < size; i += LANES) {
        Floats v = where(LANE < size - i, load_some(x + i, size - i) - mean, all(0));
        squares += v * v;
    }
    float scale = 1 / __builtin_sqrtf(total(squares) / size + epsilon);
    for (int i = 0; i < size; i += LANES)
        store_some(out + i, (load_some(x + i, size - i) - mean) * scale, size - i);
}

INLINE Floats activate(const float *x, int i, int size, Before before) {
    Floats v = load_some(x + i, size - i), square = v * v;
    if (before == SWIGLU) return times_sigmoid(v, v) * load_some(x + size + i, size - i);
    if (before == GELU_TANH) return times_sigmoid(v, v * (1.5957691216f + 0.0713548163f * square));
    if (before != GELU) return v;
    // The normal distribution's log-odds as a polynomial, which gives GELU within 3e-5.
    square = minimum(square, all(49));
    return times_sigmoid(v, v * (1.5950158f + square * (0.0740113f - 0.00070303f * square)));
}

// Fills `out` [depth].
INLINE void prepare(const float *x, int size, Before before, float epsilon, float *out) {
    int depth = round_up(size, RUN);
    FOR_UNROLLED (int i = 1; i <= RUN_VECTORS; i++) store(out + depth - i * LANES, all(0));
    if (before == LAYER_NORM || before == RMS_NORM)
        normalize(x, size, before == LAYER_NORM, epsilon, out);
    else
        for (int i = 0; i < size; i += LANES) store(out + i, activate(x, i, size, before));
}

// Scale each channel, and turn each run by Hadamard's matrix, so that no outlier sets its block's
// scale. Done to both sides, that multiplies their product by RUN and changes nothing else.
INLINE void rotate(float *row, const float *scales, int depth) {
    for (int start = 0; start < depth; start += RUN) {
        Floats v[RUN_VECTORS];
        FOR_UNROLLED (int i = 0; i < RUN_VECTORS; i++) {
            v[i] = load(row + start + i * LANES) * load(scales + start + i * LANES);
#define STEP(d) v[i] = SWAP(v[i], d) + v[i] * where((LANE & d) > 0, all(-1), all(1));
            EACH_DISTANCE(STEP)
#undef STEP
        }
        FOR_UNROLLED (int d = 1; d < RUN_VECTORS; d *= 2)
            FOR_UNROLLED (int i = 0; i < RUN_VECTORS; i++)
                if (!(i & d)) {
                    Floats sum = v[i] + v[i + d];
                    v[i + d] = v[i] - v[i + d], v[i] = sum;
                }
        FOR_UNROLLED (int i = 0; i < RUN_VECTORS; i++) store(row + start + i * LANES, v[i]);
    }
}

#define SMALLEST_PEAK 1e-30f

// Round a block's values into `codes`.
INLINE BlockHeader round_block(const float *values, int size, char *codes) {
    Floats peaks = all(SMALLEST_PEAK);
    for (int i = 0; i < size; i += LANES) peaks = larger_size(peaks, load(values + i));
    float peak = largest_size(peaks), factor = 127 / peak;
    Ints sums = {0}, v[4];
    for (int i = 0; i < size; i += 4 * LANES) {
        FOR_UNROLLED (int j = 0; j < 4; j++)
            sums += v[j] = rounded(load(values + i + j * LANES) * factor);
        store_bytes(codes + i, v);
    }
    return (BlockHeader){peak * (1.0f / 127),
                         rounded(all(-WEIGHT_OFFSET * total(as_floats(sums))))[0]};
}

// Write one row of activations for `m`. `values` [depth] is overwritten.
INLINE void quantize_row(const Matrix *m, float *values, char *row) {
    int depth = depth_of(m);
    rotate(values, m->balance, depth);
    for (int start = 0; start < depth; start += m->block) {
        int size = smaller(m->block, depth - start);
        *(BlockHeader *)row = round_block(values + start, size, row + HEADER_BYTES);
        row += HEADER_BYTES + size;
    }
}

// Write one output's weights. `values` [depth] is overwritten, and `scales` undoes the balance.
INLINE void quantize_output(const Matrix *m, int output, float *values, const float *scales) {
    int depth = depth_of(m);
    uint32_t *words = (uint32_t *)(m->panels + output / PANEL * panel_bytes(m)) + output % PANEL;
    rotate(values, scales, depth);
    for (int start = 0; start < depth; start += m->block) {
        int size = smaller(m->block, depth - start);
        uint32_t codes[size / 4];
        float scale = round_block(values + start, size, (char *)codes).scale / RUN;
        for (int i = 0; i < size / 4; i++, words += PANEL)
            *words = codes[i] ^ WEIGHT_OFFSET * 0x01010101u;
        copy(words, &scale, sizeof scale);
        words += PANEL;
    }
}
