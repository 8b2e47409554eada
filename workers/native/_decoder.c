/* Takes the rows of some column chunks from their pages: into records, or as arrays.
 * `formats/parquet/decoder.py` is its other half. */
#include "_parquet.h"

enum { PLACES_AT_ONCE = 4096, TILE_BYTES = 256 << 10, FEWEST_VALUES = 128 };

/* Where places go. If it has `values`, those grow as they must, and nulls are noted in `valid`,
 * which is made at the first. Otherwise there is room at `at` for a fixed number. */
typedef struct {
    char *at;
    int64_t count, room;
    PyObject *values, *valid;
} Sink;

static int take_values(Leaf *leaf, int64_t count, char *out) {
    if (!leaf->plain.view)
        return look_up(&leaf->indexes, count, (const char *)leaf->dictionary.at, leaf->dictionary.size / leaf->size, leaf->size, out);
    memcpy(out, leaf->plain.at, count * leaf->size);
    leaf->plain.at += count * leaf->size;
    return 1;
}

/* Gives `valid` a flag for each place up to `count`. New ones are set. */
static int note_places(Sink *sink, int64_t count) {
    if (!sink->valid && !(sink->valid = PyByteArray_FromStringAndSize(NULL, 0))) return 0;
    Py_ssize_t noted = PyByteArray_Size(sink->valid);
    if (PyByteArray_Resize(sink->valid, count)) return 0;
    memset(PyByteArray_AsString(sink->valid) + noted, 1, count - noted);
    return 1;
}

static int take_with_nulls(Leaf *leaf, int64_t count, Sink *sink) {
    uint8_t bitmap[PLACES_AT_ONCE / 8 + 8];
    for (int64_t i = 0; i < count; i += 56) {
        uint64_t word;
        memcpy(&word, leaf->bitmap + (leaf->done + i) / 8, 8);
        word >>= leaf->done % 8;
        memcpy(bitmap + i / 8, &word, 8);
    }
    int64_t defined = count_bits(bitmap, count);
    char *out = sink->at + sink->count * leaf->size;
    if (!take_values(leaf, defined, out + (count - defined) * leaf->size)) return 0;
    if (defined == count) return 1;
    spread_values(bitmap, count, defined, leaf->fill, leaf->size, out);
    if (!sink->values) return leaf->has_fill;
    if (!note_places(sink, sink->count + count)) return 0;
    char *flags = PyByteArray_AsString(sink->valid) + sink->count;
    for (int64_t i = 0; i < count; i++) flags[i] = bitmap[i / 8] >> i % 8 & 1;
    return 1;
}

/* The page must have so many places left. */
static int take(Leaf *leaf, int64_t count, Sink *sink) {
    if (sink->count + count > sink->room) {
        sink->room += sink->room / 2 + count;
        if (!sink->values || PyByteArray_Resize(sink->values, sink->room * leaf->size)) return 0;
        sink->at = PyByteArray_AsString(sink->values);
    }
    for (int64_t step; count; count -= step, leaf->done += step, sink->count += step) {
        step = leaf->bitmap ? least(count, PLACES_AT_ONCE) : count;
        if (!(leaf->bitmap ? take_with_nulls(leaf, step, sink) : take_values(leaf, step, sink->at + sink->count * leaf->size))) return 0;
    }
    return 1;
}

static int take_flat(Decoder *decoder, Leaf *leaf, int64_t rows, Sink *sink) {
    while (sink->count < rows)
        if ((leaf->done == leaf->places && !next_page(decoder, leaf)) ||
            !take(leaf, least(rows - sink->count, leaf->places - leaf->done), sink))
            return 0;
    return 1;
}

/* The last list of a page may go on in the next ones. */
static int take_last_list(Decoder *decoder, Leaf *leaf, Sink *sink) {
    int has_items = leaf->done < leaf->places;
    leaf->row++;
    if (!take(leaf, leaf->places - leaf->done, sink)) return 0;
    while (leaf->row == leaf->rows && leaf->chunk.values) {
        if (!next_page(decoder, leaf)) return 0;
        int64_t count = leaf->rows ? leaf->starts[0] : leaf->places;
        if ((count && !has_items) || !take(leaf, count, sink)) return 0;
    }
    return 1;
}

/* Takes up to `most` lists, until there are `enough` places, but no more after a null if it
 * `stops_at_null`. Notes where each ends and whether it is there. Returns their count, or 0. */
static int64_t take_lists(Decoder *decoder, Leaf *leaf, int64_t most, int64_t enough, int stops_at_null, Sink *sink,
                          int64_t *ends, char *valid) {
    if (!leaf->starts && (!next_page(decoder, leaf) || !leaf->rows || leaf->starts[0])) return 0;
    int64_t rows = 0;
    while (rows < most && (!rows || (sink->count < enough && (valid[rows - 1] || !stops_at_null)))) {
        if (leaf->row == leaf->rows) return 0;
        valid[rows] = !leaf->null_rows || !leaf->null_rows[leaf->row];
        if (leaf->row + 1 == leaf->rows) {
            if (!take_last_list(decoder, leaf, sink)) return 0;
            ends[rows++] = sink->count;
            continue;
        }
        for (int64_t shift = sink->count - leaf->done;;) {
            ends[rows++] = shift + leaf->starts[++leaf->row];
            if (rows == most || leaf->row + 1 == leaf->rows || ends[rows - 1] >= enough || (stops_at_null && !valid[rows - 1])) break;
            valid[rows] = !leaf->null_rows || !leaf->null_rows[leaf->row];
        }
        if (!take(leaf, leaf->starts[leaf->row] - leaf->done, sink)) return 0;
    }
    return rows;
}

/* Lists that all have the leaf's length. One that is null is so many fills. */
static int take_even_lists(Decoder *decoder, Leaf *leaf, int64_t rows, Sink *sink) {
    int64_t ends[PLACES_AT_ONCE];
    char valid[PLACES_AT_ONCE];
    for (int64_t row = 0, count; row < rows;) {
        if (!(count = take_lists(decoder, leaf, rows - row, INT64_MAX, 1, sink, ends, valid))) return 0;
        for (int64_t i = 0; i < count; i++, row++)
            if (ends[i] != (row + valid[i]) * leaf->length) return 0;
        if (!valid[count - 1] && !leaf->has_fill) return 0;
        for (; sink->count < row * leaf->length; sink->count++) memcpy(sink->at + sink->count * leaf->size, leaf->fill, leaf->size);
    }
    return 1;
}

/* A range may start at another row of each leaf's first page. */
static int skip_rows(Decoder *decoder) {
    int64_t ends[PLACES_AT_ONCE];
    char valid[PLACES_AT_ONCE];
    int ok = 1;
    for (Leaf *leaf = decoder->leaves; leaf < decoder->leaves + decoder->count; leaf++)
        while (ok && leaf->skip) {
            Sink sink = {.values = PyByteArray_FromStringAndSize(NULL, 0)};
            int64_t rows = least(leaf->skip, PLACES_AT_ONCE);
            ok = sink.values && (leaf->item_level ? !!(rows = take_lists(decoder, leaf, rows, PLACES_AT_ONCE, 0, &sink, ends, valid))
                                                  : take_flat(decoder, leaf, rows, &sink));
            leaf->skip -= rows;
            Py_XDECREF(sink.values);
            Py_XDECREF(sink.valid);
        }
    return ok;
}

/* No row of a page may be given out if a later one fails. Loading the page has checked all but its
 * indexes and the lengths of its lists. */
static int check_rest(Leaf *leaf) {
    if (leaf->is_checked) return 1;
    for (int64_t row = leaf->row; leaf->length > 1 && row < leaf->rows; row++) {
        int is_last = row + 1 == leaf->rows, is_null = leaf->null_rows && leaf->null_rows[row];
        int64_t length = (is_last ? leaf->places : leaf->starts[row + 1]) - leaf->starts[row];
        if (length > leaf->length || (length < leaf->length && !is_last && !is_null)) return 0;
    }
    if (leaf->plain.view || !leaf->dictionary.view) return leaf->is_checked = 1;
    char nothing;
    Indexes rest = leaf->indexes;
    return leaf->is_checked = look_up(&rest, rest.runs.left + rest.run.count - rest.done, (const char *)leaf->dictionary.at,
                                      leaf->dictionary.size / leaf->size, 0, &nothing);
}

/* After the last row, pages must hold nothing more. */
static int advance(Decoder *decoder, int64_t rows) {
    decoder->rows -= rows;
    for (Leaf *leaf = decoder->leaves; leaf < decoder->leaves + decoder->count; leaf++)
        if (decoder->rows ? !check_rest(leaf) : leaf->chunk.values || leaf->done < leaf->places || leaf->row < leaf->rows) return 0;
    return 1;
}

static PyObject *refuse(Decoder *decoder) {
    decoder->has_failed = 1;
    return finish("these pages are left to pyarrow", NULL, 0);
}

/* Each column's values for a tile of rows stay in the second cache until they are put into records. */
static int write_tiles(Decoder *decoder, int64_t rows, int64_t record, char *out) {
    int64_t count = decoder->count, values = 0, bytes = 0;
    for (const Leaf *leaf = decoder->leaves; leaf < decoder->leaves + count; leaf++) {
        if (!within(leaf->offset, leaf->length, leaf->size, record)) return 0;
        values += leaf->length, bytes += leaf->length * leaf->size;
    }
    int64_t step = TILE_BYTES / bytes, fewest = 1 + FEWEST_VALUES * count / values;
    step = step < fewest ? fewest : step;
    step = least(least(step > 8 ? step / 8 * 8 : step, PLACES_AT_ONCE), rows);
    Column *columns = PyMem_Malloc(count * (sizeof(Column) + LINE) + step * bytes);
    if (!columns) return PyErr_NoMemory(), 0;
    int ok = 1;
    for (int64_t first = 0; ok && first < rows; first += step) {
        int64_t n = least(step, rows - first);
        char *at = (char *)(columns + count);
        for (int64_t i = 0; ok && i < count; at += step * columns[i++].width + LINE) {
            Leaf *leaf = &decoder->leaves[i];
            columns[i] = (Column){leaf->offset, leaf->length * leaf->size, at};
            ok = (leaf->item_level ? take_even_lists : take_flat)(decoder, leaf, n, &(Sink){at, 0, n * leaf->length});
        }
        ok = ok && write_records(out + first * record, record, n, columns, count);
    }
    PyMem_Free(columns);
    return ok;
}

static PyObject *records(Decoder *decoder, PyObject *args) {
    Py_buffer out;
    Py_ssize_t rows, record;
    if (!PyArg_ParseTuple(args, "nnw*", &rows, &record, &out)) return NULL;
    int ok = !decoder->has_failed && rows > 0 && rows <= decoder->rows && within(0, rows, record, out.len) &&
             skip_rows(decoder) && write_tiles(decoder, rows, record, out.buf) && advance(decoder, rows);
    PyBuffer_Release(&out);
    return ok ? Py_NewRef(Py_None) : refuse(decoder);
}

static PyObject *arrays(Decoder *decoder, PyObject *args) {
    Py_buffer b[2];
    Py_ssize_t enough;
    if (!PyArg_ParseTuple(args, "nw*w*", &enough, &b[0], &b[1])) return NULL;
    Leaf *leaf = decoder->leaves;
    int64_t rows = least(least(b[0].len / 8, b[1].len), decoder->rows);
    int ok = !decoder->has_failed && decoder->count == 1 && rows > 0 && enough > 0 && skip_rows(decoder);
    /* Spans point into their page. */
    if (ok && leaf->conversion == TO_SPANS && (ok = leaf->done < leaf->places || next_page(decoder, leaf)))
        rows = least(rows, leaf->places - leaf->done);
    Sink sink = {.room = leaf->item_level ? least(enough + enough / 8, leaf->chunk.values + leaf->places - leaf->done) : rows};
    if (ok && (ok = !!(sink.values = PyByteArray_FromStringAndSize(NULL, sink.room * leaf->size))))
        sink.at = PyByteArray_AsString(sink.values);
    if (ok && leaf->item_level) ok = !!(rows = take_lists(decoder, leaf, rows, enough, 0, &sink, b[0].buf, b[1].buf));
    else ok = ok && take_flat(decoder, leaf, rows, &sink);
    ok = ok && advance(decoder, rows) && (!sink.valid || note_places(&sink, sink.count));
    PyObject *result = NULL;
    if (ok) {
        Held source = leaf->plain.view ? leaf->page : leaf->dictionary_source;
        result = Py_BuildValue("LLOON", (long long)rows, (long long)sink.count, sink.values, sink.valid ? sink.valid : Py_None,
                               leaf->conversion == TO_SPANS ? view_of(source) : Py_NewRef(Py_None));
    }
    Py_XDECREF(sink.values);
    Py_XDECREF(sink.valid);
    PyBuffer_Release(&b[0]), PyBuffer_Release(&b[1]);
    return result ? result : refuse(decoder);
}

static int start_leaf(Leaf *leaf, PyObject *decoding, const Chunk *chunk) {
    const char *fill;
    const uint8_t *page_rows;
    Py_ssize_t fill_size, skip, page_rows_size;
    PyObject *convert;
    if (!PyArg_Parse(decoding, "(iiiiiOy#nnny#)", &leaf->stored_size, &leaf->defined, &leaf->item_level, &leaf->size,
                     &leaf->conversion, &convert, &fill, &fill_size, &leaf->offset, &leaf->length, &skip, &page_rows, &page_rows_size))
        return 0;
    const int size = leaf->size, stored = leaf->stored_size;
    const int suits[] = {[AS_STORED] = size == stored, [TO_INT32] = size == 4 && stored == 8, [TO_FLOAT32] = size == 4 && stored == 8,
                         [TO_SPANS] = size == 8 && !leaf->item_level, [CALLED] = stored >= 0};
    if ((size != 1 && size != 2 && size != 4 && size != 8) || (unsigned)leaf->conversion > CALLED || !suits[leaf->conversion] ||
        (unsigned)leaf->defined > (leaf->item_level ? 3 : 1) || (unsigned)leaf->item_level > (unsigned)leaf->defined ||
        leaf->length < 1 || (leaf->length > 1 && !leaf->item_level) || (fill_size && fill_size != size) ||
        skip < 0 || skip > INT64_MAX / 4 || page_rows_size % 8 || !within(chunk->start, chunk->size, 1, INT64_MAX / 2))
        return 0;
    memcpy(leaf->fill, fill, fill_size);
    leaf->has_fill = !!fill_size, leaf->convert = Py_NewRef(convert), leaf->chunk = *chunk, leaf->skip = skip;
    if (page_rows_size) leaf->page_rows = (Held){Py_NewRef(decoding), page_rows, page_rows, page_rows_size};
    return 1;
}

static void destroy(Decoder *decoder) {
    while (decoder->count) clear_leaf(&decoder->leaves[--decoder->count]);
    PyMem_Free(decoder->leaves);
    Py_XDECREF(decoder->read);
    Py_XDECREF(decoder->inflate);
    Py_XDECREF(decoder->crc);
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)decoder);
    PyObject_Free(decoder);
    Py_DECREF(type);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *list, *read, *inflate, *crc;
    Py_buffer chunks;
    Py_ssize_t rows, read_bytes, large_bytes;
    if (!PyArg_ParseTuple(args, "O!y*nnnOOO", &PyList_Type, &list, &chunks, &rows, &read_bytes, &large_bytes, &read, &inflate, &crc))
        return NULL;
    Py_ssize_t count = PyList_Size(list);
    Decoder *decoder = (Decoder *)PyType_GenericAlloc(type, 0);
    int ok = decoder && count && chunks.len == count * (Py_ssize_t)sizeof(Chunk);
    if (ok && !(decoder->leaves = PyMem_Calloc(count, sizeof(Leaf)))) ok = 0, PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && i < count; decoder->count = ++i)
        ok = start_leaf(&decoder->leaves[i], PyList_GetItem(list, i), (const Chunk *)chunks.buf + i);
    PyBuffer_Release(&chunks);
    if (!ok) {
        Py_XDECREF((PyObject *)decoder);
        return finish("the columns and their chunks do not agree", NULL, 0);
    }
    decoder->read = Py_NewRef(read), decoder->inflate = Py_NewRef(inflate), decoder->crc = Py_NewRef(crc);
    decoder->rows = rows, decoder->read_bytes = read_bytes, decoder->large_bytes = large_bytes;
    return (PyObject *)decoder;
}

static PyMethodDef methods[] = {
    {"records", (PyCFunction)records, METH_VARARGS, NULL},
    {"arrays", (PyCFunction)arrays, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0, NULL}};

PyType_Spec decoder_spec = {.name = "_native.Decoder", .basicsize = sizeof(Decoder), .flags = Py_TPFLAGS_DEFAULT, .slots = slots};
