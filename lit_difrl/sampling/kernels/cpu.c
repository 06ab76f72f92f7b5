/* Paged attention on a CPU, for GCC and Clang. __init__.py describes the arguments.
 *
 * A vector holds one number for each of several queries that share a key head. Keys and values
 * are then read as they lie, one number at a time, and the softmax needs no sum across lanes.
 */

#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#define CHUNK 32 /* keys between two rescalings of the running softmax */
#define UNROLLED _Pragma("GCC unroll 16")

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));

static const floats ZERO = {0};

/* b where either is NaN. */
static inline floats larger(floats a, floats b) {
    ints first = a > b;
    return (floats)((first & (ints)a) | (~first & (ints)b));
}

/* 2 to the power x, for x <= 0. It stops at 2^-64, as denormal products would be slow. */
static inline floats power_of_two(floats x) {
    const floats rounder = ZERO + 12582912.0f; /* 1.5 * 2^23: adding it rounds to an integer */
    x = larger(ZERO - 64.0f, x);
    floats rounded = x + rounder;
    floats y = (x - (rounded - rounder)) * 0.69314718056f;
    floats series = ZERO + 1.0f;
    UNROLLED for (int term = 7; term > 0; term--) series = 1.0f + y * (1.0f / term) * series;
    return series * (floats)(((ints)rounded - (ints)rounder + 127) << 23);
}

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* The scores of `count` consecutive keys. Their values are fetched meanwhile. */
static inline void score(floats *scores, const floats *queries, const float *keys,
                         const float *values, int64_t count, int64_t size) {
    for (int64_t first = 0; first < count; first += UNROLL) {
        const float *key[UNROLL];
        floats sums[UNROLL];
        UNROLLED for (int j = 0; j < UNROLL; j++) {
            key[j] = keys + smaller(first + j, count - 1) * size;
            sums[j] = ZERO;
        }
        for (int64_t d = 0; d < size; d++) {
            __builtin_prefetch(keys + (first + UNROLL) * size + d * UNROLL);
            __builtin_prefetch(values + first * size + d * UNROLL);
            UNROLLED for (int j = 0; j < UNROLL; j++) sums[j] += queries[d] * key[j][d];
        }
        UNROLLED for (int j = 0; j < UNROLL; j++) scores[first + j] = sums[j];
    }
}

/* output = output * kept + the weighted sum of `count` consecutive values. */
static inline void mix(floats *output, floats kept, const floats *weights, const float *values,
                       int64_t count, int64_t size) {
    for (int64_t first = 0; first < size; first += UNROLL) {
        floats sums[UNROLL];
        UNROLLED for (int d = 0; d < UNROLL; d++) sums[d] = ZERO;
        for (int64_t j = 0; j < count; j++) {
            const float *value = values + j * size + first;
            UNROLLED for (int d = 0; d < UNROLL; d++) sums[d] += weights[j] * value[d];
        }
        UNROLLED for (int d = 0; d < UNROLL; d++)
            output[first + d] = output[first + d] * kept + sums[d];
    }
}

void attend(float *result, const float *query, const float *keys, const float *values,
            const int64_t *tables, const int64_t *ends, const int64_t *order, int64_t blocks,
            int64_t block_size, int64_t key_heads, int64_t group, int64_t size,
            int64_t page_tokens, int64_t width, int64_t threads, float scale) {
    const int64_t rows = block_size * group, tiles = (rows + LANES - 1) / LANES;
    const float base_two_scale = scale * 1.44269504089f;

#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < blocks * key_heads * tiles; task++) {
        const int64_t block = order[task / tiles / key_heads], head = task / tiles % key_heads;
        const int64_t first_row = task % tiles * LANES, lanes = smaller(LANES, rows - first_row);
        floats queries[size], output[size], scores[CHUNK];
        int64_t places[LANES];

        for (int64_t d = 0; d < size; d++) queries[d] = output[d] = ZERO;
        for (int64_t lane = 0; lane < lanes; lane++) {
            const int64_t row = first_row + lane, token = block * block_size + row / group;
            places[lane] = ((token * key_heads + head) * group + row % group) * size;
            for (int64_t d = 0; d < size; d++)
                queries[d][lane] = query[places[lane] + d] * base_two_scale;
        }

        floats peak = ZERO - 1e30f, total = ZERO;
        for (int64_t position = 0, count; position < ends[block]; position += count) {
            const int64_t page = tables[block * width + position / page_tokens];
            const int64_t cell = position % page_tokens;
            const int64_t start = ((page * key_heads + head) * page_tokens + cell) * size;
            count = smaller(smaller(CHUNK, page_tokens - cell), ends[block] - position);
            score(scores, queries, keys + start, values + start, count, size);

            const floats before = peak;
            for (int64_t j = 0; j < count; j++) peak = larger(scores[j], peak);
            const floats kept = power_of_two(before - peak);
            floats sum = ZERO;
            for (int64_t j = 0; j < count; j++) sum += scores[j] = power_of_two(scores[j] - peak);
            total = total * kept + sum;
            mix(output, kept, scores, values + start, count, size);
        }

        for (int64_t d = 0; d < size; d++) output[d] /= total;
        for (int64_t lane = 0; lane < lanes; lane++)
            for (int64_t d = 0; d < size; d++) result[places[lane] + d] = output[d][lane];
    }
}
