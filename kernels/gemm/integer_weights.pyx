"""Packs 8-bit weights for integer products."""

from libc.stdint cimport INT32_MAX

from ortpy._kernels.runtime.core cimport Storage, ceil_div, round_up

import numpy as np

from ortpy._kernels import errors

# See native/micro/integer_winograd.h. Positions run down a Winograd tile's columns.
TAP_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 12]], np.float32
)
WINOGRAD_TRANSFORM = np.einsum("ia,jb->jiab", TAP_TRANSFORM, TAP_TRANSFORM).reshape(POSITIONS, 9)
WINOGRAD_SUM_LIMIT = 1 << 25
# Transformed weights are eight times as large, so fetching many costs more than Winograd saves.
# Both are by `has_byte_dot`: the slower the direct product, the sooner Winograd tiles pay.
MOST_WINOGRAD_FILTERS = {True: 144 * 144, False: 256 * 256}
FEWEST_WINOGRAD_CHANNELS = {True: 32, False: 16}


cdef class Format:
    pass


cdef class IntegerWeights(Packed):
    """Packs `weights`, [columns, *taps, channels of a group], with a zero point for each column.

    `is_compact` says that no axis is dilated, and `is_unstrided` that none has a stride.
    """

    def __init__(self, Format format not None, weights, zeros, int64_t groups, bint is_compact,
                 bint is_unstrided):
        self.format, self.rank, self.columns = format, weights.ndim - 2, weights.shape[0]
        if groups < 1 or self.columns % groups or not weights.size:
            raise errors.InvalidGraph(f"{self.columns} filters do not divide into {groups} groups")
        if not 0 <= self.rank <= MAX_SPATIAL:
            raise errors.InvalidGraph(f"weights cannot have rank {weights.ndim}")
        for axis, size in enumerate(weights.shape[1:self.rank + 1]):
            self.taps[axis] = size
        self.group_channels = weights.shape[self.rank + 1]
        self.channels = self.group_channels * groups
        self.depthwise = 1 < groups == self.columns == self.channels
        self.groups = 1 if self.depthwise else groups
        self.group_columns = self.columns // self.groups
        self.padded_columns = round_up(self.columns + format.panel_width, 16)
        self.joins_taps = is_compact and groups == 1 and self.rank > 0
        self.run_length = self.group_channels * (self.taps[self.rank - 1] if self.joins_taps else 1)
        self.run_count = weights[0].size // self.run_length
        self.run_steps = ceil_div(self.run_length * format.value_size, WORD)

        zeros = np.broadcast_to(zeros, self.columns).astype(np.int32)
        if weights.dtype == np.uint8:
            weights, zeros = (weights ^ 0x80).view(np.int8), zeros - 128
        self.has_excess = not self.depthwise and format.pack_with_excess != NULL
        self.has_zeros = not self.depthwise and not self.has_excess and zeros.any()
        runs = weights.reshape(self.columns, self.run_count, self.run_length)
        sums = runs.sum((1, 2), np.int32) - zeros * np.int32(runs[0].size)
        if self.depthwise:
            panels = plain_panels(self, runs[:, :, 0] - zeros[:, None])
        elif self.has_excess:
            panels = panels_with_excess(self, runs, zeros)
        else:
            panels = plain_panels(self, words_of(runs, format.value_size))
        winograd_words = None
        if self.joins_taps and is_unstrided and weights.shape[1:self.rank + 1] == (3, 3):
            winograd_words = transformed(format, runs.reshape(self.columns, 9, -1), zeros)
        winograd_panels = [] if winograd_words is None else plain_panels(self, winograd_words)
        store(self, panels, winograd_panels, sums, zeros)

    def layout(self):
        cdef const char *base = <const char *>self.storage.data
        return (
            self.columns, self.padded_columns, self.channels, self.groups, self.group_channels,
            self.group_columns, self.run_count, self.run_length, self.run_steps, self.taps,
            self.rank, self.depthwise, self.joins_taps, self.has_zeros, self.has_excess,
            self.panels - base, self.winograd_panels - base if self.winograd_panels != NULL else 0,
        )

    def adopt(self, layout, Storage storage not None):
        (
            self.columns, self.padded_columns, self.channels, self.groups, self.group_channels,
            self.group_columns, self.run_count, self.run_length, self.run_steps, taps,
            self.rank, self.depthwise, self.joins_taps, self.has_zeros, self.has_excess,
            panels_at, winograd_at,
        ) = layout
        self.taps[:] = taps
        point_into(self, storage, panels_at, winograd_at)


cdef point_into(IntegerWeights w, Storage storage, int64_t panels_at, int64_t winograd_at):
    """Offsets are in bytes; `winograd_at` is 0 if there are no Winograd tile panels."""
    w.storage, w.sums = storage, <int32_t *>storage.data
    w.panel_starts = <int64_t *>(w.sums + 2 * w.padded_columns)
    w.panels = <char *>storage.data + panels_at
    w.winograd_panels = <char *>storage.data + winograd_at if winograd_at else NULL


cdef object words_of(runs, int value_size):
    """[columns, runs, values] as int32 [columns, steps], with each run filling whole words."""
    length = round_up(runs.shape[2], WORD // value_size)
    words = np.zeros((len(runs), runs.shape[1], length), f"i{value_size}")
    words[:, :, :runs.shape[2]] = runs
    return words.view(np.int32).reshape(len(runs), -1)


cdef object transformed(Format format, filters, zeros):
    """The words for products by Winograd tiles, or None unless those are both exact and faster."""
    columns, _, channels = filters.shape
    if not format.has_fast_pairs or columns * channels > MOST_WINOGRAD_FILTERS[format.has_byte_dot]:
        return None
    if channels < FEWEST_WINOGRAD_CHANNELS[format.has_byte_dot] or columns < 16:
        return None
    centred = filters - zeros.astype(np.float32)[:, None, None]  # floats hold all of this exactly
    larger_side = (np.abs(centred).sum((1, 2)) + np.abs(centred.sum((1, 2)))) / 2
    positions = WINOGRAD_TRANSFORM @ centred
    if 255 * int(larger_side.max()) >= WINOGRAD_SUM_LIMIT or np.abs(positions).max() >= 1 << 15:
        return None
    return words_of(positions, 2)


cdef list panel_columns(IntegerWeights w):
    """A slice for each panel of each group."""
    cdef int64_t width = w.format.panel_width, group, first
    return [
        slice(group + first, group + min(first + width, w.group_columns))
        for group in range(0, w.columns, w.group_columns)
        for first in range(0, w.group_columns, width)
    ]


cdef list plain_panels(IntegerWeights w, words):
    """Each is int32 [steps, columns], with the columns in whole vectors."""
    panels = []
    for columns in panel_columns(w):
        panel = words[columns].T
        if panel.shape[1] % w.format.lanes:
            panel = np.zeros((len(panel), round_up(panel.shape[1], w.format.lanes)), np.int32)
            panel[:, :columns.stop - columns.start] = words[columns].T
        panels.append(panel)
    return panels


cdef list panels_with_excess(IntegerWeights w, runs, zeros):
    cdef int64_t windows = w.run_count * ceil_div(w.run_length, EXCESS_WINDOW), size
    if windows * EXCESS_WINDOW > INT32_MAX:
        raise errors.InvalidGraph(f"a filter of {runs[0].size} weights is too large")
    room = np.zeros(windows * w.format.panel_width * EXCESS_ROOM // WORD, np.int32)
    panels, zeros = [], zeros.astype(np.int16)[:, None, None]
    for columns in panel_columns(w):
        centred = np.subtract(runs[columns], zeros[columns], dtype=np.int16, order="C")
        size = w.format.pack_with_excess(<int16_t *><size_t>centred.ctypes.data, len(centred),
                                         w.run_count, w.run_length,
                                         <char *><size_t>room.ctypes.data)
        panels.append(room[:round_up(size // WORD, w.format.lanes)].copy())
    return panels


cdef store(IntegerWeights w, list panels, list winograd_panels, sums, zeros):
    """All in the order of use, since a kernel fetches whatever follows what it is reading."""
    cdef int64_t starts_at = 2 * w.padded_columns
    cdef int64_t at = starts_at + round_up(2 * (len(panels) + 1), 16)
    cdef int64_t panels_at = at + sum([panel.size for panel in winograd_panels])
    starts = np.cumsum([0] + [panel.nbytes for panel in panels], dtype=np.int64)
    point_into(w, Storage(panels_at * WORD + starts[len(panels)]), panels_at * WORD,
               at * WORD if winograd_panels else 0)
    memory = np.frombuffer(w.storage, np.int32)
    memory[:at] = 0
    memory[:w.columns], memory[w.padded_columns:][:w.columns] = sums, zeros
    memory[starts_at:][:2 * len(starts)] = starts.view(np.int32)
    for panel in winograd_panels + panels:
        memory[at:at + panel.size].reshape(panel.shape)[...] = panel
        at += panel.size
