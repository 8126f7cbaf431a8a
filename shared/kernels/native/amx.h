// Intel's AMX: eight tiles of 16 rows of 64 bytes. Other builds get empty functions.
#pragma once

#include "simd.h"

#ifdef WITH_AMX
#define AMX_ROWS 16

// In assembly, because GCC's intrinsics do not tell the compiler that they touch memory.
#define ASSEMBLY(...) ({ __asm__ volatile(__VA_ARGS__); })
#define TILE_ZERO(tile) ASSEMBLY("tilezero %%tmm" #tile::)
#define TILE_LOAD(tile, from, stride) \
    ASSEMBLY("tileloadd (%0,%1), %%tmm" #tile::"r"(from), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride) \
    ASSEMBLY("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(to), "r"((size_t)(stride)) : "memory")
// Signed rows by unsigned weights, added to 32-bit sums.
#define TILE_PRODUCT(sums, rows, weights) \
    ASSEMBLY("tdpbsud %%tmm" #weights ", %%tmm" #rows ", %%tmm" #sums::)

static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TILE_SHAPES = {1, {0}, {[0 ... 7] = 64}, {[0 ... 7] = AMX_ROWS}};

// oneDNN gives the same threads other shapes, so ours are set for each call.
INLINE void claim_tiles(void) { ASSEMBLY("ldtilecfg %0" ::"m"(TILE_SHAPES)); }
INLINE void release_tiles(void) { ASSEMBLY("tilerelease" ::); }
#else
INLINE void claim_tiles(void) {}
INLINE void release_tiles(void) {}
#endif
