/* The decoder layers of Qwen3, Qwen2, Llama and Mistral, all in one call. SIZE is the head size.
 *
 * This is the file that is compiled. Every thread runs `forward_layer`, and takes its part of each
 * operation; an `omp for` ends when all have.
 */

#include "vectors.h"
#include "attention.c"
#include "products.c"
#include "projections.c"
#include "guess.c"

enum { Q, K, V, O, GATE, UP, DOWN, PROJECTIONS };

typedef struct {
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    Rule rule;
} Layer;

typedef struct {
    float *hidden;
    float *scratch[4], *low_rank;
    const float *cos, *sin;
    const int64_t *cells, *depths;
    float epsilon;
} Rows;

/* RMS norm of each row. */
static void norm(float *output, const Rows *rows, int64_t count, const float *weight, int64_t width) {
#pragma omp for
    for (int64_t row = 0; row < count; row++)
        normalise(output + row * width, rows->hidden + row * width, weight, width, rows->epsilon);
}

/* One head's rotary embedding, after its RMS norm if it has a `weight`. It may work in place. */
static inline void rotate(float *output, const float *input, const float *weight, float epsilon,
                          const float *cos, const float *sin) {
    float head[SIZE];
    if (weight) normalise(head, input, weight, SIZE, epsilon);
    else memcpy(head, input, sizeof head);
#pragma omp simd
    for (int i = 0; i < SIZE / 2; i++) {
        const int twin = i + SIZE / 2;
        output[i] = head[i] * cos[i] - head[twin] * sin[i];
        output[twin] = head[twin] * cos[twin] + head[i] * sin[twin];
    }
}

/* The queries are rotated where they lie. The keys and values go to each row's cell in the cache. */
static void rotate_and_cache(float *const projected[3], const Layer *layer, const Rows *rows,
                             const Paged *paged) {
    const int64_t key_heads = paged->key_heads, heads = key_heads * paged->group;
    const int64_t page_tokens = paged->page_tokens;
#pragma omp for
    for (int64_t row = 0; row < paged->blocks * paged->block_size; row++) {
        const float *cos = rows->cos + row * SIZE, *sin = rows->sin + row * SIZE;
        const int64_t page = rows->cells[row] / page_tokens, place = rows->cells[row] % page_tokens;
        for (int64_t head = 0; head < heads; head++) {
            float *query = projected[Q] + (row * heads + head) * SIZE;
            rotate(query, query, layer->query_norm, rows->epsilon, cos, sin);
        }
        for (int64_t head = 0; head < key_heads; head++) {
            const int64_t from = (row * key_heads + head) * SIZE;
            const int64_t to = ((page * key_heads + head) * page_tokens + place) * SIZE;
            float *key = (float *)paged->keys + to;
            rotate(key, projected[K] + from, layer->key_norm, rows->epsilon, cos, sin);
            memcpy((float *)paged->values + to, projected[V] + from, SIZE * sizeof(float));
        }
    }
}

static inline void gate_some(float *gates, const float *ups, int64_t count) {
    floats gate = ZERO, up = ZERO;
    memcpy(&gate, gates, count * sizeof(float));
    memcpy(&up, ups, count * sizeof(float));
    /* sigmoid(x) = e^min(x, 0) / (1 + e^-|x|), in which nothing overflows */
    const floats small = power_of_two(larger(gate, -gate) * -LOG2_E);
    const floats result = gate * either(gate > 0, ZERO + 1, small) / (1 + small) * up;
    memcpy(gates, &result, count * sizeof(float));
}

/* gates = silu(gates) * ups */
static void gate(float *gates, const float *ups, int64_t count) {
#pragma omp for
    for (int64_t i = 0; i < count; i += LANES) {
        if (i + LANES <= count) gate_some(gates + i, ups + i, LANES);
        else gate_some(gates + i, ups + i, count - i);
    }
}

/* Its projections begin at number `first` in the queue. */
static void forward_layer(const Layer *layer, Cursor *at, int64_t first, const Rows *rows,
                          const Paged *paged) {
    const Matrix *gates = &at->queue->projections[first + GATE].weight;
    const int64_t count = at->queue->rows, width = gates->inputs;
    float *const x = rows->scratch[3], *const *projected = rows->scratch;

    norm(x, rows, count, layer->attention_norm, width);
    project(at, projected, x, first + Q, 3, 0);
    rotate_and_cache(projected, layer, rows, paged);
    attend_together(x, projected[Q], paged);
    project(at, &rows->hidden, x, first + O, 1, 1);

    norm(x, rows, count, layer->mlp_norm, width);
    project(at, projected, x, first + GATE, 2, 0);
    gate(projected[0], projected[1], count * gates->outputs);
    project(at, &rows->hidden, projected[0], first + DOWN, 1, 1);
}

/* `paged` is the first layer's cache. Each later one's lies `layer_bytes` further on. */
void forward(const Layer *layers, const Projection *projections, int64_t depth,
             const float *final_norm, const Rows *rows, const Paged *paged, int64_t layer_bytes,
             int64_t threads) {
    const int64_t count = paged->blocks * paged->block_size;
    int64_t downs_done[depth * PROJECTIONS];
    memset(downs_done, 0, sizeof downs_done);
    Queue queue = {projections, depth * PROJECTIONS, count,
                   rows->depths, rows->low_rank, downs_done};
#pragma omp parallel num_threads(threads)
    {
        Paged own = *paged;
        Cursor at = enter(&queue);
        for (int64_t i = 0; i < depth; i++, own.keys += layer_bytes, own.values += layer_bytes) {
            own.rule = layers[i].rule;
            forward_layer(layers + i, &at, i * PROJECTIONS, rows, &own);
        }
        norm(rows->hidden, rows, count, final_norm, projections[Q].weight.inputs);
    }
}
