// The loop that replays recorded calls. The library needs only malloc and the like from libc.
#include "attention_calls.h"

// With many rows, a thread takes this many through a run of calls, and they stay in its cache.
#define ROW_BLOCK 96

typedef struct {
    const Call *calls, *end;
    const Inputs *inputs;
} Replay;

// Run row-wise calls on `count` rows from `first` on. `memory` is the team's.
static void on_rows(Team team, Replay r, float *queries, int first, int count, char *memory) {
    const int64_t *strides = r.inputs->strides;
    float *at[BUFFERS] = {r.inputs->buffers[INPUT], r.inputs->buffers[OUTPUT], queries};
    for (Buffer b = INPUT; b < SCRATCH; b++) at[b] += first * strides[b];
    at[SCRATCH] = take(&memory, count * strides[SCRATCH] * sizeof(float));
    for (const Call *c = r.calls; c < r.end; c++) {
        Rows source = {at[c->source], strides[c->source], count};
        if (c->kind == NORMALIZE)
            normalize_rows(team, c, source);
        else
            multiply(team, c, source, (Rows){at[c->target], strides[c->target]}, memory);
    }
}

static void replay_work(Team team, const void *arguments, char *shared, char *own) {
    const Replay *all = arguments;
    const Inputs *in = all->inputs;
    float *queries = take(&shared, in->rows * in->strides[QUERIES] * sizeof(float));
    const int blocks = round_up(count_of(in->rows, ROW_BLOCK), team.size),
              size = round_up(count_of(in->rows, blocks), TILE_ROWS);
    for (const Call *c = all->calls, *next; c < all->end; c = next) {
        next = c + 1;
        while (c->kind <= NORMALIZE && next < all->end && next->kind <= NORMALIZE) next++;
        if (c->kind == CACHED_ATTENTION)
            cached_attention(team, c, in, queries, own);
        else if (c->kind == CROSS_ATTENTION)
            cross_attention(team, c, in, queries, own);
        else if (c->kind == PACKED_ATTENTION)
            packed_attention(team, c, in, queries, own);
        else if (in->in_blocks && in->rows > ROW_BLOCK)
            FOR_CLAIMED (block, team, count_of(in->rows, size))
                on_rows(ALONE, (Replay){c, next, in}, queries, block * size,
                        smaller(size, in->rows - block * size), own);
        else {
            on_rows(team, (Replay){c, next, in}, queries, 0, in->rows, shared);
            continue;  // each of those calls ends with a barrier
        }
        barrier(team);
    }
}

EXPORT int replay(const Call *calls, int count, const Inputs *in, int threads) {
    size_t codes = 0, for_attention = 0;
    for (const Call *c = calls; c < calls + count; c++) {
        if (c->matrix && row_bytes(c->matrix) > codes) codes = row_bytes(c->matrix);
        if (c->head_dim)
            for_attention = 2 * head_bytes(in->longest, c->head_dim) +
                            attention_bytes(in->longest, c->head_dim);
    }
    const size_t rows = in->in_blocks ? ROW_BLOCK : round_up(in->rows, TILE_ROWS),
                 for_rows = rows * (codes + (in->strides[SCRATCH] + 1) * sizeof(float));
    return run(replay_work, &(Replay){calls, calls + count, in}, threads,
               in->rows * in->strides[QUERIES] * sizeof(float) + for_rows,
               for_attention + in->in_blocks * for_rows);
}
