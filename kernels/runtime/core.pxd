# The contract between the step loop and the kernels. See docs/architecture.md.

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t


cdef extern from "target.h" nogil:
    ctypedef uint32_t Isa
    ctypedef enum Vendor:
        VENDOR_OTHER, VENDOR_AMD, VENDOR_INTEL
    ctypedef struct Target:
        Isa isa
        int lanes
        bint has_byte_dot, has_bfloat16
        Vendor vendor
        int family
        int64_t l1_bytes, l2_bytes, l3_bytes


cdef extern from "epilogue.h" nogil:
    ctypedef struct Epilogue:
        const float *residual
        float low, high
        void (*rest)(const Epilogue *, float *, int64_t, int64_t, int64_t, int64_t,
                     int64_t) noexcept nogil
        void (*whole)(const Epilogue *, float *, int64_t, int64_t, int64_t, int64_t,
                      int64_t) noexcept nogil
        const void *state


cdef enum:
    MAX_RANK = 16
    PLAN_WORDS = 512
    DECLINED = 1  # what `prepare` returns to have the kernel's fallback run in its place

# Element types carry ONNX's numbers. Those narrower than a byte take a byte each, as in ml_dtypes.
cdef enum:
    ABSENT = 0
    FLOAT32 = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8  # borrowed `str` pointers, kept alive by the Frame; NULL reads as ""
    BOOL = 9
    FLOAT16 = 10
    FLOAT64 = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    UINT4 = 21
    INT4 = 22
    LAST_ELEMENT_TYPE = 28
    OBJECT = 63  # not a tensor: a list, a dict or None, held as the buffer's owner


cdef struct Buffer:
    int64_t references
    int64_t size
    PyObject *owner  # if set, the memory is that object's and must not be written
    void *data
    int64_t *account  # the `memory_used` that it counts towards, or NULL


# Always dense and in row-major order.
cdef struct Tensor:
    int dtype
    int rank
    int64_t size  # in elements
    void *data
    Buffer *buffer
    int64_t shape[MAX_RANK]


# The state of one running `session.run`.
cdef struct Frame:
    int threads
    # A sample's answer must be the same bits whatever the batch and the thread count.
    bint deterministic
    const int *terminate
    int64_t *memory_used  # on the heap, because results and numpy's views outlive the call
    int64_t memory_limit
    int64_t next_signal_check
    PyObject *strings  # a list of the arrays that own this call's strings
    PyObject *trail  # a list of the steps that an exception has passed, innermost first
    PyObject *observer  # or NULL


# One execution of one kernel.
cdef struct Call:
    Frame *frame
    int threads
    int input_count, output_count
    Tensor **inputs  # an omitted optional input is NULL
    Tensor **outputs
    const unsigned char *last_use  # for each input: no later step reads it
    const Epilogue *epilogue  # or NULL; set only for operators registered with takes_epilogue
    int64_t scratch_size  # in bytes, set by `prepare`
    char *scratch  # 64-byte aligned, valid during `run`
    # Where `prepare` leaves a struct for `run` to read. The build asserts that each one fits.
    int64_t plan "call_plan"[PLAN_WORDS]


cdef class Kernel:
    cdef public object fallback  # a Program over the same inputs and outputs, or None
    cdef bint flushes_denormals

    # Validates the inputs, whose values may be read, and calls `set_shape` on each output. The
    # loop then allocates the outputs that have no buffer yet. An output whose size only the
    # computation reveals may be left alone here, and be shaped and `allocate`d by `run`.
    cdef int prepare(self, Call *call) except -1 nogil
    # Not called when `prepare` shaped every output and all are empty.
    cdef int run(self, Call *call) except -1 nogil


# Long-lived memory for packed weights: aligned, and not cleared. Python sees it as a buffer.
cdef class Storage:
    cdef void *data
    cdef readonly int64_t size
    cdef object mapped  # the owner of `data`, if that is part of a cache entry and so read-only


# Weights in the order in which a kernel reads them. A subclass packs in `__init__`, on any thread,
# and keeps all its bytes in `storage`. The cache stores those and the plain numbers that
# `layout()` returns. It restores them with `adopt(layout, storage)`, in place of `__init__`.
cdef class Packed:
    cdef readonly Storage storage


ctypedef void (*Task)(void *context, int64_t task, int worker) noexcept nogil
ctypedef void (*RangeTask)(void *context, int64_t begin, int64_t end, int worker) noexcept nogil


# The machine
cdef const Target *active_target() noexcept nogil
cdef Isa active_isa() noexcept nogil  # for choosing a family's table, as in softmax_for(isa)
cdef int64_t process_id() noexcept nogil
cdef int64_t now() noexcept nogil  # nanoseconds

# Threads. `worker` is below `call.threads`: use it to divide the scratch space.
cdef void parallel_for(const Call *call, int64_t count, Task task, void *context) noexcept nogil
# Covers 0 to `count` in ranges; `cost` is roughly the nanoseconds that one item takes.
cdef void parallel_ranges(const Call *call, int64_t count, double cost, RangeTask task,
                          void *context) noexcept nogil
# Raises if the run was told to stop, or Ctrl-C was pressed. For loops that may never end.
cdef int poll(Frame *frame) except -1 nogil

# Sizes: these raise on a negative operand or an overflow.
cdef int64_t checked_product(int64_t a, int64_t b) except -1 nogil
cdef int64_t checked_sum(int64_t a, int64_t b) except -1 nogil
cdef int64_t element_count(const int64_t *shape, int rank) except -1 nogil
cdef int item_size(int dtype) noexcept nogil

# Outputs
cdef int set_shape(Tensor *tensor, int dtype, int rank, const int64_t *shape) except -1 nogil
cdef int allocate(Frame *frame, Tensor *tensor) except -1 nogil
cdef void release(Tensor *tensor) noexcept nogil
# Makes a shaped tensor a view of `source`, starting `offset` bytes in.
cdef void share(Tensor *view, const Tensor *source, int64_t offset) noexcept nogil
# Makes `copy` the same value as `source`, of any kind, on the same buffer.
cdef void retain(Tensor *copy, const Tensor *source) noexcept nogil
# Gives a shaped output the buffer of an input of equal byte size that nobody else will read.
cdef bint reuse(Call *call, int input_index, Tensor *output) noexcept nogil

# Inputs. `role` is the operand's name in the error message.
cdef int expect_type(const Tensor *tensor, int dtype, const char *role) except -1 nogil
cdef int expect_rank(const Tensor *tensor, int rank, const char *role) except -1 nogil
cdef int expect_tensor(const Tensor *tensor, const char *role) except -1 nogil
cdef int checked_axis(int64_t axis, int rank) except -1 nogil
# Reads an int32 or int64 tensor of at most `capacity` values; returns how many there are.
cdef int read_integers(const Tensor *tensor, int64_t *values, int capacity,
                       const char *role) except -1 nogil
cdef int read_integer(const Tensor *tensor, int64_t *value, const char *role) except -1 nogil

# For messages
cdef str type_name(int dtype)
cdef list shape_of(const Tensor *tensor)
cdef str describe(const Tensor *tensor)  # float32[2, 3]

# To and from Python: an array is viewed, not copied; a list, a dict or None is an OBJECT.
cdef int from_python(Frame *frame, object value, Tensor *tensor) except -1
cdef object to_python(const Tensor *tensor)  # read-only
cdef object to_result(const Tensor *tensor)  # the caller's own: shares memory with nothing

# The beginning and the end of a call's use of memory and of threads.
cdef int open_account(Frame *frame, int64_t limit) except -1
cdef void close_account(Frame *frame) noexcept nogil


cdef inline Tensor *optional_input(const Call *call, int index) noexcept nogil:
    return call.inputs[index] if index < call.input_count else NULL


cdef inline Tensor *optional_output(const Call *call, int index) noexcept nogil:
    return call.outputs[index] if index < call.output_count else NULL


cdef inline int shape_like(Tensor *tensor, const Tensor *model) except -1 nogil:
    return set_shape(tensor, model.dtype, model.rank, model.shape)


cdef inline bint same_shape(const Tensor *a, const Tensor *b) noexcept nogil:
    cdef int axis
    if a.rank != b.rank:
        return False
    for axis in range(a.rank):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


# The product of dimensions `begin` to `end`. It cannot overflow: `set_shape` has seen to that.
cdef inline int64_t span(const Tensor *tensor, int begin, int end) noexcept nogil:
    cdef int64_t product = 1
    cdef int axis
    for axis in range(begin, end):
        product *= tensor.shape[axis]
    return product


cdef inline int64_t ceil_div(int64_t a, int64_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline int64_t round_up(int64_t a, int64_t step) noexcept nogil:
    return ceil_div(a, step) * step
