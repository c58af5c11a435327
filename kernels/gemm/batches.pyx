"""The shapes of matrix products."""

from ortpy._kernels.runtime.core cimport set_shape, span

from ortpy._kernels import errors


cdef int plan_batches(Batches *plan, const Tensor *a, const Tensor *b, bint transposes_b, Tensor *y,
                      int dtype) except -1 nogil:
    if a.rank == 0 or b.rank == 0:
        with gil:
            raise errors.InvalidArgument("a scalar cannot be multiplied as a matrix")
    plan.rows = a.shape[a.rank - 2] if a.rank > 1 else 1
    plan.depth, plan.columns = b.shape[0], 1
    if b.rank > 1:
        plan.depth = b.shape[b.rank - 2 + transposes_b]
        plan.columns = b.shape[b.rank - 1 - transposes_b]
    if a.shape[a.rank - 1] != plan.depth:
        with gil:
            raise errors.InvalidArgument(
                f"the left operand has {a.shape[a.rank - 1]} columns, but the right one has "
                f"{plan.depth} rows"
            )
    plan.k_stride = 1 if transposes_b else plan.columns
    plan.n_stride = plan.depth if transposes_b else 1
    broadcast_batches(plan, a, b)

    cdef int rank = plan.rank
    if a.rank > 1:
        plan.shape[rank] = plan.rows
        rank += 1
    if b.rank > 1:
        plan.shape[rank] = plan.columns
        rank += 1
    set_shape(y, dtype, rank, plan.shape)
    plan.count = span(y, 0, plan.rank)
    if span(b, 0, b.rank - 2) == 1:  # one matrix for all: the batches are just more rows
        plan.rows, plan.count, plan.rank = plan.rows * plan.count, 1, 0
    return 0


cdef int broadcast_batches(Batches *plan, const Tensor *a, const Tensor *b) except -1 nogil:
    cdef int64_t a_size, b_size
    cdef int axis, a_axis, b_axis
    plan.rank = max(a.rank, b.rank, 2) - 2
    for axis in range(plan.rank):
        a_axis, b_axis = axis - plan.rank + a.rank - 2, axis - plan.rank + b.rank - 2
        a_size = a.shape[a_axis] if a_axis >= 0 else 1
        b_size = b.shape[b_axis] if b_axis >= 0 else 1
        if a_size != b_size and a_size != 1 and b_size != 1:
            with gil:
                raise errors.InvalidArgument(f"cannot broadcast batches of {a_size} and {b_size}")
        plan.shape[axis] = b_size if a_size == 1 else a_size
        plan.a_steps[axis] = 0 if a_size == 1 else span(a, a_axis + 1, a.rank)
        plan.b_steps[axis] = 0 if b_size == 1 else span(b, b_axis + 1, b.rank)
    return 0
