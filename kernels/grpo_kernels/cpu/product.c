/* A few rows times a large weight. A BLAS first copies the weight into panels, which costs as much as the product. */
#include "lanes.h"

#define BLOCK 16 /* rows of the weight, which stay in the cache while all rows of x pass */

/* out[rows, outputs] = x[rows, inputs] @ weight[outputs, inputs].T. `scratch` is aligned, with room for x's vectors. */
void product(float *out, const float *x, const float *weight, lanes *scratch, int64_t rows, int64_t inputs,
             int64_t outputs) {
    for (int64_t row = 0; row < rows; row += LANES)
        to_lanes(scratch + row / LANES * inputs, x + row * inputs, inputs, MIN(LANES, rows - row), inputs);

#pragma omp parallel for
    for (int64_t first = 0; first < outputs; first += BLOCK) {
        Matrix block = by_rows(weight + first * inputs, MIN(BLOCK, outputs - first), inputs, inputs);
        block.streamed = true;
        for (int64_t row = 0; row < rows; row += LANES) {
            lanes sums[BLOCK];
            multiply(sums, 1, block, scratch + row / LANES * inputs, 1, false);
            from_lanes(out + row * outputs + first, outputs, MIN(LANES, rows - row), block.rows, sums);
        }
    }
}
