// The innermost product: a few 8-bit rows and one panel of a matrix.
#pragma once

#include "amx.h"
#include "quantize.h"

#define PREFETCH_BYTES 4096

// Memory to fetch while a tile computes: `pace` bytes for each vector of weights that it reads.
typedef struct {
    const char *from;
    size_t pace;
} Ahead;

// A row's first block sets its results, and the later ones add to them.
INLINE void add_block(float *place, Ints sums, Floats scale, int start) {
    store(place, as_floats(sums) * scale + (start ? load(place) : all(0)));
}

INLINE void multiply_vectors_of(const int count, const Matrix *m, const char *panel,
                                const char *rows, float *out, size_t out_stride, Ahead ahead) {
    const size_t stride = row_bytes(m);
    for (int start = 0, depth = depth_of(m); start < depth; start += m->block) {
        const char *headers = rows;
        Ints sums[VECTOR_ROWS][PANEL_VECTORS];
        FOR_UNROLLED (int r = 0; r < count; r++)
            FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++)
                sums[r][c] = load_word(headers + r * stride + offsetof(BlockHeader, offset));
        rows += HEADER_BYTES;
        FOR_NOT_UNROLLED (const char *end = rows + smaller(m->block, depth - start); rows < end;
                          rows += 4, panel += 4 * PANEL) {
            Ints weights[PANEL_VECTORS];
            FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++, ahead.from += ahead.pace) {
                weights[c] = (Ints)load(panel + c * sizeof(Ints));
                __builtin_prefetch(ahead.from, 0, 2);
            }
            FOR_UNROLLED (int r = 0; r < count; r++) {
                Ints inputs = load_word(rows + r * stride);
                FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++)
                    sums[r][c] = add_products(sums[r][c], weights[c], inputs);
            }
        }
        FOR_UNROLLED (int r = 0; r < count; r++)
            FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++) {
                Floats scale =
                    (Floats)load_word(headers + r * stride) * load(panel + c * sizeof(Floats));
                add_block(out + r * out_stride + c * LANES, sums[r][c], scale, start);
            }
        panel += PANEL * sizeof(float), ahead.from += PANEL_VECTORS * ahead.pace;
    }
}

#ifdef WITH_AMX
// Two AMX tiles of rows, which overlap if there are under 32, meet half of the panel at a time.
// The sums are exact, so a row's result is the same as from the vectors.
static void multiply_amx(int count, const Matrix *m, const char *panel, const char *rows,
                         float *out, size_t out_stride, Ahead ahead) {
    const size_t stride = row_bytes(m), second = count - AMX_ROWS;
    _Alignas(64) Ints sums[TILE_ROWS][PANEL_VECTORS];
    for (int start = 0, depth = depth_of(m); start < depth; start += m->block) {
        const int size = smaller(m->block, depth - start);
        const char *codes = rows + HEADER_BYTES;
        for (int c = 0; c < PANEL_VECTORS; c += 2) {
            TILE_ZERO(0), TILE_ZERO(1), TILE_ZERO(2), TILE_ZERO(3);
            for (int i = 0; i < size; i += RUN) {
                const char *weights = panel + i * PANEL + c * sizeof(Ints);
                TILE_LOAD(4, codes + i, stride), TILE_LOAD(6, weights, 4 * PANEL);
                TILE_PRODUCT(0, 4, 6);
                TILE_LOAD(7, weights + sizeof(Ints), 4 * PANEL), TILE_PRODUCT(1, 4, 7);
                TILE_LOAD(5, codes + second * stride + i, stride);
                TILE_PRODUCT(2, 5, 6), TILE_PRODUCT(3, 5, 7);
                for (const char *end = ahead.from + 2 * AMX_ROWS * ahead.pace; ahead.from < end;
                     ahead.from += 64)
                    __builtin_prefetch(ahead.from, 0, 2);
            }
            TILE_STORE(0, sums[0] + c, sizeof *sums), TILE_STORE(1, sums[0] + c + 1, sizeof *sums);
            TILE_STORE(2, sums[second] + c, sizeof *sums);
            TILE_STORE(3, sums[second] + c + 1, sizeof *sums);
        }
        panel += size * PANEL;
        Floats scales[PANEL_VECTORS];
        FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++)
            scales[c] = load(panel + c * sizeof(Floats));
        for (int r = 0; r < count; r++) {
            Floats scale = (Floats)load_word(rows + r * stride);
            Ints offset = load_word(rows + r * stride + offsetof(BlockHeader, offset));
            FOR_UNROLLED (int c = 0; c < PANEL_VECTORS; c++)
                add_block(out + r * out_stride + c * LANES, sums[r][c] + offset, scale * scales[c],
                          start);
        }
        rows += HEADER_BYTES + size, panel += PANEL * sizeof(float);
        ahead.from += PANEL_VECTORS * ahead.pace;
    }
}
#endif

// `out` [count][PANEL], for at most TILE_ROWS rows. Code for each count keeps sums in registers.
static void multiply_tile(int count, const Matrix *m, const char *panel, const char *rows,
                          float *out, size_t out_stride, Ahead ahead) {
#ifdef WITH_AMX
    if (count >= AMX_ROWS) return multiply_amx(count, m, panel, rows, out, out_stride, ahead);
#endif
#define CASE(n) \
    case n: multiply_vectors_of(n, m, panel, rows, out, out_stride, ahead); break;
    for (; count > 0;
         count -= VECTOR_ROWS, rows += VECTOR_ROWS * row_bytes(m), out += VECTOR_ROWS * out_stride)
        switch (smaller(count, VECTOR_ROWS)) {
            CASE(1)
            CASE(2)
            CASE(3)
            CASE(4)
            CASE(5)
            CASE(6)
        }
#undef CASE
}

INLINE Ahead just_ahead(const char *panel) { return (Ahead){panel + PREFETCH_BYTES, sizeof(Ints)}; }
