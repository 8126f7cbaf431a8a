// Vectors, and the few operations that differ between AVX-512 and AVX2.
#pragma once

#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define EXPORT __attribute__((visibility("default")))
#define FOR_UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#define FOR_NOT_UNROLLED(...) _Pragma("GCC unroll 1") for (__VA_ARGS__)
#define copy __builtin_memcpy
#define MINUS_INFINITY (-__builtin_inff())

#ifdef __AVX512BW__
#define LANES 16
#define WIDE(name) _mm512_##name
typedef __m512i Bits;
#else
#define LANES 8
#define WIDE(name) _mm256_##name
typedef __m256i Bits;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Half;

#ifdef __clang__
#define SHUFFLE(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
#define SHUFFLE(v, ...) __builtin_shuffle(v, (Ints){__VA_ARGS__})
#endif
#define EIGHT(n, d) \
    n ^ d, (n + 1) ^ d, (n + 2) ^ d, (n + 3) ^ d, (n + 4) ^ d, (n + 5) ^ d, (n + 6) ^ d, (n + 7) ^ d
#if LANES == 16
#define LANE_NUMBERS(d) EIGHT(0, d), EIGHT(8, d)
#define EACH_DISTANCE(step) step(8) step(4) step(2) step(1)
#else
#define LANE_NUMBERS(d) EIGHT(0, d)
#define EACH_DISTANCE(step) step(4) step(2) step(1)
#endif
// Each lane takes the value of the one whose number differs in the bit `d`.
#define SWAP(v, d) SHUFFLE(v, LANE_NUMBERS(d))
#define LANE ((Ints){LANE_NUMBERS(0)})

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int count_of(int size, int unit) { return (size + unit - 1) / unit; }
INLINE int round_up(int size, int unit) { return count_of(size, unit) * unit; }

INLINE Floats all(float value) { return WIDE(set1_ps)(value); }
INLINE Floats maximum(Floats a, Floats b) { return WIDE(max_ps)(a, b); }  // b, if either is NaN
INLINE Floats minimum(Floats a, Floats b) { return WIDE(min_ps)(a, b); }
INLINE Ints rounded(Floats v) { return (Ints)WIDE(cvtps_epi32)(v); }
INLINE Floats as_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats where(Ints mask, Floats a, Floats b) {
    return (Floats)(((Ints)a & mask) | ((Ints)b & ~mask));
}

// The larger size. Comparing bits makes NaN the largest, so that rounding cannot hide one.
INLINE Floats larger_size(Floats size, Floats v) {
    return (Floats)WIDE(max_epi32)((Bits)size, (Bits)((Ints)v & INT32_MAX));
}

INLINE Floats load(const void *from) { return WIDE(loadu_ps)(from); }
INLINE void store(void *to, Floats v) { WIDE(storeu_ps)(to, v); }

INLINE Ints load_word(const void *from) {
    int32_t word;
    copy(&word, from, sizeof word);
    return (Ints)WIDE(set1_epi32)(word);
}

// These take how many values are left in the row, and touch none beyond.
#if LANES == 16
INLINE Floats load_some(const float *from, int left) {
    return left >= LANES ? load(from) : (Floats)_mm512_maskz_loadu_ps((1 << left) - 1, from);
}
INLINE void store_some(float *to, Floats v, int left) {
    left >= LANES ? store(to, v) : _mm512_mask_storeu_ps(to, (1 << left) - 1, v);
}
#else
INLINE Floats load_some(const float *from, int left) {
    return left >= LANES ? load(from) : (Floats)_mm256_maskload_ps(from, (Bits)(LANE < left));
}
INLINE void store_some(float *to, Floats v, int left) {
    left >= LANES ? store(to, v) : _mm256_maskstore_ps(to, (Bits)(LANE < left), v);
}
#endif

typedef __typeof__(WIDE(cvtps_ph)((Floats){0}, 0)) Halves;

INLINE Floats load_halves(const Half *from, int left) {
    Halves halves = {0};
    left >= LANES ? copy(&halves, from, sizeof halves) : copy(&halves, from, left * sizeof(Half));
    return WIDE(cvtph_ps)(halves);
}

INLINE void store_halves(Half *to, Floats v, int left) {
    v = maximum(all(-65504), minimum(all(65504), v));
    Halves halves = WIDE(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
    left >= LANES ? copy(to, &halves, sizeof halves) : copy(to, &halves, left * sizeof(Half));
}

// Four vectors of small integers, in order, as one of bytes.
INLINE void store_bytes(void *to, const Ints v[4]) {
    Bits low = WIDE(packs_epi32)((Bits)v[0], (Bits)v[1]),
         high = WIDE(packs_epi32)((Bits)v[2], (Bits)v[3]);
    Bits bytes = WIDE(packs_epi16)(low, high);
#if LANES == 16
    store(to, (Floats)SHUFFLE((Ints)bytes, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
#else
    store(to, (Floats)SHUFFLE((Ints)bytes, 0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

INLINE float total(Floats v) {
#define STEP(d) v += SWAP(v, d);
    EACH_DISTANCE(STEP)
#undef STEP
    return v[0];
}

INLINE float largest(Floats v) {
#define STEP(d) v = maximum(v, SWAP(v, d));
    EACH_DISTANCE(STEP)
#undef STEP
    return v[0];
}

INLINE float largest_size(Floats v) {
#define STEP(d) v = larger_size(v, SWAP(v, d));
    EACH_DISTANCE(STEP)
#undef STEP
    return v[0];
}

#define LOG2_E 1.442695041f

// 2 to the power of x, within 3e-7 of it, or within 1e-4 if `rough`. It stays above 1e-38.
INLINE Floats power_of_two(Floats x, int rough) {
    x = maximum(all(-125), x);
    Ints whole = rounded(x);
    Floats f = x - as_floats(whole);
    Floats tail =
        rough ? 0.0555041087f + f * 0.0096763f
              : 0.0555032729f + f * (0.0096180566f + f * (0.0013400428f + f * 0.0001546145f));
    Floats near_one = 1 + f * (0.693147188f + f * (0.240226507f + f * tail));
    return near_one * (Floats)((Words)(whole + 127) << 23);
}

INLINE Floats times_sigmoid(Floats x, Floats of) {
    return x / (1 + power_of_two(minimum(all(125), of * -LOG2_E), 0));
}

// To each lane of `sums`, add the products of its four weights and the four bytes of `inputs`.
#ifdef __AVX512VNNI__
#define WEIGHT_OFFSET 128  // the instruction takes one side unsigned
INLINE Ints add_products(Ints sums, Ints weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((Bits)sums, (Bits)weights, (Bits)inputs);
}
#else
#define WEIGHT_OFFSET 0
// Pairs are summed in 16 bits. With the weight's sign moved onto the input, they cannot overflow.
INLINE Ints add_products(Ints sums, Ints weights, Ints inputs) {
#if LANES == 16
    Bits turned = _mm512_mask_sub_epi8((Bits)inputs, _mm512_movepi8_mask((Bits)weights), (Bits){0},
                                       (Bits)inputs);
#else
    Bits turned = _mm256_sign_epi8((Bits)inputs, (Bits)weights);
#endif
    Bits pairs = WIDE(maddubs_epi16)(WIDE(abs_epi8)((Bits)weights), turned);
    return sums + (Ints)WIDE(madd_epi16)(pairs, WIDE(set1_epi16)(1));
}
#endif
