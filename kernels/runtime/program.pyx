"""The step loop: runs a list of kernels over numbered slots, without the GIL."""

from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.stdlib cimport calloc, free, malloc

from ortpy._kernels.runtime.core cimport (
    ABSENT, DECLINED, UINT8, allocate, close_account, describe, from_python, now, open_account,
    poll, release, retain, set_shape, to_python, to_result,
)

import threading
from collections import Counter

import numpy as np

from ortpy._kernels import errors


cdef extern from "fpmode.h" nogil:
    uint64_t FLUSH_DENORMALS
    uint64_t fp_mode()
    void set_fp_mode(uint64_t mode)

cdef extern from "threads.h":
    enum:
        MAX_THREADS


# A step names each operand by one integer: 0 and up for a slot, -1 for an optional input that is
# left out, and -2, -3, ... for the program's first, second, ... constant.
cdef enum:
    OMITTED = -1
    FIRST_CONSTANT = -2
    STEPS_PER_POLL = 8

NO_OPERAND = OMITTED


def constant_operand(int index):
    return FIRST_CONSTANT - index


class StepFailure(Exception):
    """`args` is the cause, and the (label, operand descriptions) of the steps that it passed."""


cdef class Flag:
    """A boolean that a running call can read without the GIL."""
    cdef int raised

    @property
    def value(self):
        return bool(self.raised)

    @value.setter
    def value(self, bint value):
        self.raised = value


cdef Flag NEVER = Flag()
cdef unsigned long main_thread = threading.main_thread().ident


def adopt_main_thread():
    """After a fork, the thread that forked is the child's main thread, which handles Ctrl-C."""
    global main_thread
    main_thread = PyThread_get_thread_ident()


cdef Tensor *empty_tensors(int count) except NULL nogil:
    cdef Tensor *tensors = <Tensor *>malloc((count + 1) * sizeof(Tensor))
    cdef int i
    if tensors == NULL:
        with gil:
            raise MemoryError
    for i in range(count):
        tensors[i].dtype, tensors[i].buffer = ABSENT, NULL
    return tensors


cdef void release_all(Tensor *tensors, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        if tensors[i].buffer != NULL:
            release(&tensors[i])


cdef int run_fallback(PyObject *fallback, Call *call) except -1 nogil:
    cdef Tensor *tensors = empty_tensors(call.input_count + call.output_count)
    cdef int i
    for i in range(call.output_count):
        release(call.outputs[i])
    for i in range(call.input_count):
        if call.inputs[i] != NULL:
            retain(&tensors[i], call.inputs[i])
    try:
        (<Program>fallback).invoke(call.frame, tensors, tensors + call.input_count)
        for i in range(call.output_count):
            call.outputs[i][0] = tensors[call.input_count + i]
    finally:
        free(tensors)
    return 0


cdef int run_prepared(Kernel kernel, Call *call) except -1 nogil:
    cdef Tensor scratch
    cdef uint64_t mode = 0
    scratch.buffer = NULL
    if call.scratch_size:
        set_shape(&scratch, UINT8, 1, &call.scratch_size)
        allocate(call.frame, &scratch)
        call.scratch = <char *>scratch.data
    if kernel.flushes_denormals:
        mode = fp_mode()
        set_fp_mode(mode | FLUSH_DENORMALS)
    try:
        kernel.run(call)
    finally:
        if kernel.flushes_denormals:
            set_fp_mode(mode)
        if scratch.buffer != NULL:
            release(&scratch)
    return 0


cdef int refuse_extra_outputs() except -1 with gil:
    raise errors.InvalidGraph("the node lists more outputs than its operator gives")


cdef int execute(Kernel kernel, Call *call) except -1 nogil:
    cdef Tensor *output
    cdef bint has_work = False
    cdef int i
    call.scratch_size, call.scratch = 0, NULL
    if kernel.prepare(call) == DECLINED:
        if kernel.fallback is None:
            with gil:
                raise errors.InvalidArgument("the operands' shapes or types do not fit together")
        return run_fallback(<PyObject *>kernel.fallback, call)
    for i in range(call.output_count):
        output = call.outputs[i]
        # `prepare` shapes either all the outputs that the kernel has, or none and leaves that to
        # `run`. So an unshaped one after a shaped first is one too many in the model's node.
        if output.dtype == ABSENT and call.outputs[0].dtype != ABSENT:
            refuse_extra_outputs()
        has_work |= output.dtype == ABSENT or output.size > 0
        if output.dtype != ABSENT and output.buffer == NULL:
            allocate(call.frame, output)
    if has_work:
        run_prepared(kernel, call)
    for i in range(call.output_count):
        if call.outputs[i].buffer == NULL:
            refuse_extra_outputs()
    return 0


cdef void note_failure(Call *call, PyObject *program, int step) noexcept with gil:
    operands = [describe(call.inputs[i]) for i in range(call.input_count)]
    (<list>call.frame.trail).append(((<Program>program).labels[step], operands))


cdef int notify(Call *call, PyObject *program, int step, int64_t start,
                int64_t end) except -1 with gil:
    (<object>call.frame.observer)(
        (<Program>program).labels[step],
        (<Program>program).kernels[step],
        start,
        end,
        [to_python(call.inputs[i]) for i in range(call.input_count)],
        [to_python(call.outputs[i]) for i in range(call.output_count)],
    )
    return 0


cdef class Program:
    """Steps are (kernel, inputs, outputs, slots to release). A slot holds one tensor during a call,
    and the call's arguments fill the first slots.

    `labels[i]` says where step i came from. It is only passed on, to observers and with failures.
    """

    def __init__(self, list steps, labels, list constants, int input_count, list results,
                 int slot_count):
        cdef Step *step
        cdef int i
        self.kernels, self.labels = [], labels
        self.input_count, self.output_count, self.slot_count = input_count, len(results), slot_count
        self.constants = empty_tensors(len(constants))
        self.constant_count = len(constants)
        for i, constant in enumerate(constants):
            from_python(NULL, constant, &self.constants[i])
        self.results = integers(results)
        self.steps = <Step *>calloc(len(steps) + 1, sizeof(Step))
        if self.steps == NULL:
            raise MemoryError
        for kernel, inputs, outputs, released in steps:
            self.kernels.append(<Kernel?>kernel)
            step = &self.steps[self.step_count]
            self.step_count += 1
            step.kernel = <PyObject *>kernel
            step.input_count, step.output_count = len(inputs), len(outputs)
            step.release_count = len(released)
            step.operands = integers([*inputs, *outputs, *released])
            step.last_use = <unsigned char *>calloc(len(inputs) + 1, 1)
            if step.last_use == NULL:
                raise MemoryError
            # A kernel may overwrite an input that is released after it, unless it reads it twice.
            if len(set(inputs)) < len(inputs):
                readings = Counter(inputs)
                released = [slot for slot in released if readings[slot] == 1]
            released = set(released)
            for i, slot in enumerate(inputs):
                step.last_use[i] = slot in released
            self.widest_step = max(self.widest_step, len(inputs) + len(outputs))

    def __dealloc__(self):
        cdef int i
        for i in range(self.step_count):
            free(self.steps[i].operands)
            free(self.steps[i].last_use)
        release_all(self.constants, self.constant_count)
        free(self.steps)
        free(self.constants)
        free(self.results)

    cdef int run_steps(self, Call *call, Tensor *slots) except -1 nogil:
        cdef Frame *frame = call.frame
        cdef Step *step
        cdef int64_t start = 0
        cdef int index, i, operand
        cdef int failed = -1
        try:
            for index in range(self.step_count):
                if frame.terminate[0] or index % STEPS_PER_POLL == STEPS_PER_POLL - 1:
                    poll(frame)
                step = &self.steps[index]
                call.input_count, call.output_count = step.input_count, step.output_count
                call.outputs = call.inputs + step.input_count
                call.last_use, call.epilogue = step.last_use, NULL
                for i in range(step.input_count + step.output_count):
                    operand = step.operands[i]
                    if operand >= 0:
                        call.inputs[i] = &slots[operand]
                    elif operand == OMITTED:
                        call.inputs[i] = NULL
                    else:
                        call.inputs[i] = &self.constants[FIRST_CONSTANT - operand]
                if frame.observer != NULL:
                    start = now()
                failed = index
                execute(<Kernel>step.kernel, call)
                failed = -1
                if frame.observer != NULL:
                    notify(call, <PyObject *>self, index, start, now())
                for i in range(step.release_count):
                    release(&slots[step.operands[step.input_count + step.output_count + i]])
        finally:
            if failed >= 0:
                note_failure(call, <PyObject *>self, failed)
        return 0

    cdef int invoke(self, Frame *frame, Tensor *arguments, Tensor *results) except -1 nogil:
        cdef Call call
        cdef Tensor *slots = NULL
        cdef int i, operand
        try:
            # One allocation holds the slots and, after them, the current step's operand pointers.
            # A Tensor has room for more than 8 pointers.
            slots = empty_tensors(self.slot_count + self.widest_step // 8 + 1)
            for i in range(self.input_count):
                slots[i] = arguments[i]
                arguments[i].dtype, arguments[i].buffer = ABSENT, NULL
            call.frame, call.threads = frame, frame.threads
            call.inputs = <Tensor **>(slots + self.slot_count)
            self.run_steps(&call, slots)
            for i in range(self.output_count):
                operand = self.results[i]
                if operand >= 0:
                    retain(&results[i], &slots[operand])
                else:
                    retain(&results[i], &self.constants[FIRST_CONSTANT - operand])
        finally:
            if slots == NULL:
                release_all(arguments, self.input_count)
            else:
                release_all(slots, self.slot_count)
                free(slots)
        return 0

    def run(self, list arguments, int threads=1, Flag terminate=None,
            int64_t memory_limit=INT64_MAX, observer=None, bint deterministic=False):
        """Returns every result. An exception in a step arrives wrapped in a StepFailure.

        `observer(label, kernel, start_ns, end_ns, inputs, outputs)` is called after each step, in
        subgraphs too. If the step wrote its result over an input, that input's values are gone.
        """
        cdef Frame frame
        if len(arguments) != self.input_count:
            raise errors.InvalidArgument(
                f"{len(arguments)} arguments for {self.input_count} inputs"
            )
        strings, trail = [], []
        frame.threads = max(1, min(threads, <int>MAX_THREADS))
        frame.deterministic = deterministic
        frame.terminate = &(NEVER if terminate is None else terminate).raised
        # Python handles signals on its main thread alone.
        frame.next_signal_check = 0 if PyThread_get_thread_ident() == main_thread else INT64_MAX
        frame.strings, frame.trail = <PyObject *>strings, <PyObject *>trail
        frame.observer = NULL if observer is None else <PyObject *>observer
        if frame.terminate[0]:
            poll(&frame)

        open_account(&frame, memory_limit)
        try:
            return self.run_in(&frame, arguments)
        except Exception as error:
            if trail:
                raise StepFailure(error, trail) from None
            raise
        finally:
            close_account(&frame)

    cdef list run_in(self, Frame *frame, list arguments):
        cdef Tensor *tensors = empty_tensors(self.input_count + self.output_count)
        cdef Tensor *results = tensors + self.input_count
        cdef int i
        try:
            for i in range(self.input_count):
                from_python(frame, arguments[i], &tensors[i])
            with nogil:
                self.invoke(frame, tensors, results)
            return [to_result(&results[i]) for i in range(self.output_count)]
        finally:
            release_all(tensors, self.input_count + self.output_count)
            free(tensors)


cdef int *integers(list values) except NULL:
    cdef int *array = <int *>malloc((len(values) + 1) * sizeof(int))
    cdef int i
    if array == NULL:
        raise MemoryError
    for i in range(len(values)):
        array[i] = values[i]
    return array


cdef class NumpyKernel(Kernel):
    """Runs `function(*inputs)` under the GIL.

    Tensors arrive as read-only arrays, sequences as lists, maps as dicts, and omitted inputs and
    empty optionals as None. It returns one value of those kinds, or a tuple with at least as many
    as the node has outputs, and must not change an input or anything that it has returned.
    """
    cdef readonly object function

    def __init__(self, function):
        self.function = function

    cdef int run(self, Call *call) except -1 nogil:
        with gil:
            call_numpy(self.function, call)
        return 0


cdef int call_numpy(object function, Call *call) except -1:
    cdef int i
    with np.errstate(all="ignore"):
        results = function(*[to_python(call.inputs[i]) for i in range(call.input_count)])
    if not isinstance(results, tuple):
        results = (results,)
    for i in range(min(call.output_count, len(results))):
        from_python(call.frame, results[i], call.outputs[i])
    return 0
