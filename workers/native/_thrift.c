/* Parquet's page headers and footer, which are Thrift structs in the compact protocol.
 * Any input gives a result or a ValueError, in time linear in its size. `footer.py` describes the
 * result, and has the same parser in Python. */
#include "_parquet.h"

enum { MAX_DEPTH = 12 };

static int read_varint(Input *in, int bits, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < bits && in->at < in->end; shift += 7) {
        uint64_t part = *in->at & 127;
        if (bits - shift < 7 && part >> (bits - shift)) return 0;
        *value |= part << shift;
        if (*in->at++ < 128) return 1;
    }
    return 0;
}

static int skip(Input *in, uint64_t size) {
    if (size > (uint64_t)(in->end - in->at)) return 0;
    in->at += size;
    return 1;
}

static int64_t signed_of(uint64_t raw) { return (int64_t)(raw >> 1) ^ -(int64_t)(raw & 1); }

/* Moves `*number` to the next field's, and returns its type; 0 at the struct's end, or -1. */
INLINE int read_head(Input *in, int64_t *number) {
    if (in->at == in->end) return -1;
    int head = *in->at++;
    uint64_t raw = 0;
    if (!head) return 0;
    if (head < 16 && !read_varint(in, 16, &raw)) return -1;
    *number = head < 16 ? signed_of(raw) : *number + (head >> 4);
    return head & 15 ? head & 15 : -1;
}

/* Returns the type of the list's items, or -1. */
static int read_list_head(Input *in, uint64_t *count) {
    if (in->at == in->end) return -1;
    int kind = *in->at & 15;
    *count = *in->at++ >> 4;
    return *count < 15 || read_varint(in, 32, count) ? kind : -1;
}

static int read_number(Input *in, int kind, int64_t *number) {
    uint64_t raw = 0;
    *number = kind == YES;
    if (kind >= I16 && kind <= I64) {
        if (!read_varint(in, 16 << (kind - I16), &raw)) return 0;
        *number = signed_of(raw);
    } else if (kind == BYTE || kind == DOUBLE || kind == BINARY) {
        if (kind != BINARY) raw = kind == BYTE ? 1 : 8;
        else if (!read_varint(in, 32, &raw)) return 0;
        if (!skip(in, raw)) return 0;
        *number = raw;
    } else if (kind != YES && kind != NO) {
        return 0;
    }
    return 1;
}

static int append_place(PyObject *places, const Input *in) {
    if (!places) return 1;
    PyObject *place = PyLong_FromSsize_t(in->at - in->start);
    int ok = place && PyList_Append(places, place) == 0;
    Py_XDECREF(place);
    return ok;
}

/* Each of these passes over what it reads if `out` is NULL. Otherwise the caller owns `*out`, even
 * after a failure. */
static int read_value(Input *in, int kind, int depth, PyObject **out);

static int read_list(Input *in, int depth, PyObject **out) {
    PyObject *places = out ? *out = PyList_New(0) : NULL;
    if ((out && !places) || !append_place(places, in)) return 0;
    uint64_t count;
    int kind = read_list_head(in, &count);
    if (kind < 0) return 0;
    for (; count; count--)
        if (!append_place(places, in) || !read_value(in, kind == YES || kind == NO ? BYTE : kind, depth, NULL))
            return 0;
    return append_place(places, in);
}

static int read_struct(Input *in, int depth, PyObject **out) {
    if (out && !(*out = PyDict_New())) return 0;
    for (int64_t number = 0;;) {
        int kind = read_head(in, &number);
        if (kind <= 0) return !kind;
        PyObject *value = NULL, *key = NULL;
        int ok = read_value(in, kind, depth, out ? &value : NULL);
        if (ok && out) {
            key = PyLong_FromLongLong(16 * number + (kind == NO ? YES : kind));
            /* Thrift would merge a struct that comes twice, so that is refused. */
            ok = key && !PyDict_Contains(*out, key) && PyDict_SetItem(*out, key, value) == 0;
        }
        Py_XDECREF(key);
        Py_XDECREF(value);
        if (!ok) return 0;
    }
}

static int read_value(Input *in, int kind, int depth, PyObject **out) {
    int64_t number;
    if (kind == STRUCT || kind == LIST)
        return depth < MAX_DEPTH && (kind == LIST ? read_list : read_struct)(in, depth + 1, out);
    return read_number(in, kind, &number) && (!out || (*out = PyLong_FromLongLong(number)));
}

int read_fields(Input *in, Fields *fields) {
    memset(fields->kinds, 0, FIELDS);
    fields->count = 0;
    for (int64_t number = 0, value = 0;; fields->count++) {
        int kind = read_head(in, &number);
        const uint8_t *place = in->at;
        if (kind <= 0) return !kind;
        if (!(kind == STRUCT || kind == LIST ? read_value(in, kind, 1, NULL) : read_number(in, kind, &value))) return 0;
        /* Thrift's numbers have sixteen bits, and would wrap. */
        if (number < 0 || number > INT16_MAX || (number < FIELDS && fields->kinds[number])) return 0;
        if (number < FIELDS) fields->kinds[number] = kind, fields->values[number] = value, fields->places[number] = place;
    }
}

int read_inner(const Fields *outer, int number, const uint8_t *end, Fields *fields) {
    return outer->kinds[number] == STRUCT && read_fields(&(Input){NULL, outer->places[number], end}, fields);
}

/* Fields are numbered as in `parquet.thrift`. */
static int describe_chunk(const Fields *outer, const uint8_t *end, Chunk *chunk) {
    /* Plain, both names of the dictionary's encoding, and the two that levels have. */
    const int ordinary = 1 << 0 | 1 << 2 | 1 << 8 | 1 << 3 | 1 << 4;
    Fields own, statistics = {0};
    if (outer->kinds[8] || outer->kinds[9] || !read_inner(outer, 3, end, &own)) return 0;
    const uint8_t *kinds = own.kinds;
    const int64_t *values = own.values;
    if (kinds[2] != LIST || kinds[4] != I32 || kinds[5] != I64 || kinds[6] != I64 || kinds[7] != I64 || kinds[9] != I64)
        return 0;
    int has_dictionary = kinds[11] == I64 && 0 < values[11] && values[11] < values[9];
    *chunk = (Chunk){values[has_dictionary ? 11 : 9], values[7], values[5], values[6], values[4], .bound_size = -1};
    if (kinds[12] && !read_inner(&own, 12, end, &statistics)) return 0;
    for (int bound = 1; bound <= 6; bound++) {
        if (statistics.kinds[bound] != BINARY) continue;
        int is_same = chunk->bound_size < 0 || chunk->bound_size == statistics.values[bound];
        chunk->bound_size = is_same ? statistics.values[bound] : 0;
    }
    Input in = {NULL, own.places[2], end};
    uint64_t count;
    if (read_list_head(&in, &count) != I32) return 0;
    for (int64_t encoding; count--;)
        if (!read_number(&in, I32, &encoding) || (uint64_t)encoding > 8 || !(ordinary >> encoding & 1)) return 0;
    return 1;
}

/* Fills a table with a row group's column chunks. */
PyObject *list_chunks(PyObject *module, PyObject *args) {
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", &b[0], &b[1])) return NULL;
    Input in = {b[0].buf, b[0].buf, (const uint8_t *)b[0].buf + b[0].len};
    Chunk *chunks = b[1].buf;
    Fields fields;
    int64_t number = 0;
    uint64_t count;
    /* Every writer puts the chunks first. That no second list of them follows is checked at the end. */
    int ok = read_head(&in, &number) == LIST && number == 1 && read_list_head(&in, &count) == STRUCT &&
             count == b[1].len / sizeof(Chunk);
    for (uint64_t i = 0; ok && i < count; i++)
        if ((ok = read_fields(&in, &fields))) chunks[i].is_ordinary = describe_chunk(&fields, in.end, &chunks[i]);
    for (int kind; ok && (kind = read_head(&in, &number));)
        ok = kind > 0 && number > 1 && number <= INT16_MAX && read_value(&in, kind, 1, NULL);
    return finish(ok ? NULL : "malformed row group", b, 2);
}

/* The struct at the start of a buffer, and its size. */
PyObject *parse_struct(PyObject *module, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    Input in = {data.buf, data.buf, (const uint8_t *)data.buf + data.len};
    PyObject *fields = NULL;
    if (!read_value(&in, STRUCT, 0, &fields)) {
        Py_XDECREF(fields);
        return finish("malformed Thrift struct", &data, 1);
    }
    PyBuffer_Release(&data);
    return Py_BuildValue("Nn", fields, (Py_ssize_t)(in.at - in.start));
}
