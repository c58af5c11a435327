"""Validation that is common to convolutions."""

from ortpy._kernels.runtime.core cimport (
    FLOAT32, MAX_RANK, checked_product, expect_rank, expect_type, optional_input, set_shape,
    shape_of,
)
from ortpy._kernels.conv.window cimport shape_output

from ortpy._kernels import errors


cdef class Filter(Kernel):
    """`constant_shape` is that of the weights in the model, if they are packed."""

    def __init__(self, Window window not None, int64_t groups, constant_shape=None):
        cdef int64_t shape[MAX_RANK]
        if groups < 1:
            raise errors.InvalidGraph(f"group must be positive, but is {groups}")
        self.window, self.groups, self.flushes_denormals = window, groups, True
        self.input_type = FLOAT32
        if constant_shape is not None:
            for axis, size in enumerate(constant_shape[:MAX_RANK]):
                shape[axis] = size
            set_shape(&self.constant, FLOAT32, len(constant_shape), shape)
            check_weights(self, &self.constant)

    cdef int resolve(self, Call *call, Filtering *f) except -1 nogil:
        cdef const Tensor *bias = optional_input(call, 1)
        cdef const Tensor *weights = &self.constant
        f.weights, f.bias = NULL, NULL
        if self.constant.rank == 0:
            weights = optional_input(call, 2)
            check_weights(self, weights)
            f.weights = <const float *>weights.data
        expect_type(call.inputs[0], self.input_type, "the input")
        self.window.resolve(call.inputs[0], weights.shape + 2, &f.geometry)
        f.inputs, f.outputs = weights.shape[1], weights.shape[0] // self.groups
        if self.window.transposed:
            f.inputs, f.outputs = f.outputs, f.inputs
        cdef int64_t outputs = checked_product(f.outputs, self.groups)
        if f.geometry.channels != checked_product(f.inputs, self.groups):
            with gil:
                raise errors.InvalidArgument(
                    f"the input has {f.geometry.channels} channels, but weights of shape "
                    f"{shape_of(weights)} in {self.groups} group(s) need {f.inputs * self.groups}"
                )
        if bias != NULL:
            expect_type(bias, FLOAT32, "the bias")
            if bias.size != outputs:
                with gil:
                    raise errors.InvalidArgument(
                        f"the bias has {bias.size} values for {outputs} output channels"
                    )
            f.bias = <const float *>bias.data
        return shape_output(call.outputs[0], FLOAT32, &f.geometry, outputs)


cdef int check_weights(Filter kernel, const Tensor *weights) except -1 nogil:
    cdef int axis
    expect_type(weights, FLOAT32, "the weights")
    expect_rank(weights, kernel.window.rank + 2, "the weights")
    for axis in range(2, weights.rank):
        if weights.shape[axis] == 0 or weights.shape[0] % kernel.groups:
            with gil:
                raise errors.InvalidArgument(
                    f"weights of shape {shape_of(weights)} do not fit {kernel.groups} group(s)"
                )
    return 0
