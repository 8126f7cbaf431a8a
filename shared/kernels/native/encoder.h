// One layer of an encoder, over sequences that lie end to end.
#pragma once

#include "attention.h"
#include "half_attention.h"

// Up to this length, attention costs little beside the matrices, and is worth the precision.
#define SHORT_SEQUENCE 96

typedef struct {
    Matrix qkv_proj, o_proj, up_proj, down_proj;
    // Each is a gain and then a bias. Whisper has none. In BERT, the norm before attention or the
    // MLP is the last step of what came before, so the residual stream goes through it too.
    const float *attention_norm, *mlp_norm;
    int32_t heads;
    float epsilon;
} EncoderLayer;

typedef struct {
    const EncoderLayer *layer;
    float *x;
    const int64_t *starts;  // of each sequence, and then the end of the last
    int sequences, longest;
} EncoderArguments;

static void normalize_stream(Team team, float *rows, int count, int width, const float *norm,
                             float epsilon) {
    if (!norm) return;
    FOR_SHARE (row, team, count) {
        float *x = rows + row * width;
        normalize(x, width, 1, epsilon, x);
        for (int i = 0, left = width; i < width; i += LANES, left -= LANES)
            store_some(x + i,
                       load_some(x + i, left) * load_some(norm + i, left) +
                           load_some(norm + width + i, left),
                       left);
    }
    barrier(team);
}

// These two take at most ROW_BLOCK rows, and working memory that is the team's.
typedef void Stage(Team, const EncoderLayer *, float *x, float *qkv, int rows, char *memory);

static void before_attention(Team team, const EncoderLayer *l, float *x, float *qkv, int rows,
                             char *memory) {
    const int width = l->o_proj.outputs;
    multiply(team, &l->qkv_proj, (Product){x, width, qkv, rows, LAYER_NORM, l->epsilon}, memory);
    normalize_stream(team, x, rows, width, l->attention_norm, l->epsilon);
}

static void after_attention(Team team, const EncoderLayer *l, float *x, float *qkv, int rows,
                            char *memory) {
    const int width = l->o_proj.outputs, inner_width = l->up_proj.outputs;
    float *inner = take(&memory, ROW_BLOCK * inner_width * sizeof(float));
    multiply(team, &l->o_proj, (Product){qkv, 3 * width, x, rows, .adds = 1}, memory);
    multiply(team, &l->up_proj, (Product){x, width, inner, rows, LAYER_NORM, l->epsilon}, memory);
    normalize_stream(team, x, rows, width, l->mlp_norm, l->epsilon);
    multiply(team, &l->down_proj, (Product){inner, inner_width, x, rows, GELU, .adds = 1}, memory);
}

static void on_all_rows(Stage *stage, Team team, const EncoderArguments *a, float *qkv,
                        char *shared, char *own) {
    const size_t width = a->layer->o_proj.outputs;
    const int rows = a->starts[a->sequences], size = block_rows(team, rows);
    if (rows <= ROW_BLOCK) return stage(team, a->layer, a->x, qkv, rows, shared);
    FOR_CLAIMED (block, team, count_of(rows, size)) {
        int first = block * size;
        stage(ALONE, a->layer, a->x + first * width, qkv + first * 3 * width,
              smaller(size, rows - first), own);
    }
    barrier(team);
}

// One head of one sequence. Its queries from `first` to `end` are replaced by what they attend to.
static void attend_sequence(float *queries, size_t width, int head_dim, int length, int first,
                            int end, char *own) {
    const size_t stride = 3 * width;
    if (length > SHORT_SEQUENCE) {
        Head head = head_at(own, length, head_dim);
        pack_head(&head, queries + width, queries + 2 * width, stride);
        queries += first * stride;
        return attend(&head, queries, stride, end - first, 0, own + head.bytes);
    }
    Half *keys = take(&own, 2 * length * head_dim * sizeof(Half)),
         *values = keys + length * head_dim;
    for (int row = 0; row < length; row++) {
        to_halves(queries + row * stride + width, head_dim, keys + row * head_dim);
        to_halves(queries + row * stride + 2 * width, head_dim, values + row * head_dim);
    }
    for (int row = first; row < end; row++)
        attend_halves(head_dim, queries + row * stride, 1, keys, values, length, 1, 0,
                      (float *)own);
}

static void encoder_work(Team team, const void *arguments, char *shared, char *own) {
    const EncoderArguments *a = arguments;
    const int heads = a->layer->heads, width = a->layer->o_proj.outputs, head_dim = width / heads;
    float *qkv = take(&shared, a->starts[a->sequences] * 3 * width * sizeof(float));
    on_all_rows(before_attention, team, a, qkv, shared, own);
    // Each part packs its head again, so heads are divided only to keep every thread busy.
    int parts = 1;
    while (a->sequences < team.size && a->sequences * heads * parts % team.size && parts < 4)
        parts++;
    FOR_CLAIMED (task, team, a->sequences * heads * parts) {
        int part = task % parts, head = task / parts % heads, sequence = task / parts / heads;
        int length = a->starts[sequence + 1] - a->starts[sequence];
        float *queries = qkv + a->starts[sequence] * 3 * width + head * head_dim;
        attend_sequence(queries, width, head_dim, length, length * part / parts,
                        length * (part + 1) / parts, own);
    }
    barrier(team);
    on_all_rows(after_attention, team, a, qkv, shared, own);
}

// Changes `x` [rows][width] in place.
EXPORT int encoder_layer(const EncoderLayer *l, float *x, const int64_t *starts, int sequences,
                         int longest, int threads) {
    EncoderArguments arguments = {l, x, starts, sequences, longest};
    int width = l->o_proj.outputs, head_dim = width / l->heads;
    size_t for_attention = 2 * head_bytes(longest, head_dim) + attention_bytes(longest, head_dim);
    size_t for_rows = ROW_BLOCK * (l->up_proj.outputs * sizeof(float) + row_bytes(&l->down_proj) +
                                   row_bytes(&l->up_proj));
    size_t for_qkv = starts[sequences] * 3 * width * sizeof(float);
    return run(encoder_work, &arguments, threads, for_qkv + for_rows, for_attention + for_rows);
}
