/* Finds, checks and unpacks the pages of a column chunk. No page may pass here that pyarrow would
 * refuse, or what is masked would depend on which of the two reads it. */
#include "_parquet.h"

#include <math.h>

enum { DATA, DICTIONARY = 2, DATA_V2 };
enum { PLAIN, PLAIN_DICTIONARY = 2, RLE, RLE_DICTIONARY = 8 };
enum { HEADER_BYTES = 1 << 10, MOST_HEADER_BYTES = 16 << 20, MOST_PAGE_BYTES = 256 << 20, SHARED_READ_BYTES = 1 << 20 };

/* `details` are the fields of its kind, of which the first counts its values. */
typedef struct {
    int64_t kind, size, stored_size;
    Fields details;
} Header;

static void release(Held *held) {
    Py_XDECREF(held->view);
    *held = (Held){0};
}

/* Takes over a new reference to something with bytes, or a failure to make one. */
static int hold(Held *held, PyObject *owner) {
    PyObject *view = owner ? PyMemoryView_FromObject(owner) : NULL;
    Py_XDECREF(owner);
    release(held);
    held->view = view;
    Py_buffer buffer;
    if (!view || PyObject_GetBuffer(view, &buffer, PyBUF_FULL_RO)) return 0;
    /* The view keeps these bytes where they are. */
    *held = (Held){view, buffer.buf, buffer.buf, buffer.len};
    int is_plain = buffer.ndim == 1 && buffer.itemsize == 1 && PyBuffer_IsContiguous(&buffer, 'C');
    PyBuffer_Release(&buffer);
    return is_plain;
}

static void share(Held *held, Held part) {
    Py_XINCREF(part.view);
    release(held);
    *held = part;
}

/* Takes the first bytes off `rest`. */
static Held cut_off(Held *rest, int64_t size) {
    rest->at += size, rest->size -= size;
    return (Held){rest->view, rest->base, rest->at - size, size};
}

PyObject *view_of(Held held) {
    Py_ssize_t start = held.at - held.base;
    return PySequence_GetSlice(held.view, start, start + held.size);
}

/* Makes `stored` hold so many bytes, or all that are left. */
static int read_ahead(Decoder *decoder, Leaf *leaf, int64_t count) {
    Chunk *chunk = &leaf->chunk;
    if (leaf->stored.size >= least(count, chunk->size)) return 1;
    int64_t own = least(count > decoder->large_bytes || count > decoder->read_bytes ? count : decoder->read_bytes, chunk->size);
    /* To read a header's few bytes again costs less than to copy the page that follows them. */
    int64_t kept = leaf->stored.size > HEADER_BYTES ? leaf->stored.size : 0, size = own;
    /* Small chunks that lie side by side are read together. */
    Leaf *last = leaf;
    while (own == chunk->size && last + 1 < decoder->leaves + decoder->count && !last[1].stored.view &&
           last[1].chunk.start == chunk->start + size && last[1].chunk.size <= least(decoder->read_bytes, SHARED_READ_BYTES - size))
        size += (++last)->chunk.size;
    Held fresh = {0};
    int ok = hold(&fresh, PyObject_CallFunction(decoder->read, "LL", (long long)(chunk->start + kept), (long long)(size - kept))) &&
             fresh.size == size - kept;
    if (ok && kept) {
        PyObject *joined = PyBytes_FromStringAndSize(NULL, size);
        if (joined) memcpy((char *)memcpy(PyBytes_AsString(joined), leaf->stored.at, kept) + kept, fresh.at, fresh.size);
        ok = hold(&fresh, joined);
    }
    for (Leaf *each = leaf; ok && each <= last; each++) share(&each->stored, cut_off(&fresh, each == leaf ? own : each->chunk.size));
    release(&fresh);
    return ok;
}

/* The next page as it is stored, with its checksum verified. Fields are numbered as in `parquet.thrift`. */
static int stored_page(Decoder *decoder, Leaf *leaf, Header *header, Held *page) {
    Fields top;
    Input in;
    /* Statistics of long values make a long header. */
    for (int64_t count = HEADER_BYTES;; count = 8 * leaf->stored.size) {
        if (!leaf->chunk.size || !read_ahead(decoder, leaf, count)) return 0;
        in = (Input){leaf->stored.at, leaf->stored.at, leaf->stored.at + least(leaf->stored.size, MOST_HEADER_BYTES)};
        if (read_fields(&in, &top)) break;
        if (leaf->stored.size >= least(MOST_HEADER_BYTES, leaf->chunk.size)) return 0;
    }
    int has_checksum = top.kinds[4] == I32;
    if (top.kinds[1] != I32 || top.kinds[2] != I32 || top.kinds[3] != I32 || top.count != 4 + has_checksum) return 0;
    int64_t kind = header->kind = top.values[1], start = in.at - in.start;
    if (kind != DATA && kind != DICTIONARY && kind != DATA_V2) return 0;
    if (!read_inner(&top, kind == DATA ? 5 : kind == DICTIONARY ? 7 : 8, in.end, &header->details)) return 0;
    for (int number = kind == DATA ? 4 : kind == DICTIONARY ? 2 : 6; number; number--)
        if (header->details.kinds[number] != I32 || header->details.values[number] < 0) return 0;
    header->size = top.values[2], header->stored_size = top.values[3];
    int64_t stop = start + header->stored_size;
    if (header->size < 0 || header->size > MOST_PAGE_BYTES || stop < start || stop > least(leaf->chunk.size, MOST_PAGE_BYTES))
        return 0;
    /* The next header comes with this page. */
    if (leaf->stored.size < stop && !read_ahead(decoder, leaf, stop + HEADER_BYTES)) return 0;
    cut_off(&leaf->stored, start);
    share(page, cut_off(&leaf->stored, header->stored_size));
    leaf->chunk.start += stop, leaf->chunk.size -= stop;
    if (!has_checksum) return 1;
    PyObject *sum = PyObject_CallFunction(decoder->crc, "N", view_of(*page));
    int ok = sum && PyLong_AsUnsignedLong(sum) == (uint32_t)top.values[4];
    Py_XDECREF(sum);
    return ok;
}

static int inflate(Decoder *decoder, int64_t codec, Held stored, int64_t size, Held *out) {
    if (size < 0) return 0;
    if (!codec) share(out, stored);
    else if (!hold(out, PyObject_CallFunction(decoder->inflate, "LNL", (long long)codec, view_of(stored), (long long)size))) return 0;
    return out->size == size;
}

static int narrow_integers(const uint8_t *restrict from, int64_t count, char *restrict to) {
    uint64_t beyond = 0;
    for (int64_t i = 0, value; i < count; i++) {
        memcpy(&value, from + 8 * i, 8), memcpy(to + 4 * i, &(int32_t){value}, 4);
        beyond |= (uint64_t)value + 0x80000000U;
    }
    return !(beyond >> 32);
}

static int narrow_floats(const uint8_t *restrict from, int64_t count, char *restrict to) {
    int has_infinity = 0;
    double value;
    for (int64_t i = 0; i < count; i++) {
        memcpy(&value, from + 8 * i, 8);
        float rounded = value;
        memcpy(to + 4 * i, &rounded, 4), has_infinity |= fabsf(rounded) == INFINITY;
    }
    for (int64_t i = 0; has_infinity && i < count; i++)
        if (memcpy(&value, from + 8 * i, 8), isfinite(value) && isinf((float)value)) return 0;
    return 1;
}

/* So many plain values, as they are delivered. */
static int convert(const Leaf *leaf, Held stored, int64_t count, Held *out) {
    if (count * (leaf->conversion == TO_SPANS ? 4 : leaf->stored_size) > stored.size) return 0;
    if (leaf->conversion == AS_STORED) return share(out, cut_off(&stored, count * leaf->size)), 1;
    if (leaf->conversion == CALLED)
        return hold(out, PyObject_CallFunction(leaf->convert, "NL", view_of(stored), (long long)count)) && out->size == count * leaf->size;
    if (!hold(out, PyBytes_FromStringAndSize(NULL, count * leaf->size))) return 0;
    if (leaf->conversion == TO_SPANS) return find_texts((const char *)stored.at, stored.size, count, (char *)out->at);
    return (leaf->conversion == TO_INT32 ? narrow_integers : narrow_floats)(stored.at, count, (char *)out->at);
}

static int is_boolean(const Leaf *leaf) { return !leaf->stored_size && leaf->conversion == CALLED; }

/* Each entry is converted once, however many rows have it. */
static int read_dictionary(Decoder *decoder, Leaf *leaf, const Header *header, Held stored) {
    int64_t count = header->details.values[1], encoding = header->details.values[2];
    if (leaf->had_dictionary++ || is_boolean(leaf) || (encoding != PLAIN && encoding != PLAIN_DICTIONARY)) return 0;
    if (leaf->conversion != TO_SPANS && header->size != count * leaf->stored_size) return 0;
    int ok = inflate(decoder, leaf->chunk.codec, stored, header->size, &leaf->dictionary_source) &&
             convert(leaf, leaf->dictionary_source, count, &leaf->dictionary);
    if (leaf->conversion != TO_SPANS) release(&leaf->dictionary_source);
    return ok;
}

/* Takes off `body` the runs that it starts with, which follow their size. */
static int cut_runs(Held *body, Held *runs) {
    uint32_t size;
    if (body->size < 4) return 0;
    memcpy(&size, cut_off(body, 4).at, 4);
    return size <= body->size && (*runs = cut_off(body, size), 1);
}

static Runs runs_of(Held held, int bits, int64_t count) { return (Runs){held.at, held.at + held.size, bits, count}; }

static void *zeros(int64_t size) {
    void *memory = PyMem_Calloc(size, 1);
    return memory ? memory : PyErr_NoMemory();
}

/* A null or empty list has a level but no place, so `starts` move. */
static int mark_items(Leaf *leaf, const uint8_t *levels, int64_t count) {
    int64_t place = 0, row = 0;
    for (int64_t i = 0, has_items = 1; i < count; i++) {
        int starts = row < leaf->rows && leaf->starts[row] == i, is_item = levels[i] >= leaf->item_level;
        if (levels[i] > leaf->defined || (!starts && !(is_item && has_items))) return 0;
        if (starts) leaf->null_rows[row] = levels[i] + 1 < leaf->item_level, leaf->starts[row++] = place;
        leaf->bitmap[place / 8] |= (levels[i] == leaf->defined) << place % 8;
        place += has_items = is_item;
    }
    leaf->places = place;
    return 1;
}

/* Returns how many values the page stores, or -1. */
static int64_t read_levels(Decoder *decoder, Leaf *leaf, Held repetitions, Held definitions, int64_t count) {
    Runs runs = runs_of(definitions, leaf->defined > 1 ? 2 : 1, count);
    leaf->places = count;
    if (leaf->item_level) {
        int64_t room = least(count, decoder->rows + leaf->skip);
        if (!(leaf->starts = zeros(4 * room + 4))) return -1;
        if ((leaf->rows = find_zeros(runs_of(repetitions, 1, count), leaf->starts, room)) < 0) return -1;
    }
    if (!leaf->defined || all_equal(runs, leaf->defined)) return count;
    if (!(leaf->bitmap = zeros(count / 8 + 16))) return -1;
    if (leaf->item_level) {
        uint8_t *levels = zeros(count);
        int ok = levels && (leaf->null_rows = zeros(leaf->rows + 1)) && expand_levels(runs, levels) && mark_items(leaf, levels, count);
        PyMem_Free(levels);
        if (!ok) return -1;
    } else if (!mark_defined(runs, leaf->bitmap)) {
        return -1;
    }
    int64_t defined = count_bits(leaf->bitmap, leaf->places);
    if (defined == leaf->places) PyMem_Free(leaf->bitmap), leaf->bitmap = NULL;
    return defined;
}

/* Booleans are read as indexes of one bit into a dictionary of two. */
static int start_values(Leaf *leaf, int64_t encoding, int64_t count) {
    Held body = leaf->page, runs;
    if (is_boolean(leaf)) {
        if (!leaf->dictionary.view && !(hold(&leaf->dictionary, PyObject_CallFunction(leaf->convert, "y#i", "\0\1", (Py_ssize_t)2, 2)) &&
                                        leaf->dictionary.size == 2 * leaf->size))
            return 0;
        if (encoding == RLE) return cut_runs(&body, &runs) && (leaf->indexes = (Indexes){runs_of(runs, 1, count)}, 1);
        leaf->indexes = (Indexes){runs_of(body, 1, 0), {count, body.at}};
        return encoding == PLAIN && count <= 8 * body.size;
    }
    if (encoding == PLAIN) {
        /* Once they have used a dictionary, writers give it up for good. An idle reader would keep it. */
        if (leaf->indexes.runs.at && leaf->conversion != TO_SPANS) release(&leaf->dictionary);
        return convert(leaf, body, count, &leaf->plain);
    }
    if ((encoding != PLAIN_DICTIONARY && encoding != RLE_DICTIONARY) || !leaf->dictionary.view || !body.size) return 0;
    int bits = *cut_off(&body, 1).at;
    leaf->indexes = (Indexes){runs_of(body, bits, count)};
    return bits <= 32;
}

static int read_data(Decoder *decoder, Leaf *leaf, const Header *header, Held stored) {
    const int64_t *details = header->details.values, count = details[1];
    Held repetitions = {0}, definitions = {0};
    int is_v2 = header->kind == DATA_V2;
    if (count > leaf->chunk.values || count * 8 > MOST_PAGE_BYTES) return 0;
    if (is_v2) {
        int64_t levels = details[5] + details[6];
        if (levels > stored.size || (details[5] && !leaf->defined) || (details[6] && !leaf->item_level)) return 0;
        repetitions = cut_off(&stored, details[6]), definitions = cut_off(&stored, details[5]);
        int is_compressed = header->details.kinds[7] != NO || leaf->chunk.is_always_compressed;
        if (!inflate(decoder, is_compressed ? leaf->chunk.codec : 0, stored, header->size - levels, &leaf->page)) return 0;
    } else if (!inflate(decoder, leaf->chunk.codec, stored, header->size, &leaf->page) ||
               (leaf->item_level && (details[4] != RLE || !cut_runs(&leaf->page, &repetitions))) ||
               (leaf->defined && (details[3] != RLE || !cut_runs(&leaf->page, &definitions)))) {
        return 0;
    }
    int64_t defined = read_levels(decoder, leaf, repetitions, definitions, count);
    if (defined < 0 || (is_v2 && details[2] != count - defined) || !start_values(leaf, details[is_v2 ? 4 : 2], defined)) return 0;
    leaf->chunk.values -= count;
    if (leaf->page_rows.view) {
        int64_t rows;
        memcpy(&rows, cut_off(&leaf->page_rows, 8).at, 8);
        if (!count || rows != (leaf->item_level ? leaf->rows : count)) return 0;
        if (!leaf->page_rows.size) leaf->chunk.values = 0;
    }
    /* The next header would keep all this page's stored bytes alive, while the reader is idle. */
    if (decoder->read_bytes <= HEADER_BYTES && leaf->stored.size <= HEADER_BYTES) release(&leaf->stored);
    /* pyarrow writes empty pages. One that has values has lost their count. */
    return count || leaf->page.size == !leaf->plain.view;
}

static void clear_page(Leaf *leaf) {
    release(&leaf->page), release(&leaf->plain);
    PyMem_Free(leaf->bitmap), PyMem_Free(leaf->starts), PyMem_Free(leaf->null_rows);
    leaf->bitmap = leaf->null_rows = NULL, leaf->starts = NULL;
    leaf->places = leaf->done = leaf->rows = leaf->row = leaf->is_checked = 0;
}

int next_page(Decoder *decoder, Leaf *leaf) {
    Held stored = {0};
    Header header;
    int ok = leaf->chunk.values > 0;
    for (int64_t before = leaf->chunk.values; ok && leaf->chunk.values == before;) {
        clear_page(leaf);
        ok = stored_page(decoder, leaf, &header, &stored) &&
             (header.kind == DICTIONARY ? read_dictionary : read_data)(decoder, leaf, &header, stored);
    }
    release(&stored);
    return ok;
}

void clear_leaf(Leaf *leaf) {
    clear_page(leaf);
    release(&leaf->stored), release(&leaf->dictionary), release(&leaf->dictionary_source), release(&leaf->page_rows);
    Py_CLEAR(leaf->convert);
}
