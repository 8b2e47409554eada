/* What the files of the optional extension share. Every function checks its addresses against its
 * buffers. */
#define PY_SSIZE_T_CLEAN
/* The stable ABI, so that one build serves Python 3.11 and all later ones. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Only for little-endian machines; NumPy and pyarrow will do the work."
#endif

enum { LINE = 64 };

#define INLINE static inline __attribute__((always_inline))

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Whether `count` items of `size` bytes from `offset` lie within `limit` bytes. */
INLINE int within(int64_t offset, int64_t count, int64_t size, int64_t limit) {
    int64_t bytes;
    return offset >= 0 && count >= 0 && size >= 0 && offset <= limit &&
           !__builtin_mul_overflow(count, size, &bytes) && bytes <= limit - offset;
}

/* How many of a bitmap's first `count` bits are set. */
INLINE int64_t count_bits(const uint8_t *bitmap, int64_t count) {
    int64_t set = 0, at = 0;
    for (uint64_t word; at + 64 <= count; at += 64) memcpy(&word, bitmap + at / 8, 8), set += __builtin_popcountll(word);
    for (; at < count; at++) set += bitmap[at / 8] >> at % 8 & 1;
    return set;
}

/* Release the buffers, then return None, or raise ValueError with `fault` if there is one. */
PyObject *finish(const char *fault, Py_buffer *buffers, int count);

/* The first of some ranges of `size` bytes that touches a line with a wrong checksum, or -1. See `_checks.c`. */
extern int64_t (*first_damaged)(const char *memory, const uint32_t *sums, const int64_t *starts, int64_t count, int64_t size);

INLINE int intact(const char *memory, const uint32_t *sums, int64_t at, int64_t size) {
    return !size || first_damaged(memory, sums, &at, 1, size) < 0;
}

void choose_checks(void);
void prepare_spreading(void);

/* Whether the processor has AVX2, and may use it. */
extern int has_vectors;

/* Values of `width` bytes a row, and their place in a record. */
typedef struct {
    int64_t offset, width;
    const char *values;
} Column;

/* Returns 0, with an exception, only for lack of memory. */
int write_records(char *out, int64_t record, int64_t rows, const Column *columns, int64_t count);

extern PyType_Spec decoder_spec;

PyObject *sum_lines(PyObject *module, PyObject *args);
PyObject *permute(PyObject *module, PyObject *args);
PyObject *best_rows(PyObject *module, PyObject *args);
PyObject *find_spans(PyObject *module, PyObject *args);
PyObject *take_runs(PyObject *module, PyObject *args);
PyObject *shuffle(PyObject *module, PyObject *args);
PyObject *place_runs(PyObject *module, PyObject *args);
PyObject *read_runs(PyObject *module, PyObject *args);
PyObject *interleave(PyObject *module, PyObject *args);
PyObject *gather(PyObject *module, PyObject *args);
PyObject *copy_runs(PyObject *module, PyObject *args);
PyObject *label_runs(PyObject *module, PyObject *args);
PyObject *find_byte(PyObject *module, PyObject *args);
PyObject *join_texts(PyObject *module, PyObject *args);
PyObject *scan_runs(PyObject *module, PyObject *args);
PyObject *count_texts(PyObject *module, PyObject *args);
PyObject *list_chunks(PyObject *module, PyObject *args);
PyObject *parse_struct(PyObject *module, PyObject *args);
PyObject *weigh(PyObject *module, PyObject *args);
PyObject *resample(PyObject *module, PyObject *args);
PyObject *crop_scan(PyObject *module, PyObject *args);
