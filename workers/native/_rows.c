/* The loops that move rows into blocks, and out of files. */
#include "_copies.h"

#include <unistd.h>

enum { TILE_BYTES = 16 << 10, NEAR_BYTES = 1 << 10, SHARED_BYTES = 32 << 10 };

INLINE void spread(char *to, int64_t stride, const char *from, int64_t width, int64_t rows) {
    for (int64_t row = 0; row < rows; row++) copy(to + row * stride, from + row * width, width);
}

/* Four neighbouring columns of four bytes, four rows at a time. Says whether these were such. */
INLINE int spread_four(char *to, int64_t stride, const Column *four, int64_t first, int64_t rows) {
#ifdef __SSE2__
    for (int i = 0; i < 4; i++)
        if (rows % 4 || four[i].width != 4 || four[i].offset != four[0].offset + 4 * i) return 0;
    const float *a = (const float *)four[0].values, *b = (const float *)four[1].values;
    const float *c = (const float *)four[2].values, *d = (const float *)four[3].values;
    for (int64_t row = first; row < first + rows; row += 4, to += 4 * stride) {
        __m128 w = _mm_loadu_ps(a + row), x = _mm_loadu_ps(b + row);
        __m128 y = _mm_loadu_ps(c + row), z = _mm_loadu_ps(d + row);
        _MM_TRANSPOSE4_PS(w, x, y, z);
        _mm_storeu_ps((float *)to, w), _mm_storeu_ps((float *)(to + stride), x);
        _mm_storeu_ps((float *)(to + 2 * stride), y), _mm_storeu_ps((float *)(to + 3 * stride), z);
    }
    return 1;
#else
    return 0;
#endif
}

/* Records are put together in a tile that stays in a cache, then written out whole. Long values go straight out. */
int write_records(char *out, int64_t record, int64_t rows, const Column *columns, int64_t count) {
    int is_tiled = record && record <= (count + 3) * STREAM_BYTES / 2;
    int64_t step = !is_tiled ? 1 : record <= TILE_BYTES / 16 ? TILE_BYTES / record / 8 * 8 : 16;
    char *tile = is_tiled ? PyMem_Calloc(step, record) : NULL;
    if (is_tiled && !tile) return PyErr_NoMemory(), 0;
    for (int64_t first = 0; first < rows; first += step) {
        int64_t n = least(step, rows - first);
        for (int64_t i = 0; i < count; i++) {
            const Column *column = &columns[i];
            const char *from = column->values + first * column->width;
            char *to = (tile ? tile : out + first * record) + column->offset;
            if (to == from) continue;
            if (!tile) stream(to, from, column->width);
            else if (i + 4 <= count && spread_four(to, record, column, first, n)) i += 3;
            else if (column->width == 4) spread(to, record, from, 4, n);
            else if (column->width == 8) spread(to, record, from, 8, n);
            else spread(to, record, from, column->width, n);
        }
        if (tile) stream(out + first * record, tile, n * record);
    }
    fence();
    PyMem_Free(tile);
    return 1;
}

PyObject *interleave(PyObject *module, PyObject *args) {
    Py_buffer out;
    Py_ssize_t record, rows, offset, held = 0;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "w*nnO!", &out, &record, &rows, &PyList_Type, &list)) return NULL;
    Py_ssize_t count = PyList_Size(list);
    Column *columns = PyMem_Calloc(count + 1, sizeof(Column));
    Py_buffer *buffers = PyMem_Calloc(count + 1, sizeof(Py_buffer));
    int ok = columns && buffers && rows > 0 && within(0, rows, record, out.len);
    while (ok && held < count && (ok = PyArg_Parse(PyList_GetItem(list, held), "(ny*)", &offset, &buffers[held]))) {
        columns[held] = (Column){offset, buffers[held].len / rows, buffers[held].buf};
        ok = within(offset, 1, columns[held++].width, record);
    }
    ok = ok && write_records(out.buf, record, rows, columns, count);
    while (held) PyBuffer_Release(&buffers[--held]);
    PyMem_Free(columns), PyMem_Free(buffers);
    return finish(ok ? NULL : OUTSIDE, &out, 1);
}

PyObject *place_runs(PyObject *module, PyObject *args) {
    Py_buffer b[5];
    if (!PyArg_ParseTuple(args, "y*y*y*w*y*", &b[0], &b[1], &b[2], &b[3], &b[4])) return NULL;
    const int64_t *addresses = b[1].buf, *sizes = b[2].buf, *starts = b[4].len ? b[4].buf : NULL;
    if (b[1].len != b[2].len || (starts && b[4].len != b[1].len)) return finish(OUTSIDE, b, 5);
    for (int64_t run = 0, at = 0; run < b[1].len / 8; at += sizes[run++]) {
        at = starts ? starts[run] : at;
        if (!within(at, sizes[run], 1, b[0].len) || !within(addresses[run], sizes[run], 1, b[3].len))
            return finish(OUTSIDE, b, 5);
        move((char *)b[3].buf + addresses[run], (const char *)b[0].buf + at, sizes[run]);
    }
    fence();
    return finish(NULL, b, 5);
}

static int read_exactly(int64_t fd, char *to, int64_t size, int64_t offset) {
    for (ssize_t count; size; to += count, size -= count, offset += count)
        if ((count = pread(fd, to, size, offset)) <= 0) return 0;
    return 1;
}

/* A system call costs as much as copying a kilobyte, so short runs that lie close share one. */
PyObject *read_runs(PyObject *module, PyObject *args) {
    Py_buffer b[5];
    if (!PyArg_ParseTuple(args, "y*y*y*w*y*", &b[0], &b[1], &b[2], &b[3], &b[4])) return NULL;
    const int64_t *fds = b[0].buf, *offsets = b[1].buf, *sizes = b[2].buf, *places = b[4].buf, count = b[0].len / 8;
    if (b[0].len != b[1].len || b[0].len != b[2].len || b[0].len != b[4].len) return finish(OUTSIDE, b, 5);
    for (int64_t run = 0; run < count; run++)
        if (!within(places[run], sizes[run], 1, b[3].len) || !within(offsets[run], sizes[run], 1, INT64_MAX))
            return finish(OUTSIDE, b, 5);
    char *out = b[3].buf, shared[SHARED_BYTES];
    int ok = 1;
    for (int64_t first = 0, end; ok && first < count; first = end) {
        int64_t start = offsets[first], stop = start + sizes[first], is_short = sizes[first] < NEAR_BYTES;
        for (end = first + 1; end < count && fds[end] == fds[first] && offsets[end] >= stop; stop = offsets[end] + sizes[end], end++)
            if (is_short ? offsets[end] - stop > NEAR_BYTES || offsets[end] + sizes[end] - start > SHARED_BYTES
                         : offsets[end] != stop || places[end] - places[first] != stop - start)
                break;
        ok = read_exactly(fds[first], is_short ? shared : out + places[first], stop - start, start);
        for (int64_t run = first; ok && is_short && run < end; run++) copy(out + places[run], shared + (offsets[run] - start), sizes[run]);
    }
    Py_DECREF(finish(NULL, b, 5));
    return PyBool_FromLong(ok);
}
