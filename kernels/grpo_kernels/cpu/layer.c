/* The small steps of the sampler's layer: see ../norm.py and ../rope.py. Each is many operators in PyTorch. */
#include <string.h>

#include "lanes.h"

#define FEW_ROWS 32 /* are not worth waking the other threads for */

static void rms_norm(float *out, const float *x, const float *weight, int64_t size, float epsilon) {
    float factor = 1 / sqrtf(sum_of_squares(x, size) / size + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * factor * weight[i];
}

/* `update` may be null. */
void add_and_norm(float *out, float *hidden, const float *update, const float *weight, int64_t rows, int64_t size,
                  float epsilon) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t at = 0; at < rows * size; at += size) {
        if (update)
#pragma omp simd
            for (int64_t i = at; i < at + size; i++) hidden[i] += update[i];
        rms_norm(out + at, hidden + at, weight, size, epsilon);
    }
}

/* One head: its norm if `weight` is not null, then the rotation of its first `width` channels. */
static void rotate(float *out, const float *head, const float *weight, const float *cos, const float *sin, int64_t size,
                   int64_t width, float epsilon) {
    if (weight)
        rms_norm(out, head, weight, size, epsilon);
    else
        memcpy(out, head, size * sizeof(float));
#pragma omp simd
    for (int64_t i = 0; i < width / 2; i++) {
        int64_t j = i + width / 2;
        float first = out[i], second = out[j];
        out[i] = first * cos[i] + second * sin[i];
        out[j] = second * cos[j] + first * sin[j];
    }
}

/* out is [rows, heads, size]. The heads of q, k and v have strides, since they are parts of one product. */
void rope_and_store(float *out, const float *q, const float *k, const float *v, const float *cos, const float *sin,
                    float *keys, float *values, const int64_t *page, const int64_t *offset, const float *query_weight,
                    const float *key_weight, int64_t q_row, int64_t q_head, int64_t k_row, int64_t k_head,
                    int64_t v_row, int64_t v_head, int64_t rows, int64_t heads, int64_t size, int64_t key_heads,
                    int64_t page_size, int64_t page_stride, int64_t width, float epsilon) {
#pragma omp parallel for if (rows > FEW_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        const float *row_cos = cos + row * width, *row_sin = sin + row * width;
        for (int64_t head = 0; head < heads; head++)
            rotate(out + (row * heads + head) * size, q + row * q_row + head * q_head, query_weight, row_cos, row_sin,
                   size, width, epsilon);
        for (int64_t head = 0; head < key_heads; head++) {
            int64_t at = page[row] * page_stride + (head * page_size + offset[row]) * size;
            rotate(keys + at, k + row * k_row + head * k_head, key_weight, row_cos, row_sin, size, width, epsilon);
            memcpy(values + at, v + row * v_row + head * v_head, size * sizeof(float));
        }
    }
}
