/* The optional extension's table of functions. */
#include "_native.h"

PyObject *finish(const char *fault, Py_buffer *buffers, int count) {
    for (int i = 0; i < count; i++) PyBuffer_Release(&buffers[i]);
    if (fault && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, fault);
    return fault ? NULL : Py_NewRef(Py_None);
}

int has_vectors;

/* So that tests can reach the loops for other processors too. */
static PyObject *use_vectors(PyObject *module, PyObject *wanted) {
#ifdef __x86_64__
    has_vectors = wanted == Py_True && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("popcnt");
#endif
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"use_vectors", use_vectors, METH_O, NULL},
    {"interleave", interleave, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"copy_runs", copy_runs, METH_VARARGS, NULL},
    {"take_runs", take_runs, METH_VARARGS, NULL},
    {"shuffle", shuffle, METH_VARARGS, NULL},
    {"place_runs", place_runs, METH_VARARGS, NULL},
    {"read_runs", read_runs, METH_VARARGS, NULL},
    {"find_byte", find_byte, METH_VARARGS, NULL},
    {"sum_lines", sum_lines, METH_VARARGS, NULL},
    {"permute", permute, METH_VARARGS, NULL},
    {"best_rows", best_rows, METH_VARARGS, NULL},
    {"find_spans", find_spans, METH_VARARGS, NULL},
    {"label_runs", label_runs, METH_VARARGS, NULL},
    {"join_texts", join_texts, METH_VARARGS, NULL},
    {"scan_runs", scan_runs, METH_VARARGS, NULL},
    {"count_texts", count_texts, METH_VARARGS, NULL},
    {"list_chunks", list_chunks, METH_VARARGS, NULL},
    {"parse_struct", parse_struct, METH_VARARGS, NULL},
    {"weigh", weigh, METH_VARARGS, NULL},
    {"resample", resample, METH_VARARGS, NULL},
    {"crop_scan", crop_scan, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    choose_checks();
    prepare_spreading();
    Py_DECREF(use_vectors(NULL, Py_True));
    PyObject *made = PyModule_Create(&module);
    PyObject *decoder = made ? PyType_FromSpec(&decoder_spec) : NULL;
    if (!decoder || PyModule_AddType(made, (PyTypeObject *)decoder)) Py_CLEAR(made);
    Py_XDECREF(decoder);
    return made;
}
