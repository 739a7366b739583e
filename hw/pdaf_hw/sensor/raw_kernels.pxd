# The compiled form of kernel_support.py, which documents each name.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

ctypedef Py_ssize_t Index
ctypedef unsigned char* Bytes
ctypedef uint16_t* Words
ctypedef float* Floats
ctypedef Py_ssize_t* Indices
ctypedef uint32_t Word32
ctypedef uint64_t Word64

cdef extern from *:
    void _prefetch_address "__builtin_prefetch"(void* address) noexcept nogil

cdef inline void* _view_buffer(array, Index byte_count) except? NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    cdef Index actual_count = view.len
    cdef void* data = view.buf
    PyBuffer_Release(&view)
    if actual_count < byte_count:
        raise ValueError(f"expected {byte_count} bytes, got {actual_count}")
    return data

cdef inline Bytes view_bytes(array, Index count) except? NULL:
    return <Bytes>_view_buffer(array, count)

cdef inline Words view_words(array, Index count) except? NULL:
    return <Words>_view_buffer(array, count * 2)

cdef inline Floats view_floats(array, Index count) except? NULL:
    return <Floats>_view_buffer(array, count * 4)

cdef inline Bytes allocate_bytes(list arena, Index count) except NULL:
    cdef bytearray memory = bytearray(count)
    arena.append(memory)
    return <Bytes><char*>memory

cdef inline Indices allocate_indices(list arena, Index count) except NULL:
    return <Indices>allocate_bytes(arena, count * sizeof(Index))

cdef inline void copy_bytes(Bytes output, Bytes source, Index start, Index count) noexcept nogil:
    memcpy(output, source + start, count)

cdef inline void prefetch_byte(Bytes source, Index index) noexcept nogil:
    _prefetch_address(source + index)

cdef inline Word32 load_word32(Bytes source, Index start) noexcept nogil:
    cdef Word32 word
    memcpy(&word, source + start, 4)
    return word

cdef inline Word64 load_word64(Bytes source, Index start) noexcept nogil:
    cdef Word64 word
    memcpy(&word, source + start, 8)
    return word
