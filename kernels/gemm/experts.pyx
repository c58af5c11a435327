"""A mixture of experts: tokens are grouped by expert, so that weights are read once or never.

Take three tokens that chose the experts [[2, 0], [0, 1], [2, 1]] of four. Grouped, there are six
rows, of the tokens [0, 1, 1, 2, 0, 2]. The experts' rows end at [2, 4, 6, 6], and the choices
have the rows [[4, 0], [1, 2], [5, 3]].
"""

from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, Call, Kernel, Tensor, describe, expect_rank, expect_type, item_size,
    parallel_ranges, release, same_shape, set_shape, share,
)
from ortpy._kernels.runtime.program cimport execute

from ortpy._kernels import errors


cdef class GroupByExpert(Kernel):
    """Takes the choices [tokens, k], which the graph itself has made, and the router's scores.

    Gives each row's token, each row's expert, where each expert's rows end, and each choice's row.
    """

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *choices = call.inputs[0]
        expect_type(choices, INT64, "the chosen experts")
        expect_rank(choices, 2, "the chosen experts")
        expect_rank(call.inputs[1], 2, "router_probs")
        set_shape(call.outputs[0], INT64, 1, &choices.size)
        set_shape(call.outputs[1], INT64, 1, &choices.size)
        set_shape(call.outputs[2], INT64, 1, &call.inputs[1].shape[1])
        return set_shape(call.outputs[3], INT64, 2, choices.shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const int64_t *choices = <const int64_t *>call.inputs[0].data
        cdef int64_t *ends = <int64_t *>call.outputs[2].data
        cdef int64_t i, row = 0, experts = call.outputs[2].size
        memset(ends, 0, experts * sizeof(int64_t))
        for i in range(call.inputs[0].size):
            if not 0 <= choices[i] < experts:
                with gil:
                    raise errors.InvalidArgument(f"there is no expert {choices[i]}")
            ends[choices[i]] += 1
        for i in range(experts):  # for now, where each starts
            row, ends[i] = row + ends[i], row
        for i in range(call.inputs[0].size):
            row = ends[choices[i]]
            ends[choices[i]] += 1
            (<int64_t *>call.outputs[0].data)[row] = i // call.inputs[0].shape[1]
            (<int64_t *>call.outputs[1].data)[row] = choices[i]
            (<int64_t *>call.outputs[3].data)[i] = row
        return 0


cdef class ForEachExpert(Kernel):
    """Runs each expert's product on its own rows. Takes the rows, and where each expert's end."""
    cdef tuple products
    cdef PyObject **kernels  # the same, for use without the GIL
    cdef int64_t count, columns

    def __init__(self, products, int64_t columns):
        self.products, self.count, self.columns = tuple(products), len(products), columns
        self.kernels = <PyObject **>malloc((self.count + 1) * sizeof(PyObject *))
        if self.kernels == NULL:
            raise MemoryError
        for i, product in enumerate(self.products):
            self.kernels[i] = <PyObject *><Kernel?>product

    def __dealloc__(self):
        free(self.kernels)

    cdef int prepare(self, Call *call) except -1 nogil:
        expect_rank(call.inputs[0], 2, "the grouped tokens")
        expect_type(call.inputs[1], INT64, "the experts' rows")
        if call.inputs[1].size != self.count:
            with gil:
                raise errors.InvalidArgument(
                    f"router_probs has {call.inputs[1].size} experts, and the weights {self.count}"
                )
        cdef int64_t[2] shape = [call.inputs[0].shape[0], self.columns]
        return set_shape(call.outputs[0], FLOAT32, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef Call inner
        cdef Tensor rows, results
        cdef Tensor *operands[2]
        cdef unsigned char is_last_use = False
        cdef int64_t expert, start = 0, end
        cdef int64_t shape[2]
        operands[0], operands[1] = &rows, &results
        inner.frame, inner.threads, inner.epilogue = call.frame, call.threads, NULL
        inner.inputs, inner.outputs, inner.last_use = operands, operands + 1, &is_last_use
        inner.input_count = inner.output_count = 1
        for expert in range(self.count):
            end = min((<const int64_t *>call.inputs[1].data)[expert], x.shape[0])
            if end <= start:
                continue
            shape[0], shape[1] = end - start, x.shape[1]
            set_shape(&rows, x.dtype, 2, shape)
            shape[1] = self.columns
            set_shape(&results, FLOAT32, 2, shape)
            share(&rows, x, start * x.shape[1] * item_size(x.dtype))
            share(&results, call.outputs[0], start * self.columns * sizeof(float))
            try:
                execute(<Kernel>self.kernels[expert], &inner)
            finally:
                release(&rows)
                release(&results)
            start = end
        return 0


cdef class MixExperts(Kernel):
    """Each token's weighted sum. Takes the results by row, each choice's row, and its weight."""

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *results = call.inputs[0]
        cdef const Tensor *rows = call.inputs[1]
        expect_type(results, FLOAT32, "the experts' results")
        expect_rank(results, 2, "the experts' results")
        expect_type(rows, INT64, "the choices")
        expect_rank(rows, 2, "the choices")
        expect_type(call.inputs[2], FLOAT32, "the routing weights")
        if rows.size != results.shape[0] or not same_shape(rows, call.inputs[2]):
            with gil:
                raise errors.InvalidArgument(
                    f"the routing weights {describe(call.inputs[2])} do not fit {describe(rows)}"
                )
        cdef int64_t[2] shape = [rows.shape[0], results.shape[1]]
        return set_shape(call.outputs[0], FLOAT32, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef double cost = 0.2 * call.inputs[1].shape[1] * call.outputs[0].shape[1]
        parallel_ranges(call, call.outputs[0].shape[0], cost, mix, call)
        return 0


# The rows come from GroupByExpert, and so are in range.
cdef void mix(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <const Call *>context
    cdef int64_t k = call.inputs[1].shape[1], width = call.outputs[0].shape[1], token, choice, i
    cdef const float *result
    cdef float *y
    cdef float weight
    for token in range(begin, end):
        y = <float *>call.outputs[0].data + token * width
        memset(y, 0, width * sizeof(float))
        for choice in range(token * k, (token + 1) * k):
            weight = (<const float *>call.inputs[2].data)[choice]
            result = <const float *>call.inputs[0].data
            result += (<const int64_t *>call.inputs[1].data)[choice] * width
            for i in range(width):
                y[i] += weight * result[i]
