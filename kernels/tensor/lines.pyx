# distutils: sources = kernels/native/micro/reduce.c kernels/native/micro/typed_lines.c
"""The vector loops that work along lines, and the copy that puts short lines side by side."""

from ortpy._kernels.runtime.core cimport Isa, active_isa, ceil_div, parallel_ranges
from ortpy._kernels.tensor.strided cimport transpose_runs


cdef extern from "micro/typed_lines.h" nogil:
    const ReduceOps *reduce_for(Isa isa)
    const TypedLineOps *typed_lines_for(Isa isa)


cdef const ReduceOps *float_line_ops() noexcept nogil:
    return reduce_for(active_isa())


cdef const TypedLineOps *typed_line_ops() noexcept nogil:
    return typed_lines_for(active_isa())


cdef struct Job:
    const Lines *lines
    int64_t item, group  # the latter counts the entries of the outer axis in a tile
    const char *x
    char *y
    ColumnTask task
    const void *context


cdef void run_on_columns(const Call *call, const Lines *lines, int item, const void *x, void *y,
                         double cost, ColumnTask task, const void *context) noexcept nogil:
    cdef int64_t group = min(TILE // lines.length, <int64_t>MAX_FOLD_WIDTH) // lines.inner
    group -= group % 16 if group > 16 else 0  # whole vectors
    cdef Job job = Job(lines, item, group, <const char *>x, <char *>y, task, context)
    parallel_ranges(call, ceil_div(lines.outer, group), (cost + 0.3) * TILE, run_tiles, &job)


cdef void run_tiles(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef uint64_t memory[TILE + 8]
    cdef void *tile = <void *>((<size_t>memory + 63) // 64 * 64)
    cdef const Job *job = <Job *>context
    cdef int64_t length = job.lines.length, inner = job.lines.inner, run = inner * job.item
    cdef int64_t index, first, count
    for index in range(begin, end):
        first = index * job.group
        count = min(job.group, job.lines.outer - first)
        transpose_runs(tile, job.x + first * length * run, count, length, run)
        job.task(job.context, tile, first * inner, count * inner)
        if job.y != NULL:
            transpose_runs(job.y + first * length * run, tile, length, count, run)
