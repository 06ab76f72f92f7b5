/* Matrix products, tuned for so few rows that they wait on memory.
 *
 * A weight is packed into panels of PANEL outputs, in the order in which it is read. One whose
 * numbers all fit in bf16, as those of most published models do, is stored so and widened in
 * registers: the same fp32 arithmetic on the same numbers, from half of the bytes.
 * Each lane then holds one output's weights for two consecutive inputs.
 */

#define PANEL (2 * LANES)
/* Rows whose sums stay in registers while a panel streams past. */
#define TILE_ROWS (LANES == 16 ? 8 : 6)

typedef struct {
    const char *panels;
    const float *bias;
    int64_t outputs, inputs, in_bf16;
} Matrix;

typedef struct {
    const char *start;
    int64_t bytes;
} Panel;

int64_t panel_outputs(void) { return PANEL; }
int64_t tile_rows(void) { return TILE_ROWS; }

int64_t fits_bf16(const uint32_t *weight, int64_t outputs, int64_t inputs) {
    uint32_t bits = 0;
    for (int64_t output = 0; output < outputs && !(bits << 16); output++)
#pragma omp simd reduction(| : bits)
        for (int64_t i = 0; i < inputs; i++) bits |= weight[output * inputs + i];
    return !(bits << 16) && inputs % 2 == 0;
}

void pack(uint32_t *panels, const uint32_t *weight, int64_t outputs, int64_t inputs,
          int64_t in_bf16, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < outputs; first += PANEL)
        for (int64_t lane = 0; lane < LANES; lane++) {
            /* Past the last output, any row will do: its results are never stored. */
            const uint32_t *a = weight + smaller(first + lane, outputs - 1) * inputs;
            const uint32_t *b = weight + smaller(first + LANES + lane, outputs - 1) * inputs;
            uint32_t *to = panels + (first * inputs >> in_bf16) + lane;
            if (in_bf16)
                for (int64_t i = 0; i < inputs; i += 2) {
                    to[i * LANES] = a[i] >> 16 | a[i + 1];
                    to[i * LANES + LANES] = b[i] >> 16 | b[i + 1];
                }
            else
                for (int64_t i = 0; i < inputs; i++)
                    to[i * PANEL] = a[i], to[i * PANEL + LANES] = b[i];
        }
}

/* Into the second-level cache, where there is arithmetic to hide the last step behind. Fetches
 * into the first take the few buffers that the rows' own numbers need. */
static inline __attribute__((always_inline)) void prefetch(const char *place, const int rows) {
    if (rows > 2) __builtin_prefetch(place, 0, 2);
    else __builtin_prefetch(place);
}

static inline floats widened(ints pairs, int half) {
    return (floats)(half ? pairs & -65536 : pairs << 16);
}

/* sums = some rows times one panel. Meanwhile it fetches `pace` bytes an input from `ahead`. */
static inline __attribute__((always_inline)) void tile(
    const int rows, const int in_bf16, floats result[][2], const float *x, int64_t inputs,
    const char *panel, const char *ahead, int64_t pace) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = ZERO;
    for (int64_t first = 0; first < inputs; first += 1 + in_bf16) {
        const ints *weights = (const ints *)panel + (first << !in_bf16);
        UNROLLED for (int half = 0; half <= in_bf16; half++) {
            const int64_t i = first + half;
            prefetch(ahead + i * pace, rows);
            if (!in_bf16 && LANES == 16) prefetch(ahead + i * pace + 64, rows);
            const floats a = in_bf16 ? widened(weights[0], half) : (floats)weights[0];
            const floats b = in_bf16 ? widened(weights[1], half) : (floats)weights[1];
            UNROLLED for (int row = 0; row < rows; row++) {
                sums[row][0] += a * x[row * inputs + i];
                sums[row][1] += b * x[row * inputs + i];
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        result[row][0] = sums[row][0], result[row][1] = sums[row][1];
}

/* A drafter's noisy rows only guess, so they may be rounded to bf16, whose products AMD's
 * processors make at twice the rate. */
#if defined(__AVX512BF16__) && LANES == 16
#include <immintrin.h>
#define CAN_ROUND __builtin_cpu_is("amd")
#define ADD_PAIRS(sum, a, b) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#else
#define CAN_ROUND 0
#define ADD_PAIRS(sum, a, b) (sum)
#endif

/* The last `rows` rows of a product's input, in pairs of bf16. */
typedef struct {
    const int32_t *pairs;
    int64_t rows;
} Rounded;

static void round_to_bf16(int32_t *pairs, const float *x, int64_t count) {
    const uint32_t *bits = (const uint32_t *)x;
#pragma omp simd
    for (int64_t i = 0; i < count / 2; i++)
        pairs[i] = (bits[2 * i] + 0x8000) >> 16 | ((bits[2 * i + 1] + 0x8000) & -65536);
}

/* `tile`, with both sides in bf16. */
static inline __attribute__((always_inline)) void rounded_tile(
    const int rows, floats result[][2], const int32_t *x, int64_t inputs, const char *panel,
    const char *ahead, int64_t pace) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = ZERO;
    for (int64_t i = 0; i < inputs / 2; i++) {
        prefetch(ahead + i * pace, TILE_ROWS);
        const ints *weights = (const ints *)panel + 2 * i;
        UNROLLED for (int row = 0; row < rows; row++) {
            const ints pair = (ints){0} + x[row * (inputs / 2) + i];
            sums[row][0] = ADD_PAIRS(sums[row][0], weights[0], pair);
            sums[row][1] = ADD_PAIRS(sums[row][1], weights[1], pair);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        result[row][0] = sums[row][0], result[row][1] = sums[row][1];
}

static inline void store(float *output, floats sums[2], const float *bias, int add, int64_t count) {
    const float *sum = (const float *)sums;
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        output[i] = sum[i] + (bias ? bias[i] : 0) + (add ? output[i] : 0);
}

static inline int64_t panel_count(const Matrix *matrix) {
    return (matrix->outputs + PANEL - 1) / PANEL;
}

static inline Panel panel_of(const Matrix *matrix, int64_t number) {
    const int64_t bytes = matrix->inputs * PANEL * sizeof(float) >> matrix->in_bf16;
    return (Panel){matrix->panels + number * bytes, bytes};
}

/* One panel's columns of output = x * matrix, or += with `add`. The tiles share the fetching of
 * `next`. Unless it is rounded, a row's result does not depend on the rows beside it. */
static void multiply(float *output, const float *x, int64_t rows, const Matrix *matrix,
                     int64_t number, int add, Panel next, Rounded rounded) {
    const int64_t inputs = matrix->inputs, outputs = matrix->outputs, column = number * PANEL;
    const int64_t exact = rows - rounded.rows, tiles = (exact + TILE_ROWS - 1) / TILE_ROWS;
    const int64_t steps = tiles * inputs + (rounded.rows ? inputs / 2 : 0);
    const Panel panel = panel_of(matrix, number);
    const int64_t pace = smaller((next.bytes + steps - 1) / steps, panel.bytes / inputs);
    const float *bias = matrix->bias ? matrix->bias + column : NULL;

    for (int64_t t = 0, first = 0, tall; first < rows; t++, first += tall) {
        const char *weights = panel.start, *ahead = next.start + t * pace * inputs;
        const float *own = x + first * inputs;
        floats sums[TILE_ROWS][2];
        tall = t < tiles ? exact * (t + 1) / tiles - first : rounded.rows;
#define TILE(ROWS)                                                                 \
    if (ROWS <= TILE_ROWS && tall == ROWS) {                                       \
        if (t == tiles)                                                            \
            rounded_tile(ROWS, sums, rounded.pairs, inputs, weights, ahead, pace); \
        else if (matrix->in_bf16)                                                  \
            tile(ROWS, 1, sums, own, inputs, weights, ahead, pace);                \
        else                                                                       \
            tile(ROWS, 0, sums, own, inputs, weights, ahead, pace);                \
    }
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8)

        for (int64_t row = 0; row < tall; row++) {
            float *target = output + (first + row) * outputs + column;
            if (column + PANEL > outputs || bias)
                store(target, sums[row], bias, add, smaller(PANEL, outputs - column));
            else if (add) store(target, sums[row], NULL, 1, PANEL);
            else memcpy(target, sums[row], sizeof sums[row]);
        }
    }
}
