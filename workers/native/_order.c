/* The global order, and the fitting of documents. `shmloader/order/indices.py` and `binpacking.py`
 * define them, and say how they work. */
#include "_native.h"

enum { TILE = 256, LEAST_BITS = 6, SMALL_BITS = 16, ROUNDS = 6, SMALL_ROUNDS = 12 };
enum { GUIDE_BITS = 10, GUIDES = 1 << GUIDE_BITS };

INLINE uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL;
    return x ^ x >> 31;
}

/* Values that are being enciphered, each with its place in the result and the bits that its size takes. */
typedef struct {
    int count;
    int64_t places[TILE];
    uint64_t values[TILE], sizes[TILE], bits[TILE], keys[TILE];
} Tile;

/* One value's rounds wait for each other, so each round is done for all the values in turn. */
INLINE void encipher_each(Tile *tile) {
    uint64_t lows[TILE], highs[TILE], low_masks[TILE], high_masks[TILE], has_small = 0;
    for (int i = 0; i < tile->count; i++) {
        uint64_t bits = tile->bits[i], low_bits = bits / 2;
        low_masks[i] = ~(~0ULL << low_bits), high_masks[i] = ~(~0ULL << (bits - low_bits));
        lows[i] = tile->values[i] & low_masks[i], highs[i] = tile->values[i] >> low_bits;
        has_small |= bits <= SMALL_BITS;
    }
    for (uint64_t round = 0; round < (has_small ? SMALL_ROUNDS : ROUNDS); round++) {
        uint64_t *restrict to = round % 2 ? lows : highs, *restrict from = round % 2 ? highs : lows;
        const uint64_t *masks = round % 2 ? low_masks : high_masks;
        if (round < ROUNDS)
            for (int i = 0; i < tile->count; i++) to[i] = (to[i] + (mix(tile->keys[i] + (round << 32 | from[i])) >> 32)) & masks[i];
        else
            for (int i = 0; i < tile->count; i++)
                if (tile->bits[i] <= SMALL_BITS) to[i] = (to[i] + (mix(tile->keys[i] + (round << 32 | from[i])) >> 32)) & masks[i];
    }
    for (int i = 0; i < tile->count; i++) tile->values[i] = highs[i] << tile->bits[i] / 2 | lows[i];
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void encipher_with_vectors(Tile *tile) { encipher_each(tile); }
#endif

static void encipher(Tile *tile) {
#ifdef __x86_64__
    if (has_vectors) return encipher_with_vectors(tile);
#endif
    encipher_each(tile);
}

PyObject *permute(PyObject *module, PyObject *args) {
    Py_buffer b[4];
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &b[0], &b[1], &b[2], &b[3])) return NULL;
    const uint64_t *ordinals = b[0].buf, *sizes = b[1].buf, *keys = b[2].buf;
    uint64_t *out = b[3].buf;
    int64_t count = b[0].len / 8, step = b[1].len != 8;
    if (b[3].len != b[0].len || b[2].len != b[1].len || (step && b[1].len != b[0].len))
        return finish("arrays of unequal length", b, 4);
    for (int64_t i = 0; i < b[1].len / 8; i++)
        if ((int64_t)sizes[i] < 1) return finish("a size that is not positive", b, 4);
    /* Values that land outside go round again with the next ones, so that no branch waits for a result. */
    Tile tile = {0};
    uint64_t size = 0, bits = 0, turn_start = 0, key = 0;
    for (int64_t at = 0; at < count || tile.count;) {
        int filled = tile.count;
        for (; filled < TILE && at < count; at++) {
            if (step || ordinals[at] - turn_start >= size) {
                size = sizes[at * step], turn_start = ordinals[at] / size * size;
                bits = 64 - __builtin_clzll((size - 1) | 1 << (LEAST_BITS - 1));
                key = mix(keys[at * step] + ordinals[at] / size * 0x9E3779B97F4A7C15ULL);
            }
            int i = filled++;
            tile.places[i] = at, tile.values[i] = ordinals[at] - turn_start, tile.sizes[i] = size;
            tile.bits[i] = bits, tile.keys[i] = key;
        }
        tile.count = filled;
        encipher(&tile);
        int outside = 0;
        for (int i = 0; i < filled; i++) {
            out[tile.places[outside] = tile.places[i]] = tile.values[outside] = tile.values[i];
            tile.sizes[outside] = tile.sizes[i], tile.bits[outside] = tile.bits[i], tile.keys[outside] = tile.keys[i];
            outside += tile.values[i] >= tile.sizes[i];
        }
        tile.count = outside;
    }
    return finish(NULL, b, 4);
}

/* The place of the last of some sorted starts that is not above `value`, or else 0. */
INLINE int64_t last_within(const int64_t *starts, int64_t count, int64_t value) {
    int64_t low = 0;
    for (; count > 1; count -= count / 2) low += -(int64_t)(starts[low + count / 2] <= value) & count / 2;
    return low;
}

PyObject *find_spans(PyObject *module, PyObject *args) {
    Py_buffer b[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", &b[0], &b[1], &b[2])) return NULL;
    const int64_t *starts = b[0].buf, *values = b[1].buf;
    int64_t *out = b[2].buf;
    if (b[0].len < 8 || b[1].len != b[2].len) return finish("arrays of unequal length", b, 3);
    /* For many values, a table says where to start looking for each, by its high bits. */
    int64_t spans = b[0].len / 8, total = b[1].len / 8, width = spans, guide[GUIDES + 1];
    int shift = starts[spans - 1] < GUIDES ? 0 : 64 - GUIDE_BITS - __builtin_clzll(starts[spans - 1]);
    int is_guided = total >= 4 * GUIDES && starts[0] >= 0;
    for (int64_t i = 0, widest = 1; is_guided && i <= GUIDES; i++) {
        guide[i] = i < GUIDES ? last_within(starts, spans, i << shift) : spans - 1;
        if (i && guide[i] - guide[i - 1] + 1 > widest) widest = guide[i] - guide[i - 1] + 1;
        if (i == GUIDES) width = widest;
    }
    for (int64_t i = 0; i < total; i++) {
        int64_t first = is_guided ? least(guide[values[i] < 0 ? 0 : least(values[i] >> shift, GUIDES - 1)], spans - width) : 0;
        out[i] = first + last_within(starts + first, width, values[i]);
    }
    return finish(NULL, b, 3);
}

/* The place of the first of some sorted keys that is not below `key`. */
INLINE int64_t first_from(const uint64_t *keys, int64_t count, uint64_t key) {
    int64_t low = 0;
    for (; count > 1; count -= count / 2)
        low += -(int64_t)(keys[low + count / 2 - 1] < key) & count / 2;
    return low + (count && keys[low] < key);
}

PyObject *best_rows(PyObject *module, PyObject *args) {
    Py_buffer b[3];
    long long length;
    if (!PyArg_ParseTuple(args, "y*Lw*w*", &b[0], &length, &b[1], &b[2])) return NULL;
    const int64_t *sizes = b[0].buf;
    int64_t *out = b[2].buf, count = b[0].len / 8, open = 0, begun = 0;
    /* The rows that have room, sorted: each one's room, and in the low half its number. */
    uint64_t *rooms = b[1].buf;
    if (b[1].len != b[0].len || b[2].len != b[0].len) return finish("arrays of unequal length", b, 3);
    if (length > INT32_MAX || count > INT32_MAX) return finish("too many tokens", b, 3);
    for (int64_t i = 0; i < count; i++) {
        if (sizes[i] < 1 || sizes[i] > length) return finish("a size that fits no row", b, 3);
        uint64_t size = (uint64_t)sizes[i] << 32;
        int64_t from = first_from(rooms, open, size);
        if (from == open) rooms[open++] = (uint64_t)length << 32 | begun++;
        uint64_t left = rooms[from] - size;
        out[i] = left & UINT32_MAX;
        if (left >> 32) {
            int64_t to = first_from(rooms, from, left);
            memmove(rooms + to + 1, rooms + to, 8 * (from - to));
            rooms[to] = left;
        } else
            memmove(rooms + from, rooms + from + 1, 8 * (--open - from));
    }
    return finish(NULL, b, 3);
}
