# distutils: sources = kernels/native/arena.c kernels/native/target.c kernels/native/threads.c
"""Tensors, buffers, checked sizes and threads: what every kernel stands on."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cimport cython
cimport numpy as cnp

import os
from types import SimpleNamespace

import numpy as np

from ortpy._kernels import errors
from ortpy._kernels.dtypes import code_of, name_of, numpy_type

cnp.import_array()


cdef extern from "target.h" nogil:
    const char *set_name(int number)
    bint set_is_extension(int number)
    Isa runnable_sets()
    Target target_for(int number, bint with_extensions)

cdef extern from "system.h" nogil:
    int64_t system_nanoseconds()
    int64_t system_process_id()
    int system_cores()
    int64_t system_memory()
    int64_t system_peak_memory()

cdef extern from "threads.h" nogil:
    void threads_begin_call(int threads)
    void threads_end_call()
    void threads_set_cores(int cores)
    void threads_divert(void (*runner)(int64_t, Task, void *) noexcept nogil)
    void threads_run(int threads, int64_t count, Task task, void *context)

cdef extern from "arena.h" nogil:
    ctypedef enum ArenaKind:
        ARENA_ACTIVATIONS, ARENA_WEIGHTS
    void *arena_take(ArenaKind kind, size_t size)
    void arena_give(ArenaKind kind, void *block, size_t size)
    void arena_settle()
    void forbid_access(void *start, size_t size)
    enum:
        MAX_IDLE_BYTES

cdef extern from * nogil:
    """
    #define atomic_add(counter, n) __atomic_add_fetch(counter, n, __ATOMIC_ACQ_REL)
    #define atomic_read(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
    """
    int64_t atomic_add(int64_t *counter, int64_t n)
    int64_t atomic_read(const void *counter)
    bint __builtin_mul_overflow(int64_t a, int64_t b, int64_t *result)


cdef enum:
    SMALL_BYTES = 1024  # up to here, data sits behind its Buffer in one malloc block
    HANDED_OVER_BYTES = 65536  # smaller results are copied, so that keeping them pins no arena
    SIGNAL_CHECK_NANOSECONDS = 50_000_000
    MIN_TASK_NANOSECONDS = 4000
    RANGES_PER_THREAD = 4
    CALL_RUNNING = 1  # counts in an account until its call ends; the account is freed at zero
    DONATED = -1  # the size of a Buffer whose owner lets it be overwritten

# Leaves room to multiply any size by an element size, and to add a few such products.
cdef int64_t MAX_SIZE = (<int64_t>1) << 56

RANK_LIMIT = MAX_RANK


# The machine

cdef list set_names = []
while set_name(len(set_names)) != NULL:
    set_names.append(set_name(len(set_names)).decode())

ISA_NAMES = tuple([name for name in set_names if not set_is_extension(set_names.index(name))])


cdef list names_in(Isa isa):
    return [set_names[number] for number in range(len(set_names)) if isa >> number & 1]


def available_isas():
    """The instruction sets that this CPU runs, without their extensions, the best one last."""
    return [name for name in names_in(runnable_sets()) if name in ISA_NAMES]


cdef str choose_isa(str cap):
    if cap and cap not in ISA_NAMES:
        raise ImportError(f"ORTPY_ISA is {cap!r}, but must be one of {', '.join(ISA_NAMES)}")
    return cap if cap in available_isas() else available_isas().pop()


ISA = choose_isa(os.environ.get("ORTPY_ISA", "").strip().lower())
cdef Target target = target_for(set_names.index(ISA), os.environ.get("ORTPY_ISA_EXTENSIONS") != "0")

# Its repr holds all that can make a plan or a packing differ from one machine to the next.
TARGET = SimpleNamespace(
    instruction_sets=tuple(names_in(target.isa)),
    lanes=target.lanes,
    has_byte_dot=target.has_byte_dot,
    has_bfloat16=target.has_bfloat16,
    vendor=("other", "amd", "intel")[<int>target.vendor],
    family=target.family,
    l1_bytes=target.l1_bytes,
    l2_bytes=target.l2_bytes,
    l3_bytes=target.l3_bytes,
)


cdef const Target *active_target() noexcept nogil:
    return &target


cdef Isa active_isa() noexcept nogil:
    return target.isa


def physical_cores():
    return system_cores()


def physical_memory():
    return system_memory()


def peak_memory():
    return system_peak_memory()


def share_cores(int count):
    """Tells the pool how many threads concurrent calls may keep busy between them."""
    threads_set_cores(count)


cdef int64_t process_id() noexcept nogil:
    return system_process_id()


cdef int64_t now() noexcept nogil:
    return system_nanoseconds()


# Threads

cdef struct Ranges:
    RangeTask task
    void *context
    int64_t count, length


cdef void run_range(void *context, int64_t index, int worker) noexcept nogil:
    cdef Ranges *ranges = <Ranges *>context
    cdef int64_t begin = index * ranges.length
    ranges.task(ranges.context, begin, min(begin + ranges.length, ranges.count), worker)


cdef void parallel_for(const Call *call, int64_t count, Task task, void *context) noexcept nogil:
    threads_run(call.threads, count, task, context)


cdef void parallel_ranges(const Call *call, int64_t count, double cost, RangeTask task,
                          void *context) noexcept nogil:
    cdef double worthwhile = count * cost / MIN_TASK_NANOSECONDS
    cdef int64_t parts = <int64_t>min(worthwhile, <double>(call.threads * RANGES_PER_THREAD))
    cdef Ranges ranges
    if count <= 0:
        return
    if call.threads == 1 or parts < 2:
        task(context, 0, count, 0)
        return
    if parts > call.threads:
        parts -= parts % call.threads
    ranges.task, ranges.context, ranges.count = task, context, count
    ranges.length = ceil_div(count, parts)
    threads_run(call.threads, ceil_div(count, ranges.length), run_range, &ranges)


cdef list timed_jobs


cdef void run_timed(int64_t count, Task task, void *context) noexcept with gil:
    cdef int64_t index, start, first = now()
    durations = []
    for index in range(count):
        start = now()
        task(context, index, 0)
        durations.append(now() - start)
    timed_jobs.append((durations, now() - first))


def time_tasks(list jobs):
    """Until it is called with None, this thread runs all its tasks itself. Each job is appended as
    the nanoseconds of its tasks, and of the whole. benchmarks/scaling.py models many cores with it.
    """
    global timed_jobs
    if jobs is None:
        threads_divert(NULL)
    else:
        timed_jobs = jobs
        threads_divert(run_timed)


cdef int poll(Frame *frame) except -1 nogil:
    if atomic_read(frame.terminate):
        with gil:
            raise errors.Fail("the run was stopped by RunOptions.terminate")
    cdef int64_t time = system_nanoseconds()
    if frame.next_signal_check == 0:
        frame.next_signal_check = time + SIGNAL_CHECK_NANOSECONDS
    elif time > frame.next_signal_check:
        frame.next_signal_check = time + SIGNAL_CHECK_NANOSECONDS
        with gil:
            PyErr_CheckSignals()
    return 0


# Sizes

cdef int64_t checked_product(int64_t a, int64_t b) except -1 nogil:
    cdef int64_t product = 0
    if a < 0 or b < 0 or __builtin_mul_overflow(a, b, &product) or product > MAX_SIZE:
        with gil:
            raise errors.InvalidArgument(f"a size of {a} x {b} is negative or too large")
    return product


cdef int64_t checked_sum(int64_t a, int64_t b) except -1 nogil:
    if a < 0 or b < 0 or a > MAX_SIZE or b > MAX_SIZE - a:
        with gil:
            raise errors.InvalidArgument(f"a size of {a} + {b} is negative or too large")
    return a + b


cdef int refuse_shape(const int64_t *shape, int rank) except -1 with gil:
    dims = [shape[axis] for axis in range(rank)]
    fault = "has a negative dimension" if min(dims) < 0 else "is too large"
    raise errors.InvalidArgument(f"the shape {dims} {fault}")


cdef int64_t element_count(const int64_t *shape, int rank) except -1 nogil:
    # Zeros are left out of the checked product, so that no part of an empty shape overflows either.
    cdef int64_t product = 1
    cdef bint empty = False
    cdef int axis
    for axis in range(rank):
        if shape[axis] == 0:
            empty = True
        elif (shape[axis] < 0 or __builtin_mul_overflow(product, shape[axis], &product)
              or product > MAX_SIZE):
            refuse_shape(shape, rank)
    return 0 if empty else product


cdef int item_size(int dtype) noexcept nogil:
    if dtype == FLOAT32 or dtype == INT32 or dtype == UINT32:
        return 4
    if dtype == INT64 or dtype == FLOAT64 or dtype == UINT64 or dtype == COMPLEX64:
        return 8
    if dtype == FLOAT16 or dtype == BFLOAT16 or dtype == INT16 or dtype == UINT16:
        return 2
    if dtype == STRING:
        return sizeof(PyObject *)
    if dtype == COMPLEX128:
        return 16
    return 0 if dtype == OBJECT else 1


# Buffers

cdef int set_shape(Tensor *tensor, int dtype, int rank, const int64_t *shape) except -1 nogil:
    cdef int axis
    if rank > MAX_RANK:
        with gil:
            raise errors.InvalidArgument(f"rank {rank} is above the limit of {RANK_LIMIT}")
    if dtype <= ABSENT or dtype > LAST_ELEMENT_TYPE:
        with gil:
            raise errors.InvalidArgument(f"expected a tensor, got {type_name(dtype)}")
    tensor.size = element_count(shape, rank)
    tensor.dtype, tensor.rank = dtype, rank
    for axis in range(rank):
        tensor.shape[axis] = shape[axis]
    return 0


cdef int open_account(Frame *frame, int64_t limit) except -1:
    frame.memory_used, frame.memory_limit = <int64_t *>malloc(sizeof(int64_t)), limit
    if frame.memory_used == NULL:
        raise MemoryError
    frame.memory_used[0] = CALL_RUNNING
    threads_begin_call(frame.threads)
    return 0


cdef inline void refund(int64_t *account, int64_t size) noexcept nogil:
    if account != NULL and atomic_add(account, -size) == 0:
        free(account)


cdef void close_account(Frame *frame) noexcept nogil:
    threads_end_call()
    refund(frame.memory_used, CALL_RUNNING)
    arena_settle()


cdef Buffer *new_buffer(int64_t size) noexcept nogil:
    cdef Buffer *buffer = <Buffer *>malloc(sizeof(Buffer) + (size + 63) * (size <= SMALL_BYTES))
    cdef char *room
    cdef size_t padding
    if buffer == NULL:
        return NULL
    if size <= SMALL_BYTES:
        room = <char *>(buffer + 1)
        padding = -<size_t>room % 64
        buffer.data = room + padding
        forbid_access(room, padding)
        forbid_access(room + padding + size, 63 - padding)
    else:
        buffer.data = arena_take(ARENA_ACTIVATIONS, size)
        if buffer.data == NULL:
            free(buffer)
            return NULL
    buffer.references, buffer.size, buffer.owner, buffer.account = 1, size, NULL, NULL
    return buffer


cdef int allocate(Frame *frame, Tensor *tensor) except -1 nogil:
    cdef int64_t size = tensor.size * item_size(tensor.dtype)
    cdef int64_t used = atomic_read(frame.memory_used) - CALL_RUNNING
    if size > frame.memory_limit - used:
        with gil:
            raise errors.RuntimeException(
                f"{describe(tensor)} needs {size:,} bytes, with {used:,} in use and "
                f"a memory limit of {frame.memory_limit:,}"
            )
    cdef Buffer *buffer = new_buffer(size)
    if buffer == NULL:
        with gil:
            raise errors.RuntimeException(f"out of memory for {describe(tensor)} ({size:,} bytes)")
    if size:
        buffer.account = frame.memory_used
        atomic_add(buffer.account, size)
    tensor.buffer, tensor.data = buffer, buffer.data
    return 0


cdef void drop_owner(Buffer *buffer) noexcept with gil:
    Py_XDECREF(buffer.owner)


cdef void drop(Buffer *buffer) noexcept nogil:
    if atomic_add(&buffer.references, -1):
        return
    if buffer.owner != NULL:
        drop_owner(buffer)
    else:
        refund(buffer.account, buffer.size)
        if buffer.size > SMALL_BYTES:
            arena_give(ARENA_ACTIVATIONS, buffer.data, buffer.size)
    free(buffer)


cdef void release(Tensor *tensor) noexcept nogil:
    if tensor.buffer != NULL:
        drop(tensor.buffer)
    tensor.buffer, tensor.dtype = NULL, ABSENT


cdef void share(Tensor *view, const Tensor *source, int64_t offset) noexcept nogil:
    atomic_add(&(<Buffer *>source.buffer).references, 1)
    view.buffer, view.data = <Buffer *>source.buffer, <char *>source.data + offset


cdef void retain(Tensor *copy, const Tensor *source) noexcept nogil:
    copy[0] = source[0]
    if copy.buffer != NULL:
        atomic_add(&copy.buffer.references, 1)


cdef inline bint is_private(const Buffer *buffer) noexcept nogil:
    return (buffer.owner == NULL or buffer.size == DONATED) and atomic_read(&buffer.references) == 1


cdef bint reuse(Call *call, int input_index, Tensor *output) noexcept nogil:
    cdef Tensor *source = call.inputs[input_index]
    if output.buffer != NULL or not call.last_use[input_index] or not is_private(source.buffer):
        return False
    if source.size * item_size(source.dtype) != output.size * item_size(output.dtype):
        return False
    share(output, source, 0)
    return True


@cython.no_gc_clear  # `__dealloc__` needs `mapped`
cdef class Storage:
    def __init__(self, int64_t size):
        self.data = arena_take(ARENA_WEIGHTS, size) if size >= 0 else NULL
        if self.data == NULL:
            raise errors.RuntimeException(f"out of memory for {size:,} bytes of weights")
        self.size = size

    @staticmethod
    def over(cnp.ndarray mapped not None):
        """The bytes of an array, without a copy."""
        cdef Storage storage = Storage.__new__(Storage)
        if not cnp.PyArray_ISCONTIGUOUS(mapped) or <size_t>mapped.data % 64:
            raise ValueError("packed weights must be dense and aligned")
        storage.data, storage.size, storage.mapped = mapped.data, mapped.nbytes, mapped
        return storage

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, self.mapped is not None, flags)

    def __dealloc__(self):
        if self.data != NULL and self.mapped is None:
            arena_give(ARENA_WEIGHTS, self.data, self.size)


cdef class Packed:
    """By itself, a dense and aligned copy of an array."""

    def __init__(self, array):
        self.storage = Storage(array.nbytes)
        np.frombuffer(self.storage, array.dtype).reshape(array.shape)[...] = array

    def layout(self):
        return ()

    def adopt(self, layout, Storage storage not None):
        self.storage = storage


cdef class Kernel:
    cdef int prepare(self, Call *call) except -1 nogil:
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        return 0


# Checking inputs

cdef int expect_type(const Tensor *tensor, int dtype, const char *role) except -1 nogil:
    if tensor == NULL or tensor.dtype != dtype:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must be {type_name(dtype)}, but is {describe(tensor)}"
            )
    return 0


cdef int expect_tensor(const Tensor *tensor, const char *role) except -1 nogil:
    if tensor == NULL or tensor.dtype == OBJECT:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must be a tensor, but is {describe(tensor)}"
            )
    return 0


cdef int expect_rank(const Tensor *tensor, int rank, const char *role) except -1 nogil:
    expect_tensor(tensor, role)
    if tensor.rank != rank:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must have rank {rank}, but is {describe(tensor)}"
            )
    return 0


cdef int checked_axis(int64_t axis, int rank) except -1 nogil:
    if axis < -rank or axis >= rank:
        with gil:
            valid = f" (valid: {-rank} to {rank - 1})" if rank else ""
            raise errors.InvalidArgument(f"axis {axis} does not exist at rank {rank}{valid}")
    return <int>(axis + rank if axis < 0 else axis)


cdef int read_integers(const Tensor *tensor, int64_t *values, int capacity,
                       const char *role) except -1 nogil:
    cdef int i
    if tensor == NULL or tensor.dtype != INT32:
        expect_type(tensor, INT64, role)
    if tensor.size > capacity:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} has {tensor.size} values, but may have at most {capacity}"
            )
    cdef const void *data = tensor.data
    for i in range(tensor.size):
        values[i] = (<int64_t *>data)[i] if tensor.dtype == INT64 else (<int *>data)[i]
    return <int>tensor.size


cdef int read_integer(const Tensor *tensor, int64_t *value, const char *role) except -1 nogil:
    if read_integers(tensor, value, 1, role) == 0:
        with gil:
            raise errors.InvalidArgument(f"{role.decode()} must hold one value, but is empty")
    return 0


cdef str type_name(int dtype):
    return "a sequence, map or empty optional" if dtype == OBJECT else name_of(dtype)


cdef list shape_of(const Tensor *tensor):
    return [tensor.shape[axis] for axis in range(tensor.rank)]


cdef str describe(const Tensor *tensor):
    if tensor == NULL or tensor.dtype == ABSENT:
        return "missing"
    if tensor.dtype != OBJECT:
        return f"{name_of(tensor.dtype)}{shape_of(tensor)}"
    value = <object>tensor.buffer.owner
    if value is None:
        return "an empty optional"
    return f"a {'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"


# To and from Python

cdef class Lease:
    """Keeps a buffer alive for the numpy array that views it."""
    cdef Buffer *buffer

    def __dealloc__(self):
        if self.buffer == NULL:
            return
        cdef bint is_huge = self.buffer.size > MAX_IDLE_BYTES
        drop(self.buffer)
        if is_huge:  # no later call may come to give it back
            arena_settle()


cdef class Donated:
    """An argument that kernels may overwrite. A result that ends up in it has it as its `base`."""
    cdef readonly cnp.ndarray array

    def __cinit__(self, cnp.ndarray array not None):
        if not cnp.PyArray_ISCARRAY(array) or array.dtype.hasobject:
            raise errors.InvalidArgument("only a dense, writable array of numbers can be donated")
        self.array = array


cdef int from_python(Frame *frame, object value, Tensor *tensor) except -1:
    cdef cnp.ndarray array
    if type(value) is Donated:
        from_python(frame, (<Donated>value).array, tensor)
        Py_INCREF(value)
        Py_XDECREF(tensor.buffer.owner)
        tensor.buffer.owner, tensor.buffer.size = <PyObject *>value, DONATED
        return 0
    if value is None or isinstance(value, (list, dict)):
        tensor.dtype, tensor.rank, tensor.size, tensor.data = OBJECT, 0, 1, NULL
    else:
        array = value if type(value) is np.ndarray else np.asarray(value)
        if not cnp.PyArray_ISCARRAY_RO(array):
            array = np.array(array, array.dtype.newbyteorder("="), order="C")
        dtype = code_of(array.dtype)
        if dtype == STRING:
            # A private copy: the pointers stay valid even if the caller changes the array.
            array = array.astype(object)
            if frame != NULL:
                (<list>frame.strings).append(array)
        set_shape(tensor, dtype, array.ndim, <int64_t *>array.shape)
        tensor.data, value = array.data, array
    tensor.buffer = <Buffer *>malloc(sizeof(Buffer))
    if tensor.buffer == NULL:
        raise MemoryError
    Py_INCREF(value)
    tensor.buffer[0] = Buffer(
        references=1, size=0, owner=<PyObject *>value, data=tensor.data, account=NULL
    )
    return 0


cdef object strings_of(const Tensor *tensor):
    cdef PyObject **items = <PyObject **>tensor.data
    cdef cnp.ndarray array = np.empty(shape_of(tensor), object)
    cdef PyObject **copies = <PyObject **>array.data
    cdef int64_t i
    for i in range(tensor.size):
        text = <object>items[i] if items[i] != NULL else ""
        Py_INCREF(text)
        Py_XDECREF(copies[i])
        copies[i] = <PyObject *>text
    return array


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(type subtype, cnp.dtype descr, int nd, cnp.npy_intp *dims,
                                cnp.npy_intp *strides, void *data, int flags, PyObject *obj)


cdef cnp.ndarray array_over(const Tensor *tensor, void *data, int flags):
    cdef cnp.dtype descriptor = numpy_type(tensor.dtype)
    Py_INCREF(descriptor)  # numpy takes this reference
    return PyArray_NewFromDescr(np.ndarray, descriptor, tensor.rank, <cnp.npy_intp *>tensor.shape,
                                NULL, data, flags, NULL)


cdef cnp.ndarray view_of(const Tensor *tensor, int flags):
    cdef cnp.ndarray array = array_over(tensor, <void *>tensor.data, flags)
    cdef Lease lease = Lease.__new__(Lease)
    lease.buffer = <Buffer *>tensor.buffer
    atomic_add(&lease.buffer.references, 1)
    cnp.set_array_base(array, lease)
    return array


cdef object to_python(const Tensor *tensor):
    if tensor == NULL or tensor.dtype == ABSENT:
        return None
    if tensor.dtype == OBJECT:
        return <object>tensor.buffer.owner
    if tensor.dtype == STRING:
        return strings_of(tensor)
    return view_of(tensor, cnp.NPY_ARRAY_CARRAY_RO)


cdef object own_copy(object value):
    if isinstance(value, list):
        return [own_copy(item) for item in value]
    return value.copy() if isinstance(value, (dict, np.ndarray)) else value


cdef object to_result(const Tensor *tensor):
    cdef int64_t size = tensor.size * item_size(tensor.dtype)
    cdef cnp.ndarray array
    if tensor.dtype == OBJECT:
        value = <object>tensor.buffer.owner
        # Maps are made anew in each call, and only another output could share them.
        is_own = type(value) is list and value and type(value[0]) is dict
        return value if is_own and tensor.buffer.references == 1 else own_copy(value)
    if tensor.dtype == STRING:
        return strings_of(tensor)
    if tensor.buffer.size == DONATED:
        array = array_over(tensor, <void *>tensor.data, cnp.NPY_ARRAY_CARRAY)
        cnp.set_array_base(array, <object>tensor.buffer.owner)
        return array
    if size >= HANDED_OVER_BYTES and is_private(tensor.buffer) and 2 * size > tensor.buffer.size:
        return view_of(tensor, cnp.NPY_ARRAY_CARRAY)
    array = array_over(tensor, NULL, 0)
    memcpy(array.data, tensor.data, size)
    return array
