/* What the kernels share: vectors of floats, in gcc's notation, and one small matrix product on them. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __AVX512F__
#define LANES 16
#define LANE_NUMBERS ((int_lanes){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define LANES 8
#define LANE_NUMBERS ((int_lanes){0, 1, 2, 3, 4, 5, 6, 7})
#endif
#define TILE 8 /* sums that are kept in registers at once */
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef float lanes __attribute__((vector_size(4 * LANES)));
typedef float unaligned_lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t int_lanes __attribute__((vector_size(4 * LANES)));

static const lanes ZERO = {0};

/* `mask` is the result of a comparison. */
static inline lanes where(int_lanes mask, lanes a, lanes b) {
    return (lanes)((mask & (int_lanes)a) | (~mask & (int_lanes)b));
}

/* For x up to 88, as 2^n * exp(r). Under -60 it gives 0, since denormal numbers are very slow. NaN stays NaN. */
static inline lanes exponential(lanes x) {
    int_lanes exponent = __builtin_convertvector(x * (float)M_LOG2E + 127.5f, int_lanes);
    lanes n = __builtin_convertvector(exponent - 127, lanes);
    lanes r = x - n * 0.693359375f - n * (float)(M_LN2 - 0.693359375); /* log 2 in two parts; n times the first is exact */
    lanes series = ZERO + 1;
#pragma GCC unroll 7
    for (int term = 7; term > 0; term--) series = 1 + series * (r * (1.0f / term));
    return where(x < -60, ZERO, series * (lanes)(exponent << 23));
}

static inline float sum_of_squares(const float *x, int64_t size) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
    return squares;
}

/* Lane i of out[column] is rows[i][column]. Lanes past `count` are 0. */
static inline void to_lanes(lanes *out, const float *rows, int64_t stride, int64_t count, int64_t columns) {
    for (int64_t column = 0; column < columns; column++) out[column] = ZERO;
    for (int64_t i = 0; i < count; i++)
        for (int64_t column = 0; column < columns; column++) ((float *)out)[column * LANES + i] = rows[i * stride + column];
}

static inline void from_lanes(float *rows, int64_t stride, int64_t count, int64_t columns, const lanes *in) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t column = 0; column < columns; column++) rows[i * stride + column] = ((float *)in)[column * LANES + i];
}

/* Asks for memory that will be needed soon. */
static inline void fetch(const float *rows, int64_t stride, int64_t count, int64_t columns) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t column = 0; column < columns; column += 16) __builtin_prefetch(rows + i * stride + column, 0, 2);
}

/* Element (i, k) is data[i * stride + k * step]. */
typedef struct {
    const float *data;
    int64_t rows, columns, stride, step;
    bool streamed; /* it is contiguous, and comes from main memory: fetch the next tile's rows early */
} Matrix;

static inline Matrix by_rows(const float *data, int64_t rows, int64_t columns, int64_t stride) {
    return (Matrix){data, rows, columns, stride, 1, false};
}

static inline Matrix transposed(Matrix a) { return (Matrix){a.data, a.columns, a.rows, a.step, a.stride, false}; }

/* out[i * out_step] = the sum over k of a(i, k) * b[k * b_step]; with `add`, on top of what is there. */
static inline __attribute__((always_inline)) void
multiply(unaligned_lanes *out, int64_t out_step, Matrix a, const unaligned_lanes *b, int64_t b_step, bool add) {
    for (int64_t first = 0; first < a.rows; first += TILE) {
        const float *row[TILE];
        lanes sum[TILE];
#pragma GCC unroll 8
        for (int i = 0; i < TILE; i++) { /* a ragged tile repeats its last row */
            row[i] = a.data + MIN(first + i, a.rows - 1) * a.stride;
            sum[i] = ZERO;
        }
        for (int64_t k = 0; k < a.columns; k++) {
            if (a.streamed) __builtin_prefetch(row[0] + TILE * (a.stride + k));
#pragma GCC unroll 8
            for (int i = 0; i < TILE; i++) sum[i] += row[i][k * a.step] * b[k * b_step];
        }
#pragma GCC unroll 8
        for (int i = 0; i < TILE; i++) {
            if (first + i >= a.rows) break;
            unaligned_lanes *target = out + (first + i) * out_step;
            if (add) sum[i] += *target;
            *target = sum[i];
        }
    }
}
