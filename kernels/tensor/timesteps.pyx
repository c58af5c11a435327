"""Copies along a time axis, by an amount that differs for each sample of a batch."""

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport (
    INT32, INT64, Call, Kernel, Tensor, checked_axis, describe, expect_tensor, expect_type,
    item_size, optional_input, reuse, shape_like, span,
)
from ortpy._kernels.tensor.strided cimport Walk, add_axis, copy_bytes, run_copy, start_walk
from ortpy._kernels.tensor.views cimport integer_at

from ortpy._kernels import errors


cdef int expect_one_per_sample(const Tensor *tensor, int64_t batch,
                               const char *role) except -1 nogil:
    if (tensor.dtype != INT64 and tensor.dtype != INT32) or tensor.size != batch:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must hold {batch} integers, but is {describe(tensor)}"
            )
    return 0


cdef class ReverseSequence(Kernel):
    cdef int batch_axis

    def __init__(self, batch_axis, time_axis):
        if {batch_axis, time_axis} != {0, 1}:
            raise errors.InvalidGraph("one of batch_axis and time_axis must be 0, and the other 1")
        self.batch_axis = batch_axis

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        checked_axis(1, x.rank)
        expect_one_per_sample(call.inputs[1], x.shape[self.batch_axis], "sequence_lens")
        return shape_like(call.outputs[0], x)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t inner = span(x, 2, x.rank) * item_size(x.dtype), outer = x.shape[1] * inner
        cdef int64_t step = outer if self.batch_axis else inner
        cdef int64_t sample, start, length, steps = x.shape[1 - self.batch_axis]
        cdef char *source = <char *>x.data
        cdef char *target = <char *>call.outputs[0].data
        for sample in range(x.shape[self.batch_axis]):
            length = integer_at(call.inputs[1], sample)
            if not 0 <= length <= steps:
                with gil:
                    raise errors.InvalidArgument(
                        f"sequence_lens[{sample}] is {length}, but the time axis has {steps} "
                        f"entries (valid: 0 to {steps})"
                    )
            start = sample * (inner if self.batch_axis else outer)
            copy_rows(call, target + start, step, source + start + (length - 1) * step, -step,
                      length, inner)
            start += length * step
            copy_rows(call, target + start, step, source + start, step, steps - length, inner)
        return 0


cdef void copy_rows(const Call *call, char *target, int64_t target_step, const char *source,
                    int64_t source_step, int64_t rows, int64_t bytes) noexcept nogil:
    cdef Walk walk
    start_walk(&walk, 1)
    add_axis(&walk, rows, target_step, source_step)
    add_axis(&walk, bytes, 1, 1)
    run_copy(call, &walk, target, source)


cdef class TensorScatter(Kernel):
    cdef int64_t axis
    cdef bint is_circular

    def __init__(self, int64_t axis, mode):
        if mode not in ("linear", "circular"):
            raise errors.InvalidGraph(f"mode is {mode!r}, not linear or circular")
        self.axis, self.is_circular = axis, mode == "circular"

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *cache = call.inputs[0]
        cdef const Tensor *update = call.inputs[1]
        expect_tensor(cache, "past_cache")
        expect_type(update, cache.dtype, "update")
        cdef int i, axis = checked_axis(self.axis, cache.rank)
        cdef bint fits = axis > 0 and update.rank == cache.rank
        for i in range(cache.rank if fits else 0):
            fits &= update.shape[i] == cache.shape[i] or (
                i == axis and update.shape[i] < cache.shape[i]
            )
        if not fits:
            with gil:
                raise errors.InvalidArgument(
                    f"cannot write {describe(update)} into {describe(cache)} along axis {axis}"
                )
        if optional_input(call, 2) != NULL:
            expect_one_per_sample(call.inputs[2], cache.shape[0], "write_indices")
        shape_like(call.outputs[0], cache)
        reuse(call, 0, call.outputs[0])
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *cache = call.inputs[0]
        cdef const Tensor *starts = optional_input(call, 2)
        cdef int axis = checked_axis(self.axis, cache.rank)
        cdef int64_t capacity = cache.shape[axis], length = call.inputs[1].shape[axis]
        cdef int64_t bytes = span(cache, axis + 1, cache.rank) * item_size(cache.dtype)
        cdef int64_t rows = span(cache, 1, axis), sample, start, before_end
        cdef char *target = <char *>call.outputs[0].data
        cdef char *source = <char *>call.inputs[1].data
        if target != <char *>cache.data:
            copy_bytes(call, target, cache.data, cache.size * item_size(cache.dtype))
        for sample in range(cache.shape[0]):
            start = 0 if starts == NULL else integer_at(starts, sample)
            if self.is_circular:
                start = (start % capacity + capacity) % capacity
            elif not 0 <= start <= capacity - length:
                with gil:
                    raise errors.InvalidArgument(
                        f"write_indices[{sample}] is {start}, but {length} entries must fit into "
                        f"{capacity} (valid: 0 to {capacity - length})"
                    )
            before_end = min(length, capacity - start)
            copy_rows(call, target + start * bytes, capacity * bytes, source, length * bytes, rows,
                      before_end * bytes)
            copy_rows(call, target, capacity * bytes, source + before_end * bytes, length * bytes,
                      rows, (length - before_end) * bytes)
            target += rows * capacity * bytes
            source += rows * length * bytes
        return 0
