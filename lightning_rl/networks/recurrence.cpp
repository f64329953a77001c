// One layer of a GRU or an LSTM over time, and its gradient. recurrence.py says what each array is.

#include <cstring>
#include <vector>

#if defined(__AVX512F__)
constexpr long LANES = 16, PANEL = 4;
#elif defined(__AVX2__)
constexpr long LANES = 8, PANEL = 2;
#else
constexpr long LANES = 4, PANEL = 2;
#endif
typedef float Lanes __attribute__((vector_size(4 * LANES)));

template <class Cell>
static inline Cell read(const float* from) {
    Cell cell;
    std::memcpy(&cell, from, sizeof cell);
    return cell;
}

// out[ROWS, WIDE] += a[ROWS, inner] * b[inner, WIDE], with the sums in registers.
template <long ROWS, long WIDE, class Cell>
static void add_tile(const float* a, const float* b, float* out, long inner, long columns) {
    constexpr long step = sizeof(Cell) / 4;
    Cell sums[ROWS][WIDE] = {};
    for (long k = 0; k < inner; k++)
        for (long row = 0; row < ROWS; row++)
            for (long i = 0; i < WIDE; i++)
                sums[row][i] += a[row * inner + k] * read<Cell>(b + k * columns + i * step);
    for (long row = 0; row < ROWS; row++)
        for (long i = 0; i < WIDE; i++) {
            Cell total = sums[row][i] + read<Cell>(out + row * columns + i * step);
            std::memcpy(out + row * columns + i * step, &total, sizeof total);
        }
}

struct Product {
    const float *a, *b;
    float* out;
    long rows, inner, columns, done = 0;

    template <long WIDE, class Cell>
    void add_panels() {
        constexpr long width = WIDE * sizeof(Cell) / 4;
        for (; done + width <= columns; done += width)
            for (long row = 0, left; (left = rows - row); row += left >= 4 ? 4 : left >= 2 ? 2 : 1) {
                auto tile = left >= 4   ? add_tile<4, WIDE, Cell>
                            : left >= 2 ? add_tile<2, WIDE, Cell>
                                        : add_tile<1, WIDE, Cell>;
                tile(a + row * inner, b + done, out + row * columns + done, inner, columns);
            }
    }

    void add() { add_panels<PANEL, Lanes>(), add_panels<1, Lanes>(), add_panels<1, float>(); }
};

// exp(-x) is 2 to the n, set in a float's bits, times a Taylor series in what remains.
static inline float sigmoid(float x) {
    x = x > 80 ? 80 : x < -80 ? -80 : x;
    int n = int(128.5f - x * 1.44269504f) - 128, bits = (n + 127) << 23;
    float r = -x - n * 0.693147181f, power;
    std::memcpy(&power, &bits, 4);
    float series = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
    return 1 / (1 + power * (1 + r * (1 + r * (0.5f + r * series))));
}

static inline float squash(float x) { return 2 * sigmoid(2 * x) - 1; }

extern "C" void forward(long is_lstm, long time, long batch, long n, const float* inputs,
                        const float* weight, const float* bias, const float* keep, float* hidden,
                        float* cells, float* gates) {
    const long wide = (3 + is_lstm) * n;
    std::vector<float> before(batch * n), sums(batch * wide);
    for (long first = 0; first < time * batch; first += batch) {
        for (long row = 0; row < batch; row++) {
            for (long i = 0; i < n; i++)
                before[row * n + i] = hidden[(first + row) * n + i] * keep[first + row];
            std::memcpy(&sums[row * wide], bias, 4 * wide);
        }
        Product{before.data(), weight, sums.data(), batch, n, wide}.add();
        for (long row = 0, at = first; row < batch; row++, at++) {
            const float *x = inputs + at * wide, *s = &sums[row * wide], kept = keep[at];
            float *g = gates + at * 4 * n, *h = hidden + (at + batch) * n;
            if (is_lstm) {
                float *old = cells + at * n, *c = old + batch * n;
#pragma omp simd
                for (long i = 0; i < n; i++) {
                    float take = g[i] = sigmoid(x[i] + s[i]);
                    float hold = g[n + i] = sigmoid(x[n + i] + s[n + i]);
                    float fresh = g[2 * n + i] = squash(x[2 * n + i] + s[2 * n + i]);
                    float give = g[3 * n + i] = sigmoid(x[3 * n + i] + s[3 * n + i]);
                    h[i] = give * squash(c[i] = hold * kept * old[i] + take * fresh);
                }
            } else {
                const float* old = &before[row * n];
#pragma omp simd
                for (long i = 0; i < n; i++) {
                    float reset = g[i] = sigmoid(x[i] + s[i]);
                    float hold = g[n + i] = sigmoid(x[n + i] + s[n + i]);
                    float share = g[3 * n + i] = s[2 * n + i];
                    float fresh = g[2 * n + i] = squash(x[2 * n + i] + reset * share);
                    h[i] = fresh + hold * (old[i] - fresh);
                }
            }
        }
    }
}

// Each by_ array is a gradient. The sums are the hidden state's share of the gates.
extern "C" void backward(long is_lstm, long time, long batch, long n, const float* by_outputs,
                         const float* weight, const float* keep, const float* hidden,
                         const float* cells, const float* gates, float* by_inputs, float* by_sums) {
    const long wide = (3 + is_lstm) * n;
    std::vector<float> by_hidden(batch * n), by_cell(batch * n);
    for (long first = (time - 1) * batch; first >= 0; first -= batch) {
        for (long row = 0, at = first; row < batch; row++, at++) {
            const float *g = gates + at * 4 * n, *outer = by_outputs + at * n, kept = keep[at];
            const float goes_on = at + batch < time * batch ? keep[at + batch] : 0;
            float *h = &by_hidden[row * n], *x = by_inputs + at * wide, *s = by_sums + at * wide;
            if (is_lstm) {
                const float *old = cells + at * n, *cell = old + batch * n;
                float* c = &by_cell[row * n];
#pragma omp simd
                for (long i = 0; i < n; i++) {
                    float take = g[i], hold = g[n + i], fresh = g[2 * n + i], give = g[3 * n + i];
                    float total = outer[i] + goes_on * h[i], shown = squash(cell[i]);
                    float inner = goes_on * c[i] + total * give * (1 - shown * shown);
                    x[i] = s[i] = inner * fresh * take * (1 - take);
                    x[n + i] = s[n + i] = inner * kept * old[i] * hold * (1 - hold);
                    x[2 * n + i] = s[2 * n + i] = inner * take * (1 - fresh * fresh);
                    x[3 * n + i] = s[3 * n + i] = total * shown * give * (1 - give);
                    c[i] = inner * hold, h[i] = 0;
                }
            } else {
                const float* old = hidden + at * n;
#pragma omp simd
                for (long i = 0; i < n; i++) {
                    float reset = g[i], hold = g[n + i], fresh = g[2 * n + i], share = g[3 * n + i];
                    float total = outer[i] + goes_on * h[i];
                    float inner = x[2 * n + i] = total * (1 - hold) * (1 - fresh * fresh);
                    x[i] = s[i] = inner * share * reset * (1 - reset);
                    x[n + i] = s[n + i] = total * (kept * old[i] - fresh) * hold * (1 - hold);
                    s[2 * n + i] = inner * reset, h[i] = total * hold;
                }
            }
        }
        Product{by_sums + first * wide, weight, by_hidden.data(), batch, wide, n}.add();
    }
}
