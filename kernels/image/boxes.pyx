"""Non-maximum suppression."""

from libc.stdint cimport INT32_MAX, int32_t, int64_t

from ortpy._kernels.runtime.core cimport (
    FLOAT32, INT64, Call, Kernel, Tensor, allocate, checked_product, checked_sum, describe,
    expect_rank, expect_type, optional_input, parallel_ranges, read_integer, set_shape,
)

from ortpy._kernels import errors


cdef struct Box:
    float top, left, bottom, right, area


cdef struct Candidate:
    float score
    int32_t index


# A group is one class of one image.
cdef struct Plan:
    int64_t groups, classes, boxes, limit
    float overlap, least_score
    bint centred, has_least_score
    Candidate *heaps  # for each worker
    Box *kept  # for each worker
    int32_t *chosen  # for each group: how many, then which


cdef inline bint precedes(Candidate a, Candidate b) noexcept nogil:
    return a.score > b.score or (a.score == b.score and a.index < b.index)


cdef void sift_down(Candidate *heap, int64_t count, int64_t at) noexcept nogil:
    cdef Candidate moving = heap[at]
    cdef int64_t child = 2 * at + 1
    while child < count:
        child += child + 1 < count and precedes(heap[child + 1], heap[child])
        if not precedes(heap[child], moving):
            break
        heap[at] = heap[child]
        at, child = child, 2 * child + 1
    heap[at] = moving


cdef inline Box box_at(const float *p, bint centred) noexcept nogil:
    cdef float half = 0.5
    cdef Box box
    if centred:
        box = Box(p[1] - p[3] * half, p[0] - p[2] * half, p[1] + p[3] * half, p[0] + p[2] * half, 0)
    else:
        box = Box(min(p[0], p[2]), min(p[1], p[3]), max(p[0], p[2]), max(p[1], p[3]), 0)
    box.area = (box.bottom - box.top) * (box.right - box.left)
    return box


cdef inline bint is_covered(Box box, const Box *kept, int64_t count, float overlap) noexcept nogil:
    cdef float height, width, common
    cdef int64_t i
    for i in range(count):
        height = min(box.bottom, kept[i].bottom) - max(box.top, kept[i].top)
        width = min(box.right, kept[i].right) - max(box.left, kept[i].left)
        common = height * width
        if min(height, width) > 0 and common / (box.area + kept[i].area - common) > overlap:
            return True
    return False


cdef void suppress(void *context, int64_t begin, int64_t end, int worker) noexcept nogil:
    cdef const Call *call = <Call *>context
    cdef const Plan *plan = <Plan *>call.plan
    cdef Candidate *heap = plan.heaps + worker * plan.boxes
    cdef Box *kept = plan.kept + worker * plan.limit
    cdef const float *scores
    cdef const float *boxes
    cdef int32_t *chosen
    cdef int64_t group, i, left, count
    for group in range(begin, end):
        scores = <float *>call.inputs[1].data + group * plan.boxes
        boxes = <float *>call.inputs[0].data + group // plan.classes * plan.boxes * 4
        chosen = plan.chosen + group * (plan.limit + 1)
        left = count = 0
        for i in range(plan.boxes):
            if not plan.has_least_score or scores[i] > plan.least_score:
                heap[left] = Candidate(scores[i], <int32_t>i)
                left += 1
        for i in range(left // 2 - 1, -1, -1):
            sift_down(heap, left, i)
        while left and count < plan.limit:
            kept[count] = box_at(boxes + <int64_t>heap[0].index * 4, plan.centred)
            if not is_covered(kept[count], kept, count, plan.overlap):
                count += 1
                chosen[count] = heap[0].index
            left -= 1
            heap[0] = heap[left]
            sift_down(heap, left, 0)
        chosen[0] = <int32_t>count


cdef int read_threshold(const Tensor *tensor, float *value, const char *role) except -1 nogil:
    """Returns whether there is one."""
    if tensor == NULL or tensor.size == 0:
        return False
    expect_type(tensor, FLOAT32, role)
    value[0] = (<float *>tensor.data)[0]
    return True


cdef class NonMaxSuppression(Kernel):
    cdef bint centred

    def __init__(self, bint centred):
        self.centred = centred

    cdef int prepare(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef const Tensor *boxes = call.inputs[0]
        cdef const Tensor *scores = call.inputs[1]
        expect_type(boxes, FLOAT32, "boxes")
        expect_rank(boxes, 3, "boxes")
        expect_type(scores, FLOAT32, "scores")
        expect_rank(scores, 3, "scores")
        if (boxes.shape[0] != scores.shape[0] or boxes.shape[1] != scores.shape[2]
                or boxes.shape[2] != 4 or boxes.shape[1] > INT32_MAX):
            with gil:
                raise errors.InvalidArgument(
                    "boxes must be [batch, n, 4] and scores [batch, classes, n], but they are "
                    f"{describe(boxes)} and {describe(scores)}"
                )
        plan.classes, plan.boxes, plan.centred = scores.shape[1], scores.shape[2], self.centred
        plan.limit, plan.overlap = 0, 0
        if optional_input(call, 2) != NULL and call.inputs[2].size:
            read_integer(call.inputs[2], &plan.limit, "max_output_boxes_per_class")
        plan.limit = min(max(plan.limit, 0), plan.boxes)
        plan.groups = scores.shape[0] * plan.classes if plan.limit else 0
        read_threshold(optional_input(call, 3), &plan.overlap, "iou_threshold")
        plan.has_least_score = read_threshold(optional_input(call, 4), &plan.least_score,
                                              "score_threshold")
        if not 0 <= plan.overlap <= 1:
            with gil:
                raise errors.InvalidArgument(f"iou_threshold is {plan.overlap}, not from 0 to 1")
        call.scratch_size = checked_sum(
            call.threads * (plan.boxes * sizeof(Candidate) + plan.limit * sizeof(Box)),
            checked_product(plan.groups, (plan.limit + 1) * sizeof(int32_t)),
        )
        return 0

    cdef int run(self, Call *call) except -1 nogil:
        cdef Plan *plan = <Plan *>call.plan
        cdef int64_t[2] shape = [0, 3]
        cdef const int32_t *chosen
        cdef int64_t group, i
        plan.heaps = <Candidate *>call.scratch
        plan.kept = <Box *>(plan.heaps + call.threads * plan.boxes)
        plan.chosen = <int32_t *>(plan.kept + call.threads * plan.limit)
        parallel_ranges(call, plan.groups, 2.0 * plan.boxes, suppress, call)
        for group in range(plan.groups):
            shape[0] += plan.chosen[group * (plan.limit + 1)]
        set_shape(call.outputs[0], INT64, 2, shape)
        allocate(call.frame, call.outputs[0])
        cdef int64_t *row = <int64_t *>call.outputs[0].data
        for group in range(plan.groups):
            chosen = plan.chosen + group * (plan.limit + 1)
            for i in range(1, chosen[0] + 1):
                row[0], row[1], row[2] = group // plan.classes, group % plan.classes, chosen[i]
                row += 3
        return 0
