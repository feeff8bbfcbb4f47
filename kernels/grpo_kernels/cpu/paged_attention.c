/* Decode attention straight from the pages: see ../paged_attention.py. The lanes of the scores are consecutive keys. */
#include "lanes.h"

/* One query's way through its keys (the online softmax). */
typedef struct {
    const unaligned_lanes *query;
    unaligned_lanes *out; /* the sum of the values, each times exp(score - top) */
    lanes total;          /* of those weights, not yet summed over the lanes */
    float top;            /* the highest score so far */
} Softmax;

typedef struct {
    const float *keys, *values; /* of one head, in page 0 */
    int64_t page_stride, page_size, size;
} Cache;

/* Lane i of the result is the sum of parts[i]. Each round adds neighbouring lanes, and joins two vectors into one. */
static inline lanes sum_each(lanes parts[LANES]) {
    int_lanes even = 2 * LANE_NUMBERS;
#pragma GCC unroll 4
    for (int count = LANES / 2; count > 0; count /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            lanes a = parts[2 * i], b = parts[2 * i + 1];
            parts[i] = __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
        }
    return parts[0];
}

/* Over `count` keys, at most `LANES`, that are `width` vectors each. */
static inline void attend(Softmax *state, const unaligned_lanes *keys, const unaligned_lanes *values, int count,
                          int64_t width, float scale) {
    lanes products[LANES];
    for (int i = 0; i < LANES; i++) {
        lanes sum = ZERO;
        for (int64_t d = 0; d < width && i < count; d++) sum += state->query[d] * keys[i * width + d];
        products[i] = sum;
    }
    lanes scores = where(LANE_NUMBERS < count, sum_each(products) * scale, ZERO - INFINITY);
    float top = state->top;
    for (int i = 0; i < count; i++) top = scores[i] > top ? scores[i] : top;

    lanes weights = exponential(scores - top), fade = exponential(ZERO + (state->top - top));
    for (int64_t d = 0; d < width; d++) {
        lanes sum = state->out[d] * fade;
        for (int i = 0; i < count; i++) sum += weights[i] * values[i * width + d];
        state->out[d] = sum;
    }
    state->total = state->total * fade + weights;
    state->top = top;
}

/* The `group` queries of one key head, over the tokens from `start` to `stop` of a sequence that lies in `pages`. */
static void attend_pages(Softmax *states, int64_t group, Cache cache, const int64_t *pages, int64_t start, int64_t stop,
                         float scale) {
    for (int64_t token = start < 0 ? 0 : start; token < stop;) {
        int64_t offset = token % cache.page_size, count = MIN(LANES, MIN(cache.page_size - offset, stop - token));
        int64_t at = pages[token / cache.page_size] * cache.page_stride + offset * cache.size;
        token += count;
        if (token < stop) {
            int64_t next = pages[token / cache.page_size] * cache.page_stride + token % cache.page_size * cache.size;
            fetch(cache.keys + next, cache.size, LANES, cache.size);
            fetch(cache.values + next, cache.size, LANES, cache.size);
        }
        for (int64_t head = 0; head < group; head++)
            attend(states + head, (const unaligned_lanes *)(cache.keys + at),
                   (const unaligned_lanes *)(cache.values + at), count, cache.size / LANES, scale);
    }
}

/* q and out are [rows, heads, size], and out begins as zeros. A `window` of 0 is none. */
void paged_attention(float *out, const float *q, const float *keys, const float *values, const int64_t *prompt_pages,
                     const int64_t *own_pages, const int64_t *prompt, const int64_t *prompt_length,
                     const int64_t *own_length, int64_t rows, int64_t heads, int64_t size, int64_t key_heads,
                     int64_t page_size, int64_t page_stride, int64_t prompt_columns, int64_t own_columns,
                     int64_t window, float scale) {
    int64_t group = heads / key_heads;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t key_head = 0; key_head < key_heads; key_head++)
        for (int64_t row = 0; row < rows; row++) {
            Softmax states[group];
            for (int64_t head = 0; head < group; head++) {
                int64_t at = (row * heads + key_head * group + head) * size;
                states[head] = (Softmax){(const unaligned_lanes *)(q + at), (unaligned_lanes *)(out + at), ZERO, -INFINITY};
            }
            int64_t head_at = key_head * page_size * size, known = prompt_length[row], own = own_length[row];
            int64_t start = window ? known + own - window : 0;
            Cache cache = {keys + head_at, values + head_at, page_stride, page_size, size};
            attend_pages(states, group, cache, prompt_pages + prompt[row] * prompt_columns, start, known, scale);
            attend_pages(states, group, cache, own_pages + row * own_columns, start - known, own, scale);
            for (int64_t head = 0; head < group; head++) {
                float total = 0;
                for (int i = 0; i < LANES; i++) total += states[head].total[i];
                for (int64_t d = 0; d < size / LANES; d++) states[head].out[d] /= total;
            }
        }
}
