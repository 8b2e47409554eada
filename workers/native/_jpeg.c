/* Copies a rectangle of units out of a baseline JPEG's scan, without decoding their values.
 * `collate/pillow.py` explains the format, and why this is worth doing. */
#include "_native.h"

enum {
    PEEK = 11,        /* The bits that one look-up sees. */
    LONGEST = 16,     /* The longest Huffman code. */
    VALUES = 64,      /* The coefficients of a tile. */
    ENDED = 128,      /* Added to the count of coefficients by the code that ends a tile. */
    MOST_TILES = 10,  /* In one unit. */
    TABLES = 8,       /* Four for means, then four for the other coefficients. */
    TABLE_BYTES = LONGEST + 256,
    PADDING = 512,    /* More than one tile can take, so that the end is checked once a tile. */
    RESTART = 0xD0,
    END = 0xD9,
};

/* One or more codes with their values: their bits, the coefficients that they stand for, and that
 * number again with ENDED if they end the tile. A single code also has its length and symbol. */
typedef struct { uint8_t bits, values, advance, length; } Step;

typedef struct {
    const uint8_t *counts;  /* Codes of each length, followed by their symbols. */
    Step one[1 << PEEK], many[1 << PEEK];
} Table;

typedef struct { const uint8_t *next; uint64_t bits; int count; } Reader;
typedef struct { uint8_t *next; uint64_t bits; int count; } Writer;
typedef struct { int64_t across, left, top, right, bottom, interval; } Shape;

INLINE uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    return memcpy(&word, at, 8), __builtin_bswap64(word);
}

INLINE void refill(Reader *r) {
    r->bits |= word_at(r->next) >> r->count;
    r->next += (63 - r->count) >> 3;
    r->count |= 56;
}

INLINE void drop(Reader *r, int bits) { r->bits <<= bits, r->count -= bits; }

INLINE int64_t position(const Reader *r, const uint8_t *start) {
    return (r->next - start) * 8 - r->count;
}

/* Append the highest `count` of `bits`, from 1 to 56 of them. */
INLINE void put(Writer *w, uint64_t bits, int count) {
    w->bits |= (bits & ~(~0ULL >> count)) >> w->count;
    uint64_t word = __builtin_bswap64(w->bits);
    memcpy(w->next, &word, 8);
    w->count += count;
    w->next += w->count >> 3, w->bits <<= w->count & ~7, w->count &= 7;
}

INLINE Step step_of(int length, int symbol) {
    int zeros = symbol >> 4, size = symbol & 15, ends = !size && zeros != 15;
    return (Step){length + size, ends ? 0 : zeros + 1, ends ? ENDED : zeros + 1, length};
}

/* The first code of `bits`. Its length is 0 if there is none. */
INLINE Step first_step(const Table *table, uint64_t bits) {
    Step step = table->one[bits >> (64 - PEEK)];
    if (__builtin_expect(step.length, 1)) return step;
    for (uint32_t length = 1, first = 0, passed = 0; length <= LONGEST; length++) {
        uint32_t count = table->counts[length - 1], number = (bits >> (64 - length)) - first;
        if (number < count) return step_of(length, table->counts[LONGEST + passed + number]);
        first = (first + count) << 1, passed += count;
    }
    return step;
}

/* Fill the entries whose first bits are the codes of `before`. Short codes come first in `one`. */
static void fill_many(const Table *table, Step *entries, Step before) {
    int count = 1 << (PEEK - before.bits), i = 0;
    while (i < count && before.advance < VALUES) {
        Step step = table->one[i << before.bits];
        if (!step.length || before.bits + step.length > PEEK) break;
        Step all = {before.bits + step.bits, before.values + step.values,
                    before.advance + step.advance, 0};
        int stop = i + (count >> step.length);
        if (all.bits < PEEK) {
            int share = 1 << (PEEK - all.bits);
            fill_many(table, entries + i, all);
            for (i += share; i < stop; i++) entries[i] = entries[i - share];
        }
        while (i < stop) entries[i++] = all;
    }
    if (!before.bits) before.values = VALUES;
    while (i < count) entries[i++] = before;
}

static int fill_table(Table *table, const uint8_t *counts, int is_for_means) {
    int room = 1, symbols = 0, filled = 0;
    table->counts = counts;
    for (int length = 1; length <= LONGEST; length++) {
        if ((room = room * 2 - counts[length - 1]) < 1) return 0;
        for (int n = 0; n < counts[length - 1]; n++, symbols++) {
            if (symbols == 256 || (is_for_means && counts[LONGEST + symbols] > 11)) return 0;
            Step step = step_of(length, counts[LONGEST + symbols]);
            for (int i = 0; i < (1 << PEEK) >> length; i++) table->one[filled++] = step;
        }
    }
    memset(table->one + filled, 0, ((1 << PEEK) - filled) * sizeof(Step));
    if (!is_for_means) fill_many(table, table->many, (Step){0});
    return 1;
}

/* Pass over a tile's coefficients after its mean. Several codes go at once, unless they would
 * reach the last coefficient, after which the next tile starts with no code to say so. */
INLINE int pass_tile(Reader *r, const Table *table) {
    int seen = 1;
    do {
        /* Enough bits are always left for a look-up, which so need not wait for the refill. */
        Step step = table->many[r->bits >> (64 - PEEK)];
        refill(r);
        if (__builtin_expect(seen + step.values >= VALUES, 0))
            if (!(step = first_step(table, r->bits)).length) return 0;
        drop(r, step.bits);
        seen += step.advance;
    } while (seen < VALUES);
    return seen == VALUES || seen >= ENDED;
}

/* Copy the scan's bytes up to its next marker, less the zero that follows each 0xFF. Returns that
 * marker, or 0 if the data ends first. */
static int unstuff(const uint8_t **from, const uint8_t *end, uint8_t *out, int64_t *size) {
    for (*size = 0;;) {
        const uint8_t *mark = memchr(*from, 0xFF, end - *from);
        if (!mark || mark + 1 == end) return 0;
        memcpy(out + *size, *from, mark + 1 - *from);
        *size += mark + 1 - *from, *from = mark + 2;
        if (mark[1]) return memset(out + --*size, 0, PADDING), mark[1];
    }
}

static void stuff(const uint8_t *from, const uint8_t *end, uint8_t *to) {
    for (const uint8_t *mark; (mark = memchr(from, 0xFF, end - from)); from = mark + 1) {
        memcpy(to, from, mark + 1 - from);
        to += mark + 1 - from, *to++ = 0;
    }
    memcpy(to, from, end - from);
}

static int64_t stuffed_size(const uint8_t *from, const uint8_t *end) {
    int64_t size = end - from;
    for (; from < end; from++) size += *from == 0xFF;
    return size;
}

/* Write a mean's difference with the table that has each size as a code of four bits. */
INLINE void put_mean(Writer *w, int difference) {
    int size = difference ? 32 - __builtin_clz(abs(difference)) : 0;
    uint64_t value = (difference - (difference < 0)) & ((1 << size) - 1);
    put(w, ((uint64_t)size << size | value) << (60 - size), 4 + size);
}

/* Returns the end of what it wrote, or NULL at anything irregular, which is left to libjpeg. */
static uint8_t *copy_units(const uint8_t *from, const uint8_t *end, const Table *tables,
                           const uint8_t *tiles, int count, Shape s, uint8_t *plain, uint8_t *out) {
    int means[4] = {0}, written[4] = {0}, restarts = 0;
    int64_t size, units = 0;
    int marker = unstuff(&from, end, plain, &size);
    Reader r = {plain, 0, 0};
    Writer w = {out, 0, 0};
    if (!marker) return NULL;
    for (int64_t y = 0; y < s.bottom; y++) {
        for (int64_t x = 0; x < s.across; x++, units++) {
            if (s.interval && units == s.interval) {
                if (marker != RESTART + restarts++ % 8 || (position(&r, plain) + 7) / 8 != size ||
                    !(marker = unstuff(&from, end, plain, &size)))
                    return NULL;
                r = (Reader){plain, 0, 0}, units = 0, memset(means, 0, sizeof means);
            }
            int is_kept = y >= s.top && x >= s.left && x < s.right;
            for (const uint8_t *tile = tiles; tile < tiles + 3 * count; tile += 3) {
                refill(&r);
                Step step = first_step(&tables[tile[1]], r.bits);
                int bits = step.bits - step.length, *mean = &means[tile[0]];
                int value = r.bits << step.length >> 1 >> (63 - bits);
                *mean += value - (value * 2 < 1 << bits) * ((1 << bits) - 1);
                drop(&r, step.bits);
                int64_t at = position(&r, plain);
                if (!step.length || abs(*mean) > 2047 || !pass_tile(&r, &tables[tile[2]]))
                    return NULL;
                int64_t stop = position(&r, plain);
                if (stop > size * 8) return NULL;
                if (!is_kept) continue;
                if (abs(*mean - written[tile[0]]) > 2047) return NULL;
                put_mean(&w, *mean - written[tile[0]]);
                written[tile[0]] = *mean;
                for (; at < stop; at += 56)
                    put(&w, word_at(plain + (at >> 3)) << (at & 7), stop - at < 56 ? stop - at : 56);
            }
        }
    }
    /* A file that was cut must fail whichever part of it is wanted. */
    while (s.interval && marker == RESTART + restarts++ % 8)
        marker = unstuff(&from, end, plain, &size);
    put(&w, ~0ULL, 7);
    return marker == END ? w.next : NULL;
}

PyObject *crop_scan(PyObject *module, PyObject *args) {
    Py_buffer b[3];
    Shape s;
    if (!PyArg_ParseTuple(args, "y*y*y*L(LLLL)L", &b[0], &b[1], &b[2], &s.across, &s.left, &s.top,
                          &s.right, &s.bottom, &s.interval))
        return NULL;
    const uint8_t *scan = b[0].buf, *counts = b[1].buf, *tiles = b[2].buf;
    int64_t count = b[2].len / 3, used = 0;
    int is_valid = b[1].len == TABLES * TABLE_BYTES && count <= MOST_TILES && s.across < 1 << 16 &&
                   s.bottom < 1 << 16 && 0 <= s.left && s.left < s.right && s.right <= s.across &&
                   0 <= s.top && s.top < s.bottom;
    for (const uint8_t *tile = tiles; is_valid && tile < tiles + 3 * count; tile += 3)
        if ((is_valid = tile[0] < 4 && tile[1] < 4 && tile[2] >= 4 && tile[2] < TABLES))
            used |= 1 << tile[1] | 1 << tile[2];
    if (!is_valid) return finish("not a rectangle of a scan", b, 3);

    /* A mean that is written anew takes at most 15 bits. */
    int64_t most = b[0].len + 2 * count * (s.right - s.left) * (s.bottom - s.top) + 16;
    Table *tables = PyMem_Malloc(TABLES * sizeof(Table) + b[0].len + PADDING + most);
    if (!tables) return PyErr_NoMemory(), finish("no memory", b, 3);
    uint8_t *plain = (uint8_t *)(tables + TABLES), *kept = plain + b[0].len + PADDING, *end = NULL;
    for (int i = 0; i < TABLES; i++)
        if (used >> i & 1) is_valid &= fill_table(&tables[i], counts + i * TABLE_BYTES, i < 4);
    if (is_valid) end = copy_units(scan, scan + b[0].len, tables, tiles, count, s, plain, kept);
    PyObject *result = end ? PyBytes_FromStringAndSize(NULL, stuffed_size(kept, end)) : Py_NewRef(Py_None);
    if (end && result) stuff(kept, end, (uint8_t *)PyBytes_AsString(result));
    PyMem_Free(tables);
    for (int i = 0; i < 3; i++) PyBuffer_Release(&b[i]);
    return result;
}
