# distutils: sources = kernels/native/micro/support_vectors.c
"""Support vector machines, as libsvm defines them."""

from libc.math cimport exp, fabs
from libc.stdint cimport int64_t
from libc.string cimport memset

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, Call, Isa, Kernel, Packed, Tensor, active_isa, ceil_div, checked_product,
    checked_sum, expect_rank, expect_type, parallel_ranges, round_up, set_shape,
)

from ortpy._kernels import errors


cdef extern from "micro/support_vectors.h" nogil:
    enum:
        SVM_PANEL, SVM_ROWS
    ctypedef struct SupportVectors:
        const float *panels
        int64_t panel_count, features
        int kind
        float gamma, offset, degree
    ctypedef struct SupportVectorOps:
        void (*similarities)(float *, const float *, int, const SupportVectors *) noexcept nogil
        double (*dot)(const float *, const float *, int64_t) noexcept nogil
    const SupportVectorOps *support_vectors_for(Isa isa)


cdef const SupportVectorOps *ops = support_vectors_for(active_isa())
cdef double LEAST_PROBABILITY = 1e-7

PANEL = SVM_PANEL


cdef struct Machine:
    SupportVectors vectors
    const float *weights  # [max(classes - 1, 1), vectors]
    const int64_t *starts  # of each class's vectors, and their end
    const double *rho
    const double *calibration  # the slope and shift of each pair's sigmoid, or NULL
    int64_t classes  # 1 for a regressor
    int64_t width  # of a row of scores
    int64_t space_bytes  # for one thread


cdef void minimise(const double *form, double *p, int64_t n, double *slopes) noexcept nogil:
    """Coordinate descent on p' form p over the simplex, stopping where libsvm does."""
    cdef int64_t i, j
    cdef double value, worst, step, shrink
    for _ in range(100):
        value = worst = 0
        for i in range(n):
            slopes[i] = 0
            for j in range(n):
                slopes[i] += form[i * n + j] * p[j]
            value += p[i] * slopes[i]
        for i in range(n):
            worst = max(worst, fabs(slopes[i] - value))
        if worst < 0.005 / n:
            return
        for i in range(n):
            step = (value - slopes[i]) / form[i * n + i]
            shrink = 1 / (1 + step)
            value = (value + step * (step * form[i * n + i] + 2 * slopes[i])) * shrink * shrink
            p[i] += step
            for j in range(n):
                slopes[j] = (slopes[j] + step * form[i * n + j]) * shrink
                p[j] *= shrink


cdef inline double weighted(const Machine *machine, const float *similarities, int64_t owner,
                            int64_t row) noexcept nogil:
    """The sum over the vectors of one class, with that row of the weights."""
    cdef int64_t start = machine.starts[owner]
    return ops.dot(machine.weights + row * machine.starts[machine.classes] + start,
                   similarities + start, machine.starts[owner + 1] - start)


cdef int64_t classify(const Machine *machine, const float *similarities, float *scores,
                      double *space) noexcept nogil:
    """One class against another, for each pair. Returns the class with the most wins.

    Probabilities are coupled from the pairs' by the second method of Wu, Lin and Weng (2004).
    """
    cdef int64_t i, j, pair = 0, winner = 0, n = machine.classes
    cdef double *wins = space
    cdef double *p = wins + n
    cdef double *form = p + n
    cdef double value, chance
    memset(space, 0, (n * (n + 2) if machine.calibration != NULL else n) * sizeof(double))
    for i in range(n):
        for j in range(i + 1, n):
            value = weighted(machine, similarities, i, j - 1) + machine.rho[pair]
            value += weighted(machine, similarities, j, i)
            wins[i if value > 0 else j] += 1
            if machine.calibration != NULL:
                value = value * machine.calibration[2 * pair] + machine.calibration[2 * pair + 1]
                chance = min(max(1 / (1 + exp(value)), LEAST_PROBABILITY), 1 - LEAST_PROBABILITY)
                form[i * n + j] = form[j * n + i] = -chance * (1 - chance)
                form[i * n + i] += (1 - chance) * (1 - chance)
                form[j * n + j] += chance * chance
            elif n == 2:
                scores[0], scores[1] = <float>-value, <float>value
            else:
                scores[pair] = <float>value
            pair += 1
        winner = i if wins[i] > wins[winner] else winner
    if machine.calibration != NULL:
        for i in range(n):
            p[i] = 1.0 / n
        minimise(form, p, n, wins)
        for i in range(n):
            scores[i] = <float>p[i]
    return winner


cdef void decide(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Machine *machine = <Machine *>call.plan
    cdef const Tensor *x = call.inputs[0]
    cdef float *scores = <float *>call.outputs[0].data
    cdef float *similarities = <float *>(call.scratch + worker * machine.space_bytes)
    cdef int64_t block, row, first, stride = machine.vectors.panel_count * SVM_PANEL
    cdef int rows
    for block in range(begin, end):
        first = block * SVM_ROWS
        rows = <int>min(x.shape[0] - first, <int64_t>SVM_ROWS)
        ops.similarities(similarities, <float *>x.data + first * x.shape[1], rows, &machine.vectors)
        for row in range(rows):
            if machine.classes == 1:
                scores[first + row] = <float>(
                    weighted(machine, similarities + row * stride, 0, 0) + machine.rho[0])
            else:
                (<int64_t *>call.outputs[1].data)[first + row] = classify(
                    machine, similarities + row * stride, scores + (first + row) * machine.width,
                    <double *>(similarities + SVM_ROWS * stride))


cdef class SupportVectorMachine(Kernel):
    """Gives scores and, for a classifier, the winning class's number.

    The tables are those of `Machine`, and `parameters` are the kind, gamma, offset and degree.
    """
    cdef Machine machine
    cdef tuple owners

    def __init__(self, Packed panels, Packed weights, Packed starts, Packed rho, Packed calibration,
                 int64_t features, tuple parameters):
        cdef Machine *m = &self.machine
        self.owners = panels, weights, starts, rho, calibration
        bounds = memoryview(starts.storage).cast("q").tolist()
        classes, count = len(bounds) - 1, bounds[len(bounds) - 1]
        pairs, padded = max(classes * (classes - 1) // 2, 1), count + -count % PANEL
        if (classes < 1 or bounds[0] or bounds != sorted(bounds) or rho.storage.size != 8 * pairs
                or calibration.storage.size not in (0, 16 * pairs)
                or panels.storage.size != 4 * padded * features
                or weights.storage.size != 4 * count * max(classes - 1, 1)):
            raise errors.InvalidGraph("coefficients and rho do not fit the support vectors")
        m.vectors.panels, m.weights = <float *>panels.storage.data, <float *>weights.storage.data
        m.vectors.panel_count, m.vectors.features = padded // PANEL, features
        m.vectors.kind, m.vectors.gamma, m.vectors.offset, m.vectors.degree = parameters
        m.starts, m.rho = <int64_t *>starts.storage.data, <double *>rho.storage.data
        m.calibration = <double *>calibration.storage.data if calibration.storage.size else NULL
        m.classes, m.width = classes, classes if classes == 2 or m.calibration != NULL else pairs
        space_bytes = checked_sum(4 * SVM_ROWS * padded, 8 * classes * (classes + 2))
        m.space_bytes = round_up(space_bytes, 64)

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef const Tensor *x = call.inputs[0]
        cdef int64_t shape[2]
        expect_type(x, FLOAT32, "the input")
        expect_rank(x, 2, "the input")
        if x.shape[1] != self.machine.vectors.features:
            with gil:
                raise errors.InvalidArgument(
                    f"rows must have {self.machine.vectors.features} features, "
                    f"but have {x.shape[1]}"
                )
        (<Machine *>call.plan)[0] = self.machine
        call.scratch_size = checked_product(self.machine.space_bytes, call.threads)
        shape[0], shape[1] = x.shape[0], self.machine.width
        if self.machine.classes > 1:
            set_shape(call.outputs[1], INT64, 1, shape)
        return set_shape(call.outputs[0], FLOAT32, 2, shape)

    cdef int run(self, Call *call) except -1 nogil:
        cdef double cost = self.machine.vectors.panel_count * (self.machine.vectors.features + 20.0)
        parallel_ranges(call, ceil_div(call.inputs[0].shape[0], SVM_ROWS), 2 * cost, decide, call)
        return 0
