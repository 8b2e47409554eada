/* What the files of the Parquet decoder share. Its input comes from files, so any bytes must give a
 * result or a refusal. A function that refuses returns 0, with or without a Python exception. */
#include "_native.h"

/* `_thrift.c` */

enum { YES = 1, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 12, FIELDS = 20 };

typedef struct {
    const uint8_t *start, *at, *end;
} Input;

/* A struct's fields by number: each one's type, or 0; its value, or for bytes their size; and where
 * it lies. `count` includes those whose numbers are too high to be kept. */
typedef struct {
    int count;
    uint8_t kinds[FIELDS];
    int64_t values[FIELDS];
    const uint8_t *places[FIELDS];
} Fields;

int read_fields(Input *in, Fields *fields);
/* The struct that is this field of another, which was read from bytes that end at `end`. */
int read_inner(const Fields *outer, int number, const uint8_t *end, Fields *fields);

/* `_levels.c`: the hybrid of run lengths and bit packing, for levels and dictionary indexes. */

typedef struct {
    const uint8_t *at, *end;
    int bits;
    int64_t left; /* values that are still wanted */
} Runs;

typedef struct {
    int64_t count;
    const uint8_t *packed; /* NULL if the run is `count` copies of `value` */
    uint32_t value;
} Run;

/* Runs that are read in parts. So many values of `run` are `done`. */
typedef struct {
    Runs runs;
    Run run;
    int64_t done;
} Indexes;

/* With a `size` of 0 it only checks the indexes. */
int look_up(Indexes *indexes, int64_t count, const char *dictionary, uint32_t entries, int size, char *out);
int all_equal(Runs runs, uint32_t value);
/* Writes at most `room` places, and returns their count or -1. */
int64_t find_zeros(Runs runs, int32_t *places, int64_t room);
int expand_levels(Runs runs, uint8_t *levels);
/* The bitmap is zeroed, and has eight bytes of room after its last bit. */
int mark_defined(Runs runs, uint8_t *bitmap);

/* `_nulls.c` and `_texts.c` */

void spread_values(const uint8_t *bitmap, int64_t rows, int64_t defined, const char *fill, int size, char *out);
int find_texts(const char *page, int64_t size, int64_t count, char *spans);

/* `_pages.c` */

/* `size` bytes from `at`, within a memoryview whose own bytes begin at `base`. */
typedef struct {
    PyObject *view;
    const uint8_t *base, *at;
    int64_t size;
} Held;

/* How stored values become delivered ones. `CALLED` leaves that to the leaf's `convert`. */
enum { AS_STORED, TO_INT32, TO_FLOAT32, TO_SPANS, CALLED };

/* A row of the table that `list_chunks` makes. See `CHUNK` in `decoder.py`. */
typedef struct {
    int64_t start, size, values, decoded_size, codec, bound_size, is_ordinary, is_always_compressed;
} Chunk;

/* A column chunk that is being read. A *place* is a value or a null: a row, or an item of a list. */
typedef struct {
    /* See `Decoding` in `decoder.py`. */
    Py_ssize_t offset, length;
    int stored_size, size, conversion, defined, item_level, has_fill;
    char fill[8];
    PyObject *convert;
    int64_t skip;
    Held page_rows; /* `view` is set only if there are any; it is the tuple that holds them */

    /* What is left of the chunk. `stored` is the file's bytes from `chunk.start` on. */
    Chunk chunk;
    Held stored;
    Held dictionary, dictionary_source;
    int had_dictionary;

    /* The page. Its values are `plain`, or else `indexes` into the dictionary. */
    Held page, plain;
    Indexes indexes;
    int is_checked; /* whether all its indexes are known to be sound */
    int64_t places, done;
    uint8_t *bitmap; /* NULL if no place is null */
    /* The first place of each list that starts in the page, and whether each is null if any is. */
    int32_t *starts;
    uint8_t *null_rows;
    int64_t rows, row;
} Leaf;

typedef struct {
    PyObject_HEAD
    PyObject *read, *inflate, *crc;
    Py_ssize_t rows, read_bytes, large_bytes, count;
    Leaf *leaves;
    int has_failed;
} Decoder;

/* Goes on to the leaf's next page that has values. */
int next_page(Decoder *decoder, Leaf *leaf);
void clear_leaf(Leaf *leaf);
PyObject *view_of(Held held);
