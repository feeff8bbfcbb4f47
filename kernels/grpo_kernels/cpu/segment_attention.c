/* Attention in which segment i of the queries sees segment i of the keys: all of it, or causally.
 *
 * q, out and their gradients are [queries, heads, size], k and v are [keys, key_heads, size], and lse is
 * [queries, heads]. The lanes are consecutive queries of one head.
 */
#include "lanes.h"

#define KEYS 64      /* in a run, at most */
#define MAX_SIZE 512 /* of a head */

/* Which keys one vector of queries sees. Both passes must agree on it. */
typedef struct {
    int64_t queries, start, stop;
    int64_t last_seen; /* by the first query; each later one sees one more */
} Span;

/* From `query` on. The bounds are those of its segment. */
static inline Span span_of(int64_t query, const int32_t *query_bounds, const int32_t *key_bounds, bool causal) {
    int64_t count = MIN(LANES, query_bounds[1] - query);
    if (!causal) return (Span){count, key_bounds[0], key_bounds[1], key_bounds[1] - 1};
    int64_t own_key = key_bounds[0] + query - query_bounds[0];
    return (Span){count, key_bounds[0], own_key + count, own_key};
}

/* The way of one vector of queries through their keys, a run at a time (the online softmax). */
typedef struct {
    lanes top, total; /* the highest score so far, and the sum of exp(score - top) */
    lanes query[MAX_SIZE], out[MAX_SIZE];
} Softmax;

/* Lane i sees the run's keys up to number `diagonal` + i. */
static inline void score(lanes *scores, Matrix keys, const lanes *query, float scale, int diagonal) {
    multiply(scores, 1, keys, query, 1, false);
    for (int key = 0; key < keys.rows; key++)
        scores[key] = where(diagonal + LANE_NUMBERS < key, ZERO - INFINITY, scores[key] * scale);
}

static inline void begin(Softmax *state, const float *queries, int64_t stride, int64_t count, int64_t size) {
    state->top = ZERO - INFINITY;
    state->total = ZERO;
    to_lanes(state->query, queries, stride, count, size);
    for (int64_t d = 0; d < size; d++) state->out[d] = ZERO;
}

/* Every lane must see a key of the first run. */
static inline void attend(Softmax *state, Matrix keys, Matrix values, float scale, int diagonal) {
    lanes weights[KEYS], top = state->top;
    score(weights, keys, state->query, scale, diagonal);
    for (int key = 0; key < keys.rows; key++) top = where(weights[key] > top, weights[key], top);

    lanes fade = exponential(state->top - top), total = state->total * fade;
    for (int key = 0; key < keys.rows; key++) {
        weights[key] = exponential(weights[key] - top);
        total += weights[key];
    }
    for (int64_t d = 0; d < values.columns; d++) state->out[d] *= fade;
    multiply(state->out, 1, transposed(values), weights, 1, true);
    state->top = top;
    state->total = total;
}

static inline void finish(Softmax *state, float *out, int64_t stride, int64_t count, int64_t size) {
    for (int64_t d = 0; d < size; d++) state->out[d] /= state->total;
    from_lanes(out, stride, count, size, state->out);
}

void segment_attention(float *out, float *lse, const float *q, const float *k, const float *v,
                       const int32_t *query_bounds, const int32_t *key_bounds, int64_t segments, int64_t heads,
                       int64_t key_heads, int64_t size, int64_t causal, float scale) {
    int64_t stride = heads * size, key_stride = key_heads * size;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t segment = 0; segment < segments; segment++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t query = query_bounds[segment]; query < query_bounds[segment + 1]; query += LANES) {
                Span span = span_of(query, query_bounds + segment, key_bounds + segment, causal);
                int64_t count = span.queries, at = query * stride + head * size;
                Softmax state;
                begin(&state, q + at, stride, count, size);
                fetch(q + at + LANES * stride, stride, LANES, size);
                fetch(out + at, stride, count, size);
                for (int64_t key = span.start; key < span.stop; key += KEYS) {
                    int64_t run = MIN(KEYS, span.stop - key), key_at = key * key_stride + head / (heads / key_heads) * size;
                    attend(&state, by_rows(k + key_at, run, size, key_stride), by_rows(v + key_at, run, size, key_stride),
                           scale, span.last_seen - key);
                }
                finish(&state, out + at, stride, count, size);
                for (int64_t i = 0; i < count; i++) lse[(query + i) * heads + head] = state.top[i] + logf(state.total[i]);
            }
}

/* target[keys, size] += weights[keys, lanes] @ rows[count, size]. Here the lanes are columns of the result. */
static inline void add_to_keys(float *target, const lanes *weights, int64_t keys, const float *rows, int64_t stride,
                               int64_t count, int64_t size) {
    Matrix by_key = by_rows((const float *)weights, keys, count, LANES);
    for (int64_t d = 0; d < size; d += LANES)
        multiply((unaligned_lanes *)(target + d), size / LANES, by_key, (const unaligned_lanes *)(rows + d),
                 stride / LANES, true);
}

/* d_k and d_v are [heads, keys, size] and begin as zeros: each query head has its own, so no two threads share a sum. */
void segment_attention_backward(float *d_q, float *d_k, float *d_v, const float *d_out, const float *out,
                                const float *lse, const float *q, const float *k, const float *v,
                                const int32_t *query_bounds, const int32_t *key_bounds, int64_t segments, int64_t heads,
                                int64_t key_heads, int64_t size, int64_t causal, float scale) {
    int64_t stride = heads * size, key_stride = key_heads * size;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t segment = 0; segment < segments; segment++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t query = query_bounds[segment]; query < query_bounds[segment + 1]; query += LANES) {
                Span span = span_of(query, query_bounds + segment, key_bounds + segment, causal);
                int64_t count = span.queries, at = query * stride + head * size;
                lanes queries[MAX_SIZE], upstream[MAX_SIZE], outputs[MAX_SIZE], d_queries[MAX_SIZE];
                lanes log_total, mean = ZERO; /* of the weights' gradients */
                to_lanes(queries, q + at, stride, count, size);
                to_lanes(upstream, d_out + at, stride, count, size);
                to_lanes(outputs, out + at, stride, count, size);
                to_lanes(&log_total, lse + query * heads + head, heads, count, 1);
                fetch(q + at + LANES * stride, stride, LANES, size);
                fetch(d_out + at + LANES * stride, stride, LANES, size);
                fetch(out + at + LANES * stride, stride, LANES, size);
                fetch(d_q + at, stride, count, size);
                for (int64_t d = 0; d < size; d++) {
                    mean += upstream[d] * outputs[d];
                    d_queries[d] = ZERO;
                }
                for (int64_t key = span.start; key < span.stop; key += KEYS) {
                    int64_t run = MIN(KEYS, span.stop - key), key_at = key * key_stride + head / (heads / key_heads) * size;
                    Matrix keys = by_rows(k + key_at, run, size, key_stride);
                    lanes weights[KEYS], d_scores[KEYS];
                    score(weights, keys, queries, scale, span.last_seen - key);
                    multiply(d_scores, 1, by_rows(v + key_at, run, size, key_stride), upstream, 1, false);
                    for (int64_t i = 0; i < run; i++) {
                        weights[i] = exponential(weights[i] - log_total);
                        d_scores[i] = weights[i] * (d_scores[i] - mean) * scale;
                    }
                    multiply(d_queries, 1, transposed(keys), d_scores, 1, true);
                    int64_t sums_at = (head * key_bounds[segments] + key) * size;
                    add_to_keys(d_k + sums_at, d_scores, run, q + at, stride, count, size);
                    add_to_keys(d_v + sums_at, weights, run, d_out + at, stride, count, size);
                }
                from_lanes(d_q + at, stride, count, size, d_queries);
            }
}
