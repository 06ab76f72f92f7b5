/* Matrix products, tuned for so few rows that they wait on memory.
 *
 * A weight is packed into panels of PANEL outputs, in the order in which it is read. One whose
 * numbers all fit in bf16, as those of most published models do, is stored so and widened in
 * registers: the same fp32 arithmetic on the same numbers, from half of the bytes.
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
    return !(bits << 16);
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
                for (int64_t i = 0; i < inputs; i++) to[i * LANES] = a[i] >> 16 | b[i];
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

/* sums = some rows times one panel. Meanwhile it fetches `pace` bytes an input from `ahead`. */
static inline __attribute__((always_inline)) void tile(
    const int rows, const int in_bf16, floats result[][2], const float *x, int64_t inputs,
    const char *panel, const char *ahead, int64_t pace) {
    floats sums[TILE_ROWS][2];
    UNROLLED for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = ZERO;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < inputs; i++) {
        prefetch(ahead + i * pace, rows);
        if (!in_bf16 && LANES == 16) prefetch(ahead + i * pace + 64, rows);
        const ints *pairs = (const ints *)panel;
        const floats a = (floats)(in_bf16 ? pairs[i] << 16 : pairs[2 * i]);
        const floats b = (floats)(in_bf16 ? pairs[i] & -65536 : pairs[2 * i + 1]);
        UNROLLED for (int row = 0; row < rows; row++) {
            sums[row][0] += a * x[row * inputs + i];
            sums[row][1] += b * x[row * inputs + i];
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
 * `next`. A row's result does not depend on the rows beside it. */
static void multiply(float *output, const float *x, int64_t rows, const Matrix *matrix,
                     int64_t number, int add, Panel next) {
    const int64_t inputs = matrix->inputs, outputs = matrix->outputs, column = number * PANEL;
    const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, steps = tiles * inputs;
    const Panel panel = panel_of(matrix, number);
    const int64_t pace = (smaller(next.bytes, tiles * panel.bytes) + steps - 1) / steps;
    const float *bias = matrix->bias ? matrix->bias + column : NULL;

    for (int64_t t = 0; t < tiles; t++) {
        const int64_t first = rows * t / tiles, tall = rows * (t + 1) / tiles - first;
        const char *ahead = next.start + t * pace * inputs;
        const float *own = x + first * inputs;
        floats sums[TILE_ROWS][2];
#define TILE(ROWS)                                                                       \
    if (ROWS <= TILE_ROWS && tall == ROWS) {                                             \
        if (matrix->in_bf16) tile(ROWS, 1, sums, own, inputs, panel.start, ahead, pace); \
        else tile(ROWS, 0, sums, own, inputs, panel.start, ahead, pace);                 \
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
