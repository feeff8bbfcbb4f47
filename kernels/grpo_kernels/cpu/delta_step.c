/* One token of the gated delta rule for each row: see ../delta_step.py. The lanes are channels of the values. */
#include "lanes.h"

/* What makes a query or a key a unit vector. */
static inline float inverse_length(const float *x, int64_t size, float epsilon) {
    return 1 / sqrtf(sum_of_squares(x, size) + epsilon);
}

/* q and k are [rows, key_heads, key_size], v and out [rows, heads, value_size], and g and beta [rows, heads]. */
void delta_step(unaligned_lanes *out, unaligned_lanes *states, const float *q, const float *k, const unaligned_lanes *v,
                const float *g, const float *beta, const int64_t *live, int64_t rows, int64_t heads, int64_t key_size,
                int64_t value_size, int64_t key_heads, float epsilon) {
    int64_t width = value_size / LANES;
#pragma omp parallel for
    for (int64_t at = 0; at < rows * heads; at++) {
        int64_t key_at = at / (heads / key_heads) * key_size;
        const float *query = q + key_at, *key = k + key_at;
        float query_scale = inverse_length(query, key_size, epsilon) / sqrtf(key_size);
        float key_scale = inverse_length(key, key_size, epsilon), decay = expf(g[at]);
        bool is_live = live[at / heads];
        for (int64_t d = 0; d < width; d++) {
            unaligned_lanes *state = states + at * key_size * width + d;
            lanes recalled = ZERO, read = ZERO;
            for (int64_t i = 0; i < key_size; i++) recalled += key[i] * state[i * width];
            lanes written = (v[at * width + d] - recalled * (key_scale * decay)) * (beta[at] * key_scale);
            for (int64_t i = 0; i < key_size; i++) {
                lanes next = state[i * width] * decay + key[i] * written;
                read += query[i] * next;
                if (is_live) state[i * width] = next;
            }
            out[at * width + d] = read * query_scale;
        }
    }
}
