/* Parquet's hybrid of run lengths and bit packing, which holds both levels and dictionary indexes. */
#include "_parquet.h"

INLINE int read_header(Runs *runs, uint64_t *header) {
    *header = 0;
    for (int shift = 0; runs->at < runs->end && shift <= 28; shift += 7) {
        *header |= (uint64_t)(*runs->at & 127) << shift;
        if (*runs->at++ < 128) return 1;
    }
    return 0;
}

INLINE int next_run(Runs *runs, Run *run) {
    uint64_t header;
    if (!read_header(runs, &header)) return 0;
    int64_t count = header & 1 ? (header >> 1) * 8 : header >> 1, room = runs->end - runs->at;
    run->count = count < runs->left ? count : runs->left;
    run->packed = header & 1 ? runs->at : NULL;
    run->value = 0;
    int64_t size = header & 1 ? count / 8 * runs->bits : (runs->bits + 7) / 8;
    if (!count || count > INT32_MAX || size > room) return 0;
    if (!run->packed)
        for (int i = 0; i < size; i++) run->value |= (uint32_t)runs->at[i] << 8 * i;
    runs->at += size, runs->left -= run->count;
    return 1;
}

/* Reads no byte beyond the value's own, unlike the fast loop below. */
INLINE uint32_t packed_value(const uint8_t *packed, int64_t index, int bits) {
    uint64_t word = 0, first = index * bits;
    for (uint64_t byte = first / 8; byte < (first + bits + 7) / 8; byte++)
        word |= (uint64_t)packed[byte] << 8 * (byte - first / 8);
    return word >> first % 8 & ((1ULL << bits) - 1);
}

/* With `bits` and `size` constant, each group of eight unrolls to shifts by constants. */
INLINE int look_up_groups(const uint8_t *packed, int64_t groups, const int bits, const int size,
                          const char *dictionary, uint32_t entries, char *out) {
    for (; groups--; packed += bits, out += 8 * size) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            uint64_t word;
            memcpy(&word, packed + i * bits / 8, 8);
            uint32_t index = word >> i * bits % 8 & ((1ULL << bits) - 1);
            if (__builtin_expect(index >= entries, 0)) return 0;
            memcpy(out + i * size, dictionary + (size_t)index * size, size);
        }
    }
    return 1;
}

#define CASE(n) case n: ok = look_up_groups(packed, groups, n, size, dictionary, entries, to); break;
#define FOUR_CASES(n) CASE(n) CASE(n + 1) CASE(n + 2) CASE(n + 3)

INLINE int look_up_singly(const uint8_t *packed, int64_t first, int64_t end, int bits, const int size,
                          const char *dictionary, uint32_t entries, char *out) {
    for (int64_t i = first; i < end; i++, out += size) {
        uint32_t index = packed_value(packed, i, bits);
        if (index >= entries) return 0;
        memcpy(out, dictionary + (size_t)index * size, size);
    }
    return 1;
}

INLINE int look_up_runs(Indexes *indexes, int64_t left, const char *dictionary, uint32_t entries, const int size, char *out) {
    Run *run = &indexes->run;
    for (int64_t count; left; left -= count, indexes->done += count, out += count * size) {
        if (indexes->done == run->count && (indexes->done = 0, !next_run(&indexes->runs, run))) return 0;
        count = least(left, run->count - indexes->done);
        if (!run->packed) {
            if (run->value >= entries) return 0;
            char item[8];
            memcpy(item, dictionary + (size_t)run->value * size, size);
            for (int64_t i = 0; i < count; i++) memcpy(out + i * size, item, size);
            continue;
        }
        int bits = indexes->runs.bits, ok = 1;
        int64_t first = indexes->done, end = first + count, head = least(count, -first & 7);
        const uint8_t *packed = run->packed + (first + head) / 8 * bits;
        /* The fast loop reads up to eight bytes past a group, so it stops short of the end. */
        int64_t groups = (count - head) / 8;
        while (groups && groups * bits + 8 > indexes->runs.end - packed) groups--;
        char *to = out + head * size;
        switch (size && size < 4 ? -1 : bits) {
            FOUR_CASES(1) FOUR_CASES(5) FOUR_CASES(9) FOUR_CASES(13) FOUR_CASES(17)
            default: ok = look_up_groups(packed, groups, bits, size, dictionary, entries, to);
        }
        if (!ok || !look_up_singly(run->packed, first, first + head, bits, size, dictionary, entries, out) ||
            !look_up_singly(run->packed, first + head + 8 * groups, end, bits, size, dictionary, entries, to + 8 * groups * size))
            return 0;
    }
    return 1;
}

int look_up(Indexes *indexes, int64_t count, const char *dictionary, uint32_t entries, int size, char *out) {
    switch (size) {
        case 0: return look_up_runs(indexes, count, dictionary, entries, 0, out);
        case 1: return look_up_runs(indexes, count, dictionary, entries, 1, out);
        case 2: return look_up_runs(indexes, count, dictionary, entries, 2, out);
        case 4: return look_up_runs(indexes, count, dictionary, entries, 4, out);
        default: return look_up_runs(indexes, count, dictionary, entries, 8, out);
    }
}

/* See `scan_runs` in `pages.py`. Unlike `next_run`, it lets the last group of eight lack its padding. */
static int scan(Runs runs, uint32_t wanted, uint32_t *largest, int64_t *found, uint8_t *out) {
    const int bits = runs.bits;
    for (uint64_t header; runs.left > 0;) {
        if (!read_header(&runs, &header)) return 0;
        int64_t claimed = header & 1 ? (header >> 1) * 8 : header >> 1, count = least(claimed, runs.left), room = runs.end - runs.at;
        if (!claimed || claimed > INT32_MAX) return 0;
        int64_t size = ((header & 1 ? count : 1) * bits + 7) / 8, equal = 0;
        if (size > room || (header & 1 && claimed - count >= 8 && claimed / 8 * bits > room)) return 0;
        uint32_t top = 0;
        if (header & 1 && bits) {
            for (int64_t i = 0; i < count; i++) {
                uint64_t word = 0;
                int is_inside = i * bits / 8 + 8 <= room;
                if (is_inside) memcpy(&word, runs.at + i * bits / 8, 8);
                uint32_t value = is_inside ? word >> i * bits % 8 & ((1ULL << bits) - 1) : packed_value(runs.at, i, bits);
                top = value > top ? value : top, equal += value == wanted;
                if (out) out[i] = value;
            }
        } else {
            memcpy(&top, runs.at, size);
            equal = top == wanted ? count : 0;
            if (out) memset(out, top, count);
        }
        *largest = top > *largest ? top : *largest, *found += equal;
        runs.at += size, runs.left -= count, out = out ? out + count : NULL;
    }
    return 1;
}

PyObject *scan_runs(PyObject *module, PyObject *args) {
    Py_buffer data, out;
    int bits;
    Py_ssize_t count;
    uint32_t wanted, largest = 0;
    int64_t found = 0;
    if (!PyArg_ParseTuple(args, "y*inIw*", &data, &bits, &count, &wanted, &out)) return NULL;
    const uint8_t *at = data.buf;
    int ok = (unsigned)bits <= 32 && (!out.len || out.len == count) &&
             scan((Runs){at, at + data.len, bits, count}, wanted, &largest, &found, out.len ? out.buf : NULL);
    PyBuffer_Release(&data), PyBuffer_Release(&out);
    return ok ? Py_BuildValue("IL", largest, (long long)found) : finish("the runs end too soon", NULL, 0);
}

/* How many plain byte arrays, each after its length, fill a page's values exactly; or -1. */
PyObject *count_texts(PyObject *module, PyObject *args) {
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    int64_t at = 0, count = 0, end = data.len;
    for (uint32_t size; at + 4 <= end; at += 4 + (int64_t)size, count++) memcpy(&size, (const uint8_t *)data.buf + at, 4);
    PyBuffer_Release(&data);
    return PyLong_FromLongLong(at == end ? count : -1);
}

int all_equal(Runs runs, uint32_t value) {
    for (Run run; runs.left;) {
        if (!next_run(&runs, &run) || (!run.packed && run.value != value)) return 0;
        for (int64_t i = 0; run.packed && i < run.count; i++)
            if (packed_value(run.packed, i, runs.bits) != value) return 0;
    }
    return runs.at == runs.end;
}

int64_t find_zeros(Runs runs, int32_t *places, int64_t room) {
    int64_t found = 0, first = 0;
    for (Run run; runs.left; first += run.count) {
        if (!next_run(&runs, &run) || run.value > 1) return -1;
        for (int64_t i = 0; i < run.count && !run.value; i++) {
            if (run.packed && run.packed[i / 8] >> i % 8 & 1) continue;
            if (found == room) return -1;
            places[found++] = first + i;
        }
    }
    return runs.at == runs.end ? found : -1;
}

int expand_levels(Runs runs, uint8_t *levels) {
    for (Run run; runs.left; levels += run.count) {
        if (!next_run(&runs, &run)) return 0;
        if (!run.packed) memset(levels, run.value, run.count);
        /* Levels have one bit or two, so none lies across bytes. */
        else for (int64_t i = 0; i < run.count; i++) levels[i] = run.packed[i * runs.bits / 8] >> i * runs.bits % 8 & (2 * runs.bits - 1);
    }
    return runs.at == runs.end;
}

/* Sets `count` bits from bit `at` on. No bit from there on may be set yet. */
INLINE void append_bits(uint8_t *bitmap, int64_t at, const uint8_t *bits, int64_t count) {
    for (int64_t done = 0; done < count; done += 56) {
        int64_t n = count - done < 56 ? count - done : 56;
        uint64_t word = bits ? 0 : ~0ULL;
        if (bits && count - done >= 64) memcpy(&word, bits + done / 8, 8);
        else if (bits) for (int i = 0; 8 * i < n; i++) word |= (uint64_t)bits[done / 8 + i] << 8 * i;
        uint8_t *to = bitmap + (at + done) / 8;
        word = (word & ((1ULL << n) - 1)) << at % 8 | *to;
        memcpy(to, &word, 8);
    }
}

int mark_defined(Runs runs, uint8_t *bitmap) {
    int64_t first = 0;
    for (Run run; runs.left; first += run.count) {
        if (!next_run(&runs, &run) || run.value > 1) return 0;
        if (run.packed || run.value) append_bits(bitmap, first, run.packed, run.count);
    }
    return runs.at == runs.end;
}
