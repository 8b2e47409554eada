/* Resizing of images whose pixels have four bytes, into pixels of three. See `collate/pixels.py`. */
#include "_native.h"

#include <math.h>

enum { WEIGHT_BITS = 14, HALF = 1 << (WEIGHT_BITS - 1), CHANNELS = 4 };

typedef int32_t Pixel __attribute__((vector_size(16), aligned(4), may_alias));

/* Output `i` is the sum of `taps` inputs from `starts[i]` on, each times its weight. */
typedef struct {
    const int32_t *starts, *weights;
    int64_t count, taps, least, stop;
} Filter;

INLINE double triangle(double radius, double distance) {
    double height = radius - fabs(distance);
    return height > 0 ? height : 0;
}

/* Fill a filter, with the very operations of `Filter.between`. */
PyObject *weigh(PyObject *module, PyObject *args) {
    Py_buffer b[2];
    double first, step, radius;
    int limit;
    if (!PyArg_ParseTuple(args, "dddiw*w*", &first, &step, &radius, &limit, &b[0], &b[1]))
        return NULL;
    int32_t *starts = b[0].buf, *weights = b[1].buf;
    int64_t count = b[0].len / 4, taps = count ? b[1].len / 4 / count : 0;
    for (int64_t i = 0; i < count; i++) {
        volatile double offset = (i + 0.5) * step; /* Or it might be fused with the addition. */
        double centre = offset + (first - 0.5), start = floor(centre - radius) + 1;
        starts[i] = start = start > limit - taps ? limit - taps : start > 0 ? start : 0;
        double total = 0, sum = 0, given = 0;
        for (int64_t tap = 0; tap < taps; tap++) total += triangle(radius, tap + (start - centre));
        if (!(total > 0)) return finish("a filter reaches outside the image", b, 2);
        for (int64_t tap = 0; tap < taps; tap++) {
            sum += triangle(radius, tap + (start - centre));
            double rounded = rint(sum * ((1 << WEIGHT_BITS) / total));
            *weights++ = rounded - given, given = rounded;
        }
    }
    return finish(NULL, b, 2);
}

static int read_filter(Py_buffer *starts, Py_buffer *weights, int64_t limit, Filter *filter) {
    *filter = (Filter){starts->buf, weights->buf, starts->len / 4, 0, limit, 0};
    if (!filter->count || weights->len % (4 * filter->count)) return 0;
    filter->taps = weights->len / 4 / filter->count;
    for (int64_t i = 0; i < filter->count; i++) {
        int64_t start = filter->starts[i];
        if (!within(start, filter->taps, 1, limit)) return 0;
        if (start < filter->least) filter->least = start;
        if (start + filter->taps > filter->stop) filter->stop = start + filter->taps;
    }
    return filter->taps > 0;
}

/* Add some rows, each times its weight, to the line. The last ones also scale it back to bytes. */
INLINE void add_rows(const uint8_t *rows, int64_t row_bytes, const int32_t *weights, int taps,
                     int is_first, int is_last, int64_t values, int32_t *restrict line) {
    for (int64_t i = 0; i < values; i++) {
        int32_t sum = is_first ? HALF : line[i];
        for (int tap = 0; tap < taps; tap++) sum += rows[tap * row_bytes + i] * (int16_t)weights[tap];
        line[i] = is_last ? sum >> WEIGHT_BITS : sum;
    }
}

INLINE void blend_down(const uint8_t *rows, int64_t row_bytes, const int32_t *weights, int64_t taps,
                       int64_t values, int32_t *line) {
    int is_first = 1;
    for (; taps > 4; taps -= 4, weights += 4, rows += 4 * row_bytes, is_first = 0)
        add_rows(rows, row_bytes, weights, 4, is_first, 0, values, line);
    switch (taps) {
        case 1: add_rows(rows, row_bytes, weights, 1, is_first, 1, values, line); break;
        case 2: add_rows(rows, row_bytes, weights, 2, is_first, 1, values, line); break;
        case 3: add_rows(rows, row_bytes, weights, 3, is_first, 1, values, line); break;
        default: add_rows(rows, row_bytes, weights, 4, is_first, 1, values, line);
    }
}

/* Each pixel's fourth sum is overwritten by the next pixel's first. */
INLINE void blend_across(const Pixel *line, Filter across, int64_t taps, int32_t *restrict sums) {
    for (int64_t x = 0; x < across.count; x++) {
        const Pixel *from = line + (across.starts[x] - across.least);
        Pixel sum = {HALF, HALF, HALF, HALF};
        for (int64_t tap = 0; tap < taps; tap++) sum += from[tap] * across.weights[x * taps + tap];
        *(Pixel *)(sums + 3 * x) = sum;
    }
}

/* Rows are blended first, since the compiler can then work on many neighbouring bytes at once. The
 * usual numbers of taps get loops of their own, which it unrolls. */
INLINE void blend(const uint8_t *pixels, int64_t width, Filter down, Filter across, int32_t *line,
                  uint8_t *restrict out) {
    int64_t values = (across.stop - across.least) * CHANNELS, row_bytes = width * CHANNELS;
    int32_t *sums = line + values;
    for (int64_t y = 0; y < down.count; y++, out += across.count * 3) {
        const uint8_t *rows = pixels + down.starts[y] * row_bytes + across.least * CHANNELS;
        blend_down(rows, row_bytes, down.weights + y * down.taps, down.taps, values, line);
        switch (across.taps) {
            case 2: blend_across((Pixel *)line, across, 2, sums); break;
            case 3: blend_across((Pixel *)line, across, 3, sums); break;
            case 4: blend_across((Pixel *)line, across, 4, sums); break;
            case 5: blend_across((Pixel *)line, across, 5, sums); break;
            default: blend_across((Pixel *)line, across, across.taps, sums);
        }
        for (int64_t i = 0; i < across.count * 3; i++) out[i] = sums[i] >> WEIGHT_BITS;
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void blend_wide(const uint8_t *pixels, int64_t width,
                                                       Filter down, Filter across, int32_t *line,
                                                       uint8_t *out) {
    blend(pixels, width, down, across, line, out);
}
#endif

PyObject *resample(PyObject *module, PyObject *args) {
    Py_buffer b[6];
    Py_ssize_t width;
    Filter down, across;
    if (!PyArg_ParseTuple(args, "y*ny*y*y*y*w*", &b[0], &width, &b[1], &b[2], &b[3], &b[4], &b[5]))
        return NULL;
    if (width <= 0 || !read_filter(&b[1], &b[2], b[0].len / CHANNELS / width, &down) ||
        !read_filter(&b[3], &b[4], width, &across))
        return finish("a filter reaches outside the image", b, 6);
    if (!within(0, down.count, across.count * 3, b[5].len))
        return finish("the output is too small", b, 6);
    int32_t *line = PyMem_Malloc((across.stop - across.least + across.count) * sizeof(Pixel));
    if (!line) return PyErr_NoMemory(), finish("no memory", b, 6);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        blend_wide(b[0].buf, width, down, across, line, b[5].buf);
    else
#endif
        blend(b[0].buf, width, down, across, line, b[5].buf);
    PyMem_Free(line);
    return finish(NULL, b, 6);
}
