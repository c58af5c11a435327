"""Kernels that hold programs. What a body captures is its last inputs, and the node's."""

from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ortpy._kernels.runtime.core cimport (
    ABSENT, BOOL, INT64, MAX_RANK, OBJECT, Call, Frame, Kernel, Tensor, allocate, checked_axis,
    describe, expect_tensor, expect_type, from_python, item_size, poll, read_integer, release,
    retain, set_shape, share, span, to_python,
)
from ortpy._kernels.runtime.program cimport Program

import numpy as np

from ortpy._kernels import errors


cdef enum:
    FIRST_CAPACITY = 16  # iterations that a Loop's scan outputs have room for before they grow


cdef Tensor *new_tensors(int count) except NULL nogil:
    cdef Tensor *tensors = <Tensor *>calloc(count + 1, sizeof(Tensor))
    if tensors == NULL:
        with gil:
            raise MemoryError
    return tensors


cdef void free_tensors(Tensor *tensors, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        release(&tensors[i])
    free(tensors)


cdef inline void move(Tensor *target, Tensor *source) noexcept nogil:
    target[0] = source[0]
    source.dtype, source.buffer = ABSENT, NULL


cdef inline void retain_inputs(Tensor *targets, Call *call, int first, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        retain(&targets[i], call.inputs[first + i])


cdef int is_true(const Tensor *condition, const char *role) except -1 nogil:
    expect_type(condition, BOOL, role)
    if condition.size != 1:
        with gil:
            raise errors.InvalidArgument(
                f"{role.decode()} must hold one value, but is {describe(condition)}"
            )
    return (<unsigned char *>condition.data)[0] != 0


cdef class If(Kernel):
    cdef readonly Program then_branch, else_branch

    def __init__(self, Program then_branch not None, Program else_branch not None):
        self.then_branch, self.else_branch = then_branch, else_branch

    cdef int run(self, Call *call) except -1 nogil:
        if is_true(call.inputs[0], "the condition"):
            return run_branch(self.then_branch, call)
        return run_branch(self.else_branch, call)


cdef class Refusal(Kernel):
    """Stands in a body for a node whose constants do not fit it. That matters only if it runs."""
    cdef str reason

    def __init__(self, str reason not None):
        self.reason = reason

    cdef int prepare(self, Call *call) except -1 nogil:
        with gil:
            raise errors.InvalidArgument(self.reason)


# Leaves a branch as the only holder of what no later step reads, so that it may write in place.
# The shapes stay, for messages.
cdef void give_up_last_uses(Call *call) noexcept nogil:
    cdef int i, dtype
    for i in range(1, call.input_count if call.frame.observer == NULL else 0):
        dtype = call.inputs[i].dtype
        if call.last_use[i]:
            release(call.inputs[i])
            call.inputs[i].dtype = ABSENT if dtype == OBJECT else dtype


cdef int run_branch(Program branch, Call *call) except -1 nogil:
    cdef int i, count = branch.input_count + branch.output_count
    cdef Tensor *tensors = new_tensors(count)
    try:
        retain_inputs(tensors, call, 1, branch.input_count)
        give_up_last_uses(call)
        branch.invoke(call.frame, tensors, tensors + branch.input_count)
        for i in range(call.output_count):
            move(call.outputs[i], &tensors[branch.input_count + i])
    finally:
        free_tensors(tensors, count)
    return 0


# Stacks: tensors whose entries along one axis are the values of successive iterations.

cdef int start_stack(Frame *frame, Tensor *stack, const Tensor *entry, int64_t axis,
                     int64_t length) except -1 nogil:
    cdef int64_t shape[MAX_RANK + 1]
    cdef int i, position = checked_axis(axis, entry.rank + 1)
    expect_tensor(entry, "a scan output")
    for i in range(entry.rank):
        shape[i + (i >= position)] = entry.shape[i]
    shape[position] = length
    set_shape(stack, entry.dtype, entry.rank + 1, shape)
    return allocate(frame, stack)


cdef int put_entry(Tensor *stack, const Tensor *entry, int64_t axis, int64_t index) except -1 nogil:
    cdef int i, position = checked_axis(axis, stack.rank)
    cdef bint fits = entry.dtype == stack.dtype and entry.rank + 1 == stack.rank
    for i in range(entry.rank):
        fits = fits and entry.shape[i] == stack.shape[i + (i >= position)]
    if not fits:
        refuse_entry(stack, entry, position)
    cdef int64_t row, width = span(entry, position, entry.rank) * item_size(entry.dtype)
    for row in range(span(entry, 0, position) if width else 0):
        memcpy(<char *>stack.data + (row * stack.shape[position] + index) * width,
               <char *>entry.data + row * width, width)
    return 0


cdef int refuse_entry(const Tensor *stack, const Tensor *entry, int axis) except -1 with gil:
    earlier = [stack.shape[i] for i in range(stack.rank) if i != axis]
    raise errors.InvalidArgument(
        f"a scan output must be alike in every iteration, but one of shape {earlier} "
        f"became {describe(entry)}"
    )


cdef int take_entry(Frame *frame, Tensor *entry, const Tensor *stack, int64_t axis,
                    int64_t index) except -1 nogil:
    cdef int64_t shape[MAX_RANK]
    cdef int i, position = checked_axis(axis, stack.rank)
    for i in range(stack.rank - 1):
        shape[i] = stack.shape[i + (i >= position)]
    set_shape(entry, stack.dtype, stack.rank - 1, shape)
    cdef int64_t row, rows = span(entry, 0, position)
    cdef int64_t width = span(entry, position, entry.rank) * item_size(entry.dtype)
    if rows == 1:
        share(entry, stack, index * width)
        return 0
    allocate(frame, entry)
    for row in range(rows if width else 0):
        memcpy(<char *>entry.data + row * width,
               <char *>stack.data + (row * stack.shape[position] + index) * width, width)
    return 0


cdef int resize_stack(Tensor *stack, int64_t length) except -1 nogil:
    stack.shape[0] = length
    return set_shape(stack, stack.dtype, stack.rank, stack.shape)


cdef int push_entry(Frame *frame, Tensor *stack, const Tensor *entry, int64_t index,
                    int64_t most) except -1 nogil:
    """Stacks along the first axis, which is longer than needed until `resize_stack` cuts it."""
    cdef Tensor grown
    if index == 0:
        start_stack(frame, stack, entry, 0, min(most, <int64_t>FIRST_CAPACITY))
    elif index == stack.shape[0]:
        grown = stack[0]
        resize_stack(&grown, min(most, 2 * index))
        allocate(frame, &grown)
        memcpy(grown.data, stack.data, stack.size * item_size(stack.dtype))
        release(stack)
        stack[0] = grown
    return put_entry(stack, entry, 0, index)


cdef class Repetition(Kernel):
    """What Loop and Scan share. `empties` are the scan outputs of no iteration; None if unknown.

    A `prologue` holds the steps that are the same in every iteration. It runs before the first, on
    the captured inputs, and the body then takes its results in their place.
    """
    cdef readonly Program body, prologue
    cdef int carried
    cdef list empties

    cdef int tensor_count(self) noexcept nogil:
        """The body's arguments and results, then its invariants, then the prologue's arguments."""
        cdef int count = 2 * self.body.input_count + self.body.output_count
        return count if self.prologue is None else count + self.prologue.input_count

    cdef int pass_invariants(self, Call *call, Tensor *arguments, int first,
                             int64_t iteration) except -1 nogil:
        """Fills in the body's arguments from `first` on."""
        cdef int i, count = self.body.input_count - first
        cdef Tensor *invariants = arguments + self.body.input_count + self.body.output_count
        if self.prologue is None:
            retain_inputs(arguments + first, call, first, count)
            return 0
        if iteration == 0:
            retain_inputs(invariants + count, call, first, self.prologue.input_count)
            self.prologue.invoke(call.frame, invariants + count, invariants)
        for i in range(count):
            retain(&arguments[first + i], &invariants[i])
        return 0

    cdef int finish(self, Call *call, Tensor *state, int64_t iterations) except -1 nogil:
        cdef int i
        for i in range(min(self.carried, call.output_count)):
            move(call.outputs[i], &state[i])
        if iterations == 0 and call.output_count > self.carried:
            self.give_empties(call)
        return 0

    cdef int give_empties(self, Call *call) except -1 with gil:
        cdef int i
        for i, empty in enumerate(self.empties[:call.output_count - self.carried]):
            if empty is None:
                raise errors.InvalidGraph("the body does not declare the type of a scan output")
            from_python(call.frame, empty, call.outputs[self.carried + i])
        return 0


cdef class Loop(Repetition):
    """The body's second input, the condition, is not passed: it is true whenever the body runs."""
    cdef int counter_rank

    def __init__(self, Program body not None, Program prologue, int carried, list empties,
                 int counter_rank):
        self.body, self.prologue, self.carried, self.empties = body, prologue, carried, empties
        self.counter_rank = min(counter_rank, 1)

    cdef int run(self, Call *call) except -1 nogil:
        cdef int i, count = self.tensor_count()
        cdef int64_t iterations, most = INT64_MAX
        cdef Tensor *limit = call.inputs[0] if call.input_count > 0 else NULL
        cdef Tensor *condition = call.inputs[1] if call.input_count > 1 else NULL
        if limit != NULL:
            read_integer(limit, &most, "the trip count")
        if condition != NULL and not is_true(condition, "the condition"):
            most = 0
        cdef Tensor *arguments = new_tensors(count)
        try:
            retain_inputs(arguments + 2, call, 2, self.carried)
            iterations = self.iterate(call, arguments, most)
            self.finish(call, arguments + 2, iterations)
            for i in range(self.carried, call.output_count if iterations else 0):
                resize_stack(call.outputs[i], iterations)
        finally:
            free_tensors(arguments, count)
        return 0

    cdef int64_t iterate(self, Call *call, Tensor *arguments, int64_t most) except -1 nogil:
        cdef Frame *frame = call.frame
        cdef Tensor *results = arguments + self.body.input_count
        cdef int i, captures = 2 + self.carried
        cdef int64_t iteration = 0, one = 1
        cdef bint goes_on = True
        while goes_on and iteration < most:
            poll(frame)
            set_shape(arguments, INT64, self.counter_rank, &one)
            allocate(frame, arguments)
            (<int64_t *>arguments.data)[0] = iteration
            self.pass_invariants(call, arguments, captures, iteration)
            self.body.invoke(frame, arguments, results)
            goes_on = is_true(results, "the body's condition")
            for i in range(self.carried):
                move(&arguments[2 + i], &results[1 + i])
            for i in range(self.carried, call.output_count):
                push_entry(frame, call.outputs[i], &results[1 + i], iteration, most)
            for i in range(self.body.output_count):
                release(&results[i])
            iteration += 1
        return iteration


cdef struct Walk:
    int64_t axis
    bint backwards


cdef class Scan(Repetition):
    """`inputs` and `outputs` give the (axis, backwards) of each scanned input and output."""
    cdef Walk *walks
    cdef int scanned

    def __init__(self, Program body not None, Program prologue, int carried, list empties,
                 list inputs, list outputs):
        self.body, self.prologue, self.carried, self.empties = body, prologue, carried, empties
        self.scanned = len(inputs)
        self.walks = <Walk *>calloc(len(inputs) + len(outputs) + 1, sizeof(Walk))
        if self.walks == NULL:
            raise MemoryError
        for i, (axis, backwards) in enumerate(inputs + outputs):
            self.walks[i] = Walk(axis=axis, backwards=backwards)

    def __dealloc__(self):
        free(self.walks)

    cdef int64_t common_length(self, Call *call) except -1 nogil:
        cdef Tensor *stack
        cdef int64_t own, length = 0
        cdef int i
        for i in range(self.scanned):
            stack = call.inputs[self.carried + i]
            expect_tensor(stack, "a scan input")
            own = stack.shape[checked_axis(self.walks[i].axis, stack.rank)]
            if i and own != length:
                with gil:
                    raise errors.InvalidArgument(f"scan inputs have lengths {length} and {own}")
            length = own
        return length

    cdef int run(self, Call *call) except -1 nogil:
        cdef int count = self.tensor_count()
        cdef int64_t iteration, length = self.common_length(call)
        cdef Tensor *arguments = new_tensors(count)
        try:
            retain_inputs(arguments, call, 0, self.carried)
            for iteration in range(length):
                poll(call.frame)
                self.step(call, arguments, iteration, length)
            self.finish(call, arguments, length)
        finally:
            free_tensors(arguments, count)
        return 0

    cdef int step(self, Call *call, Tensor *arguments, int64_t iteration,
                  int64_t length) except -1 nogil:
        cdef Frame *frame = call.frame
        cdef Tensor *results = arguments + self.body.input_count
        cdef Walk *walk = self.walks
        cdef int i, captures = self.carried + self.scanned
        cdef int64_t mirrored = length - 1 - iteration
        for i in range(self.carried, captures):
            take_entry(frame, &arguments[i], call.inputs[i], walk.axis,
                       mirrored if walk.backwards else iteration)
            walk += 1
        self.pass_invariants(call, arguments, captures, iteration)
        self.body.invoke(frame, arguments, results)
        for i in range(self.carried):
            move(&arguments[i], &results[i])
        for i in range(self.carried, call.output_count):
            if iteration == 0:
                start_stack(frame, call.outputs[i], &results[i], walk.axis, length)
            put_entry(call.outputs[i], &results[i], walk.axis,
                      mirrored if walk.backwards else iteration)
            walk += 1
        for i in range(self.carried, self.body.output_count):
            release(&results[i])
        return 0


cdef class Invoker:
    """Runs a Driver's programs as part of a call that is under way: `invoke(index, arguments)`."""
    cdef Frame *frame
    cdef tuple programs

    def __call__(self, index, list arguments):
        cdef Program program = <Program?>self.programs[index]
        cdef Frame *frame = self.frame
        cdef int i, count = program.input_count + program.output_count
        if frame == NULL:
            raise errors.Fail("the call that this belongs to has ended")
        if len(arguments) != program.input_count:
            raise errors.InvalidGraph(
                f"a subgraph has {program.input_count} inputs, but is given {len(arguments)}"
            )
        cdef Tensor *tensors = new_tensors(count)
        try:
            for i in range(program.input_count):
                from_python(frame, arguments[i], &tensors[i])
            with nogil:
                poll(frame)
                program.invoke(frame, tensors, tensors + program.input_count)
            return [to_python(&tensors[i]) for i in range(program.input_count, count)]
        finally:
            free_tensors(tensors, count)


cdef class Driver(Kernel):
    """As a NumpyKernel, but calls `function(invoke, *inputs)`, which returns a list."""
    cdef readonly object function
    cdef readonly tuple programs

    def __init__(self, function, *programs):
        self.function, self.programs = function, programs

    cdef int run(self, Call *call) except -1 nogil:
        return self.drive(call)

    cdef int drive(self, Call *call) except -1 with gil:
        cdef Invoker invoke = Invoker()
        cdef int i
        inputs = [to_python(call.inputs[i]) for i in range(call.input_count)]
        invoke.frame, invoke.programs = call.frame, self.programs
        try:
            with np.errstate(all="ignore"):
                results = self.function(invoke, *inputs)
        finally:
            invoke.frame = NULL
        for i in range(min(call.output_count, len(results))):
            from_python(call.frame, results[i], call.outputs[i])
        return 0
