/* Shares the panels of a forward's projections among the threads, as each becomes free.
 *
 * The panels are numbered in the order of use, and a thread takes its next one before it starts on
 * the one in hand. So it always knows what to fetch, even across a barrier, and a slow core holds
 * the others up for a few panels at most.
 */

#include <sched.h>

/* Rows that stay in the cache while every panel does. */
#define BAND_ROWS 96

/* A drafter's low-rank pair, `down` and `up`, has no panels where there is none. */
typedef struct {
    Matrix weight, down, up;
} Projection;

/* What all threads work on. */
typedef struct {
    const Projection *projections;
    int64_t count, rows;
    const int64_t *depths; /* above 0 for a noisy row; NULL if none is */
    float *low_rank;
    int64_t *downs_done; /* the panels of each projection's `down` that are finished */
    _Alignas(64) int64_t taken;
} Queue;

/* One thread's place in the queue. A projection's `down` comes before its weight. */
typedef struct {
    Queue *queue;
    int64_t projection, is_down, band, panel;
    int64_t ticket, left; /* the next job's number, and how many the thread holds from there on */
    int64_t earlier;      /* the jobs of the projections before this one */
} Cursor;

/* Move to this thread's next job, and return its panel. */
static Panel advance(Cursor *at) {
    Queue *queue = at->queue;
    if (!at->left) {
        /* Longer stretches of memory arrive faster, and shorter ones are shared more evenly. */
        at->left = fmax(1, sqrt(panel_count(&queue->projections->weight) / THREADS));
        at->ticket = __atomic_fetch_add(&queue->taken, at->left, __ATOMIC_RELAXED);
    }
    const int64_t ticket = at->ticket++, bands = (queue->rows + BAND_ROWS - 1) / BAND_ROWS;
    for (at->left--; at->projection < queue->count; at->projection++) {
        const Projection *projection = queue->projections + at->projection;
        const int64_t downs = queue->depths ? panel_count(&projection->down) : 0;
        const int64_t panels = panel_count(&projection->weight), job = ticket - at->earlier;
        if (job < downs + bands * panels) {
            at->is_down = job < downs;
            at->band = (job - downs) / panels;
            at->panel = at->is_down ? job : (job - downs) % panels;
            return panel_of(at->is_down ? &projection->down : &projection->weight, at->panel);
        }
        at->earlier += downs + bands * panels;
    }
    return (Panel){(const char *)queue, 0};
}

static Cursor enter(Queue *queue) {
    Cursor at = {queue};
    advance(&at);
    return at;
}

/* `multiply`, for each run of noisy rows between `from` and `to`. */
static void multiply_noisy(float *output, const float *x, const int64_t *depths, int64_t from,
                           int64_t to, const Matrix *matrix, int64_t panel, int add, Panel next) {
    for (int64_t end; from < to; from = end + 1) {
        for (end = from; end < to && depths[end];) end++;
        if (end > from)
            multiply(output + from * matrix->outputs, x + from * matrix->inputs, end - from, matrix,
                     panel, add, next, (Rounded){0});
    }
}

/* How many of the last rows to round: noisy ones, where the rows need a second tile anyway. */
static int64_t rows_to_round(const Queue *queue) {
    if (!CAN_ROUND || !queue->depths || queue->rows <= TILE_ROWS) return 0;
    int64_t count = 0;
    while (count < TILE_ROWS && queue->depths[queue->rows - 1 - count]) count++;
    return queue->rows <= BAND_ROWS ? count : 0;
}

/* Every thread of a team calls this, for projections of the same `x` that begin at number `first`.
 * The drafter's part is added on the noisy rows. */
static void project(Cursor *at, float *const outputs[], const float *x, int64_t first,
                    int64_t how_many, int add) {
    const Queue *queue = at->queue;
    const int64_t inputs = queue->projections[first].weight.inputs, rough = rows_to_round(queue);
    int32_t pairs[rough * inputs / 2 + 1];
    round_to_bf16(pairs, x + (queue->rows - rough) * inputs, rough * inputs);

    while (at->projection < first + how_many) {
        const Cursor job = *at;
        const Panel next = advance(at);
        const Projection *projection = queue->projections + job.projection;
        const Matrix *weight = &projection->weight, *down = &projection->down;
        float *output = outputs[job.projection - first];
        float *low_rank = queue->low_rank + (job.projection - first) * queue->rows * down->outputs;
        int64_t *downs_done = queue->downs_done + job.projection;
        if (job.is_down) {
            multiply_noisy(low_rank, x, queue->depths, 0, queue->rows, down, job.panel, 0, next);
            __atomic_fetch_add(downs_done, 1, __ATOMIC_RELEASE);
            continue;
        }

        const int is_adapted = queue->depths && down->panels;
        const int64_t from = job.band * BAND_ROWS, to = smaller(from + BAND_ROWS, queue->rows);
        const Panel up = panel_of(&projection->up, job.panel);
        for (int64_t byte = 0; is_adapted && byte < up.bytes; byte += 64)
            prefetch(up.start + byte, TILE_ROWS);
        multiply(output + from * weight->outputs, x + from * inputs, to - from, weight, job.panel,
                 add, next, (Rounded){pairs, weight->in_bf16 ? rough : 0});
        if (!is_adapted) continue;
        /* Whoever has those panels took them earlier, and so is not waiting for this thread. */
        while (__atomic_load_n(downs_done, __ATOMIC_ACQUIRE) < panel_count(down)) sched_yield();
        multiply_noisy(output, low_rank, queue->depths, from, to, &projection->up, job.panel, 1,
                       up);
    }
#pragma omp barrier
}

void product(float *output, const float *x, int64_t rows, const Matrix *matrix, int64_t threads) {
    const Projection projection = {*matrix};
    Queue queue = {&projection, 1, rows};
#pragma omp parallel num_threads(threads)
    {
        Cursor at = enter(&queue);
        project(&at, &output, x, 0, 1, 0);
    }
}
