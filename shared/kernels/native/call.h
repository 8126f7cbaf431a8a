// A recorded call of an operator, and what changes from one replay to the next.
#pragma once

#include "quantize.h"

// The first two work on each row apart.
typedef enum { MULTIPLY, NORMALIZE, CACHED_ATTENTION, CROSS_ATTENTION, PACKED_ATTENTION } Operator;

// The caller gives the first two. Attention works in place in the third. The last holds values
// only from one row-wise call to the next, so each thread can have its own.
typedef enum { INPUT, OUTPUT, QUERIES, SCRATCH, BUFFERS } Buffer;

typedef struct {
    Operator kind;
    Buffer source, target;
    Before before;
    int32_t adds;  // to what the target holds
    int32_t width, heads, kv_heads, head_dim, cache_index;
    float epsilon, scale;
    const Matrix *matrix;
    // A LayerNorm's gain and then its bias, or the gains [heads + kv_heads][head_dim] of the norm
    // of queries and keys.
    const float *gains;
    // [positions][2][head_dim]: cosines, and sines that are negated at even places.
    const float *rotary;
} Call;

typedef struct {
    float *buffers[BUFFERS];
    int64_t strides[BUFFERS];  // in floats. The input's rows may overlap, as a convolution's do
    int32_t rows;
    int32_t in_blocks;  // whether many rows are divided among the threads, in place of the weights
    int32_t longest;    // the most positions that any query attends to
    int32_t sequences;
    int32_t tokens, beams;  // of each cached sequence. One of the two is 1
    // Packed, each sequence's first row and then the end. Cached, each one's first position.
    const int64_t *starts;
    // [2 * cache indices][sequences][kv_heads][capacity][beams][head_dim]
    Half *cache;
    int64_t cache_stride, capacity;
    // [sequences][beams][capacity]: the beam that holds each position of a beam's past.
    uint8_t *ancestry;
    const char *const *cross;  // for each sequence, [cache indices][heads][head_bytes]
    const int32_t *windows;    // and its encoder positions
    // For each cache index and head, null or where to write its cross-attention scores.
    float *const *watched;
} Inputs;
