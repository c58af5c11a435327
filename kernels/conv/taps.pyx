"""Tables of pointers to the input pixels under a window."""

from ortpy._kernels.conv.window cimport Axis


cdef int64_t input_line(const Geometry *geometry, int64_t line, int64_t outer_tap) noexcept nogil:
    cdef int64_t found = 0, lines = 1, at
    cdef const Axis *axis
    cdef int i
    for i in range(geometry.rank - 2, -1, -1):
        axis = &geometry.axes[i]
        at = line % axis.output * axis.stride + outer_tap % axis.taps * axis.dilation
        at -= axis.pad_before
        if at < 0 or at >= axis.input:
            return -1
        found += at * lines
        lines *= axis.input
        line //= axis.output
        outer_tap //= axis.taps
    return found + line * lines


cdef void locate_taps(const void *context, const float **table, int64_t row, int64_t rows,
                      int64_t tap, int64_t taps) noexcept nogil:
    cdef const Taps *source = <const Taps *>context
    cdef Axis last = source.geometry.axes[source.geometry.rank - 1]
    cdef int64_t line = row // last.output, start = row % last.output, done = 0
    cdef int64_t pixel_bytes = source.pixel_bytes, count, found = 0, inner, outer, t, i, at
    cdef const char *padding = source.padding
    cdef const char *base
    cdef const char **entries
    cdef size_t limit
    while done < rows:
        count = min(last.output - start, rows - done)
        outer, inner = tap // last.taps, tap % last.taps
        for t in range(taps):
            if t == 0 or inner == 0:
                found = input_line(source.geometry, line, outer)
            limit = last.input if found >= 0 else 0
            base = source.input + max(found, 0) * last.input * pixel_bytes
            entries = <const char **>table + t * rows + done
            at = start * last.stride + inner * last.dilation - last.pad_before
            for i in range(count):
                entries[i] = base + at * pixel_bytes if <size_t>at < limit else padding
                at += last.stride
            inner += 1
            if inner == last.taps:
                outer, inner = outer + 1, 0
        line, start, done = line + 1, 0, done + count
