/* Big results own their data as any array does, but through an allocator that hands it back to memory.c. */
#include "extension.h"

#define RECYCLED_BYTES 65536 /* below this, malloc keeps its pages anyway */

static void *take(void *context, size_t bytes) { return sg_take(bytes); }

static void *take_zeroed(void *context, size_t count, size_t item_bytes) {
    size_t bytes;
    void *data = __builtin_mul_overflow(count, item_bytes, &bytes) ? NULL : sg_take(bytes);
    return data ? memset(data, 0, bytes) : NULL;
}

static void *resize(void *context, void *old, size_t bytes) {
    void *data = sg_take(bytes);
    if (data && old) {
        memcpy(data, old, SG_MIN(bytes, sg_capacity(old)));
        sg_give_back(old);
    }
    return data;
}

static void give_back(void *context, void *data, size_t bytes) { sg_give_back(data); }

static PyDataMem_Handler recycler = {"symgraph", 1, {NULL, take, take_zeroed, resize, give_back}};
static PyObject *recycler_capsule;

int sg_prepare_results(void) {
    recycler_capsule = PyCapsule_New(&recycler, "mem_handler", NULL);
    return recycler_capsule ? 0 : -1;
}

static PyObject *new_array(PyArray_Descr *dtype, int rank, const npy_intp *shape) {
    Py_INCREF(dtype);
    return PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, NULL, NULL, 0, NULL);
}

PyObject *sg_new_result(PyArray_Descr *dtype, int rank, const npy_intp *shape, size_t bytes) {
    if (bytes < RECYCLED_BYTES) return new_array(dtype, rank, shape);
    PyObject *usual = PyDataMem_SetHandler(recycler_capsule);
    if (!usual) return NULL;
    PyObject *array = new_array(dtype, rank, shape);

    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *ours = PyDataMem_SetHandler(usual);
    Py_DECREF(usual);
    if (!ours) Py_CLEAR(array);
    Py_XDECREF(ours);
    if (type) PyErr_Restore(type, value, traceback);
    return array;
}
