"""DFT and STFT of any length, computed in double precision.

Lengths with small prime factors use Stockham's FFT, which needs no reordering. Others use
Bluestein's method, which turns the transform into a convolution of a power-of-two length.
"""

from libc.math cimport M_PI, cos, sin
from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, FLOAT64, MAX_RANK, Call, Kernel, Tensor, checked_axis, checked_product, describe,
    expect_rank, expect_type, optional_input, parallel_ranges, read_integer, set_shape, span,
)
from ortpy._kernels.tensor.reals cimport load_real, store_real

from ortpy._kernels import errors


cdef enum:
    MAX_RADIX = 31


cdef struct Complex:
    double re, im


cdef inline Complex plus(Complex a, Complex b) noexcept nogil:
    return Complex(a.re + b.re, a.im + b.im)


cdef inline Complex minus(Complex a, Complex b) noexcept nogil:
    return Complex(a.re - b.re, a.im - b.im)


cdef inline Complex times(Complex a, Complex b) noexcept nogil:
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


cdef inline Complex conjugate(Complex a) noexcept nogil:
    return Complex(a.re, -a.im)


cdef inline Complex turn(int64_t part, int64_t whole) noexcept nogil:
    """exp(-2 pi i part / whole)"""
    cdef double angle = 2 * M_PI * part / whole
    return Complex(cos(angle), -sin(angle))


cdef struct Transform:
    int64_t length
    int64_t padded  # the length of the FFT that computes it
    Complex *roots  # of unity, `padded` of them
    Complex *chirp
    Complex *filter  # the spectrum of the conjugate chirp


cdef int64_t first_radix(int64_t length) noexcept nogil:
    cdef int64_t radix
    if length % 4 == 0:
        return 4
    for radix in range(2, MAX_RADIX + 1):
        if length % radix == 0:
            return radix
    return 0


cdef int64_t padded_length(int64_t length) noexcept nogil:
    cdef int64_t rest = length, padded = 1
    while first_radix(rest):
        rest //= first_radix(rest)
    while padded < 2 * length:
        padded *= 2
    return length if rest == 1 else padded


cdef Complex *fft(const Transform *t, Complex *x, Complex *y) noexcept nogil:
    """Overwrites both buffers, and returns the one that holds the result."""
    cdef int64_t rest = t.padded, stride = 1, radix, group
    while rest > 1:
        radix = first_radix(rest)
        rest //= radix
        for group in range(rest):
            butterflies(t, radix, x + group * stride, rest * stride, y + radix * group * stride,
                        stride, group * stride)
        x, y, stride = y, x, stride * radix
    return x


cdef inline void butterflies(const Transform *t, int64_t radix, const Complex *x, int64_t gap,
                             Complex *y, int64_t count, int64_t twiddle) noexcept nogil:
    """`count` small transforms side by side, whose inputs are `gap` and outputs `count` apart."""
    cdef const Complex *roots = t.roots
    cdef Complex sums[MAX_RADIX]
    cdef Complex differences[MAX_RADIX]
    cdef Complex a, b, c, d
    cdef int64_t q, j, k, root
    if radix == 2:
        for q in range(count):
            y[q] = plus(x[q], x[q + gap])
            y[q + count] = times(minus(x[q], x[q + gap]), roots[twiddle])
    elif radix == 4:
        for q in range(count):
            a, b = plus(x[q], x[q + 2 * gap]), minus(x[q], x[q + 2 * gap])
            c, d = plus(x[q + gap], x[q + 3 * gap]), minus(x[q + gap], x[q + 3 * gap])
            d = Complex(d.im, -d.re)
            y[q] = plus(a, c)
            y[q + count] = times(plus(b, d), roots[twiddle])
            y[q + 2 * count] = times(minus(a, c), roots[2 * twiddle])
            y[q + 3 * count] = times(minus(b, d), roots[3 * twiddle])
    else:  # an odd prime: outputs k and radix - k share their cosine and sine terms
        for q in range(count):
            a = x[q]
            for j in range(1, radix // 2 + 1):
                sums[j] = plus(x[q + j * gap], x[q + (radix - j) * gap])
                differences[j] = minus(x[q + j * gap], x[q + (radix - j) * gap])
                a = plus(a, sums[j])
            y[q] = a
            for k in range(1, radix // 2 + 1):
                a, b, root = x[q], Complex(0, 0), 0
                for j in range(1, radix // 2 + 1):
                    root += k if root + k < radix else k - radix
                    c = roots[root * gap]
                    a = plus(a, Complex(sums[j].re * c.re, sums[j].im * c.re))
                    b = plus(b, Complex(-differences[j].im * c.im, differences[j].re * c.im))
                y[q + k * count] = times(plus(a, b), roots[k * twiddle])
                y[q + (radix - k) * count] = times(minus(a, b), roots[(radix - k) * twiddle])


cdef void set_up(Transform *t, Complex *space) noexcept nogil:
    """Takes 4 * padded values of space."""
    cdef int64_t i, square = 0
    t.roots, t.chirp, t.filter = space, space + t.padded, space + 2 * t.padded
    t.roots[0] = Complex(1, 0)
    for i in range(1, t.padded // 2 + 1):
        t.roots[i] = turn(i, t.padded)
        t.roots[t.padded - i] = conjugate(t.roots[i])
    if t.padded == t.length:
        return
    memset(t.filter, 0, t.padded * sizeof(Complex))
    for i in range(t.length):
        t.chirp[i] = turn(square, 2 * t.length)
        t.filter[i] = Complex(t.chirp[i].re / t.padded, -t.chirp[i].im / t.padded)
        t.filter[(t.padded - i) % t.padded] = t.filter[i]
        square = (square + 2 * i + 1) % (2 * t.length)
    t.filter = fft(t, t.filter, space + 3 * t.padded)


cdef Complex *transform(const Transform *t, Complex *space) noexcept nogil:
    """The signal is at the start of 2 * padded values of space, and zero beyond its length."""
    cdef Complex *x
    cdef int64_t i
    if t.padded == t.length:
        return fft(t, space, space + t.padded)
    for i in range(t.length):
        space[i] = times(space[i], t.chirp[i])
    x = fft(t, space, space + t.padded)
    for i in range(t.padded):
        space[i] = conjugate(times(x[i], t.filter[i]))
    x = fft(t, space, space + t.padded)
    for i in range(t.length):
        x[i] = times(conjugate(x[i]), t.chirp[i])
    return x


# Signals are numbered [outer, frames, inner]. Strides are in samples.
cdef struct Job:
    Transform transform
    const Tensor *x
    const Tensor *window
    Tensor *y
    int64_t outer, frames, inner, samples, frame_step, bins
    int64_t parts  # of an input sample: 1 if real, 2 if complex
    bint inverse, onesided
    Complex *workspaces


cdef int count_parts(const Tensor *x, bint is_bare) except -1 nogil:
    if x.dtype != FLOAT64:
        expect_type(x, FLOAT32, "the signal")
    if is_bare:
        return 1
    if x.rank < 2 or not 1 <= x.shape[x.rank - 1] <= 2:
        with gil:
            raise errors.InvalidArgument(
                f"the signal's last axis must have length 1 (real) or 2 (complex), and follow "
                f"another, but the signal is {describe(x)}"
            )
    return x.shape[x.rank - 1]


cdef int plan_transform(Call *call, Job *job, int64_t length) except -1 nogil:
    if length < 1:
        with gil:
            raise errors.InvalidArgument(f"the transform's length must be positive, not {length}")
    if job.onesided and job.parts != 1 + job.inverse:
        with gil:
            raise errors.InvalidArgument(
                f"this one-sided transform needs {'complex' if job.inverse else 'real'} input"
            )
    job.transform.length = length
    job.transform.padded = padded_length(checked_product(length, 1))
    job.bins = length // 2 + 1 if job.onesided and not job.inverse else length
    call.scratch_size = checked_product(job.transform.padded,
                                        (4 + 2 * call.threads) * sizeof(Complex))
    return 0


cdef class Fourier(Kernel):
    cdef bint inverse, onesided

    def __init__(self, bint inverse, bint onesided):
        self.inverse, self.onesided = inverse, onesided

    cdef int run(self, Call *call) except -1 nogil:
        cdef Job *job = <Job *>call.plan
        set_up(&job.transform, <Complex *>call.scratch)
        job.y, job.workspaces = call.outputs[0], <Complex *>call.scratch + 4 * job.transform.padded
        parallel_ranges(call, job.outer * job.frames * job.inner, 10.0 * job.transform.padded,
                        transform_signals, job)
        return 0


cdef class Dft(Fourier):
    """Inputs: the signal, and optionally the length and the axis."""

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        cdef bint gives_real = self.inverse and self.onesided
        cdef int64_t shape[MAX_RANK]
        cdef int64_t axis = -2, length, i
        job.parts = count_parts(x, False)
        if optional_input(call, 2) != NULL:
            read_integer(call.inputs[2], &axis, "axis")
        axis = checked_axis(axis, x.rank)
        if axis == x.rank - 1:
            with gil:
                raise errors.InvalidArgument("the last axis holds complex parts, not a signal")
        length = 2 * (x.shape[axis] - 1) if gives_real else x.shape[axis]
        if optional_input(call, 1) != NULL:
            read_integer(call.inputs[1], &length, "dft_length")
        job.x, job.window, job.inverse, job.onesided = x, NULL, self.inverse, self.onesided
        job.outer, job.inner = span(x, 0, axis), span(x, axis + 1, x.rank - 1)
        job.samples, job.frames, job.frame_step = x.shape[axis], 1, 0
        plan_transform(call, job, length)
        for i in range(x.rank):
            shape[i] = job.bins if i == axis else x.shape[i]
        shape[x.rank - 1] = 1 if gives_real else 2
        return set_shape(call.outputs[0], x.dtype, x.rank, shape)


cdef class Stft(Fourier):
    """Inputs: the signal, the step between frames, and optionally a window and a frame length."""

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Tensor *x = call.inputs[0]
        cdef Job *job = <Job *>call.plan
        cdef int64_t length
        job.parts = count_parts(x, x.rank == 2)  # PyTorch leaves out a real signal's last axis
        if x.rank != 2:
            expect_rank(x, 3, "the signal")
        job.x, job.window = x, optional_input(call, 2)
        job.inverse, job.onesided = False, self.onesided
        job.outer, job.samples, job.inner = x.shape[0], x.shape[1], 1
        read_integer(call.inputs[1], &job.frame_step, "frame_step")
        length = job.samples
        if job.window != NULL:
            expect_type(job.window, x.dtype, "window")
            expect_rank(job.window, 1, "window")
            length = job.window.size
        if optional_input(call, 3) != NULL:
            read_integer(call.inputs[3], &length, "frame_length")
        if job.window != NULL and job.window.size != length:
            with gil:
                raise errors.InvalidArgument(
                    f"frame_length is {length}, but the window has {job.window.size} values"
                )
        if job.frame_step < 1 or length > job.samples:
            with gil:
                raise errors.InvalidArgument(
                    f"cannot cut {job.samples} samples into frames of {length}, "
                    f"{job.frame_step} apart"
                )
        plan_transform(call, job, length)
        job.frames = (job.samples - length) // job.frame_step + 1
        return set_shape(call.outputs[0], x.dtype, 4, [job.outer, job.frames, job.bins, 2])


cdef void transform_signals(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Job *job = <Job *>context
    cdef Complex *space = job.workspaces + 2 * job.transform.padded * worker
    cdef int64_t length = job.transform.length, inner = job.inner, signal, frame, first, i
    cdef Complex *result
    for signal in range(begin, end):
        frame = signal // inner
        first = frame // job.frames * job.samples + frame % job.frames * job.frame_step
        load_signal(job, first * inner + signal % inner, space)
        result = transform(&job.transform, space)
        for i in range(length if job.inverse else 0):
            result[i] = Complex(result[i].re / length, -result[i].im / length)
        if job.parts == 1:  # the sign of a rounding error would decide between phases pi and -pi
            result[0].im = 0
            if length % 2 == 0:
                result[length // 2].im = 0
        store_signal(job, frame * job.bins * inner + signal % inner, result)


cdef void load_signal(const Job *job, int64_t first, Complex *signal) noexcept nogil:
    """The inverse transform is the conjugate of the transform of the conjugate."""
    cdef int64_t length = job.transform.length, parts = job.parts, part, i
    cdef bint is_half = job.inverse and job.onesided
    cdef int64_t count = min(job.samples, length // 2 + 1 if is_half else length)
    cdef double value
    memset(signal, 0, job.transform.padded * sizeof(Complex))
    for part in range(parts):
        for i in range(count):
            value = load_real(job.x.data, job.x.dtype, (first + i * job.inner) * parts + part)
            if job.window != NULL:
                value *= load_real(job.window.data, job.window.dtype, i)
            (<double *>signal)[2 * i + part] = -value if part and job.inverse else value
    for i in range(1, (length + 1) // 2 if is_half else 0):
        signal[length - i] = conjugate(signal[i])


cdef void store_signal(const Job *job, int64_t first, const Complex *signal) noexcept nogil:
    cdef int64_t parts = job.y.shape[job.y.rank - 1], part, i
    for part in range(parts):
        for i in range(job.bins):
            store_real(job.y.data, job.y.dtype, (first + i * job.inner) * parts + part,
                       (<const double *>signal)[2 * i + part])
