/* The small operations of a decoder layer, each in one pass. SIZE is the head size. */

#include <math.h>

#include "vectors.h"

static inline void normalise(float *output, const float *input, const float *weight, int64_t width,
                             float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += input[i] * input[i];
    const float factor = 1 / sqrtf(squares / width + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) output[i] = weight[i] * (input[i] * factor);
}

/* RMS norm of each row. */
void norm(float *output, const float *input, const float *weight, int64_t rows, int64_t width,
          float epsilon, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
        normalise(output + row * width, input + row * width, weight, width, epsilon);
}

/* One head's rotary embedding, after its RMS norm if it has a `weight`. */
static inline void rotate(float *output, const float *input, const float *weight, float epsilon,
                          const float *cos, const float *sin) {
    float normal[SIZE];
    if (weight) {
        normalise(normal, input, weight, SIZE, epsilon);
        input = normal;
    }
#pragma omp simd
    for (int i = 0; i < SIZE / 2; i++) {
        const int twin = i + SIZE / 2;
        output[i] = input[i] * cos[i] - input[twin] * sin[i];
        output[twin] = input[twin] * cos[twin] + input[i] * sin[twin];
    }
}

/* Each row of `joined` is a token's queries, keys and values. The queries go to `query`, and the
 * others to the token's cell in the cache. */
void rotate_and_cache(float *query, float *keys, float *values, const float *joined,
                      const float *query_weight, const float *key_weight, const float *cos,
                      const float *sin, const int64_t *pages, const int64_t *places,
                      int64_t tokens, int64_t heads, int64_t key_heads, int64_t page_tokens,
                      float epsilon, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; token++) {
        const float *input = joined + token * (heads + 2 * key_heads) * SIZE;
        const float *c = cos + token * SIZE, *s = sin + token * SIZE;
        for (int64_t head = 0; head < heads; head++, input += SIZE)
            rotate(query + (token * heads + head) * SIZE, input, query_weight, epsilon, c, s);
        for (int64_t head = 0; head < key_heads; head++, input += SIZE) {
            const int64_t cell = (pages[token] * key_heads + head) * page_tokens + places[token];
            rotate(keys + cell * SIZE, input, key_weight, epsilon, c, s);
            memcpy(values + cell * SIZE, input + key_heads * SIZE, SIZE * sizeof(float));
        }
    }
}

static inline void gate_some(float *output, const float *gates, const float *ups, int64_t count) {
    floats gate = ZERO, up = ZERO;
    memcpy(&gate, gates, count * sizeof(float));
    memcpy(&up, ups, count * sizeof(float));
    /* sigmoid(x) = e^min(x, 0) / (1 + e^-|x|), in which nothing overflows */
    const floats small = power_of_two(larger(gate, -gate) * -LOG2_E);
    const floats result = gate * either(gate > 0, ZERO + 1, small) / (1 + small) * up;
    memcpy(output, &result, count * sizeof(float));
}

/* silu(gate) * up, where each row of `joined` is its gates and then its ups. */
void gate(float *output, const float *joined, int64_t rows, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++) {
        const float *gates = joined + 2 * row * width, *ups = gates + width;
        float *gated = output + row * width;
        int64_t i = 0;
        for (; i + LANES <= width; i += LANES) gate_some(gated + i, gates + i, ups + i, LANES);
        if (i < width) gate_some(gated + i, gates + i, ups + i, width - i);
    }
}
