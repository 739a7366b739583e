# The compiled form of kernel_support.py, which documents each name.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer

ctypedef Py_ssize_t Index
ctypedef float Float32
ctypedef float* Floats
ctypedef float[32] FloatBlock
ctypedef unsigned short* Words
ctypedef int* Integers

cdef inline void* _view_buffer(array, char code, Index count) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef bint is_valid = view.format[0] == code and view.len >= count * view.itemsize
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    if not is_valid:
        raise ValueError(f"expected {count} items of type {chr(code)}, got {array!r}")
    return data

cdef inline Floats view_floats(array, Index count) except? NULL:
    return <Floats>_view_buffer(array, b"f", count)

cdef inline Words view_words(array, Index count) except? NULL:
    return <Words>_view_buffer(array, b"H", count)

cdef inline Integers view_integers(array, Index count) except? NULL:
    return <Integers>_view_buffer(array, b"i", count)

cdef inline Floats allocate_floats(list arena, Index count) except NULL:
    cdef bytearray memory = bytearray(count * sizeof(float))
    arena.append(memory)
    return <Floats><char*>memory

cdef inline Floats advance(Floats values, Index offset) noexcept:
    return values + offset
