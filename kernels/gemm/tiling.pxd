# How every matrix product, of whatever element type, is cut up for the caches and the threads.
#
# The output is cut into blocks of rows, small enough to stay in cache while the weights pass, and
# into panels of columns, each as wide as the register tile. An item is one block times one panel.
# Items are numbered by block, then by group, then by panel, and a task is a run of them.
#
# Take [197, 768] times [768, 3072], with tiles of 6 rows by 64 columns, on two threads:
#
#     t = tiling(197, 6, 120, 1, 48)     2 blocks, of rows 0 to 95 and 96 to 196: 96 items
#     share_items(&t, 3, 1)              3 tasks of 32 items
#     parallel_for(call, t.tasks, ...)
#
# Task 1 then has items 32 to 63, and meets them as two pieces:
#
#     piece = start_task(&t, 1)
#     while next_piece(&t, &piece):      rows 0 to 95 with panels 32 to 47,
#         ...                            then rows 96 to 196 with panels 0 to 15

from libc.stdint cimport int64_t

from ortpy._kernels.runtime.core cimport ceil_div


cdef struct Tiling:
    int64_t rows
    int64_t row_step  # blocks start at its multiples, so that only the last ends in a low tile
    int64_t row_blocks
    int64_t groups  # independent products side by side, as in a grouped convolution
    int64_t panels  # in each group
    int64_t tasks


# The part of a task that lies within one block of rows and one group.
cdef struct Piece:
    int64_t block, row, rows
    int64_t group, first_panel, end_panel
    bint has_new_rows  # the task's previous piece, if any, had other rows
    int64_t next_item, end_item


# One task, with as few blocks as have at most `most_rows` rows, rounded down to whole steps.
cdef inline Tiling tiling(int64_t rows, int64_t row_step, int64_t most_rows, int64_t groups,
                          int64_t panels) noexcept nogil:
    cdef int64_t blocks = ceil_div(ceil_div(rows, row_step), max(most_rows // row_step, 1))
    return Tiling(rows, row_step, blocks, groups, panels, 1)


# How many tasks `work` deserves; `least`, in the same unit, is worth handing to another thread.
# Short work is one task a thread, so that each finds its rows in its own cache. Each `ample` that a
# thread has to do adds a task, up to four, which evens out the threads' speeds.
cdef inline int64_t task_count(double work, int threads, double least,
                               double ample) noexcept nogil:
    cdef int64_t tasks = <int64_t>max(min(work / least, <double>threads), 1.0)
    return tasks * <int64_t>min(work / threads / ample + 1, 4.0) if tasks > 1 else 1


# Makes up to `tasks` tasks. Rows are cut finer until the items divide evenly, or until each task
# has `enough` of them. Every further block reads all the weights again.
cdef inline void share_items(Tiling *t, int64_t tasks, int64_t enough) noexcept nogil:
    cdef int64_t steps = ceil_div(t.rows, t.row_step)
    while t.row_blocks < steps and item_count(t) % tasks and item_count(t) < enough * tasks:
        t.row_blocks += 1
    t.tasks = min(tasks, item_count(t))


# Whether whole blocks of rows would leave some of many threads with much more than others. Sixteen
# threads get 12 or 18 each of 197 rows, and so must share out the panels too.
cdef inline bint has_too_few_rows(const Tiling *t, int64_t tile_rows, int threads) noexcept nogil:
    return threads > 2 and t.groups * t.panels > 1 and t.rows < 8 * tile_rows * threads


# Makes each task one piece, by cutting the panels of each block and group into `runs` runs.
cdef inline void share_pieces(Tiling *t, int64_t runs) noexcept nogil:
    t.tasks = t.row_blocks * t.groups * min(runs, t.panels)


cdef inline int64_t item_count(const Tiling *t) noexcept nogil:
    return t.row_blocks * t.groups * t.panels


# The most rows that a block can have, for sizing scratch space.
cdef inline int64_t block_rows(const Tiling *t) noexcept nogil:
    return ceil_div(ceil_div(t.rows, t.row_step), t.row_blocks) * t.row_step


# Where part `part` of `parts` nearly equal parts begins: total * part // parts, with no overflow.
cdef inline int64_t part_start(int64_t total, int64_t part, int64_t parts) noexcept nogil:
    if part == 0 or part == parts:  # saves small products the divisions
        return total if part else 0
    return total // parts * part + total % parts * part // parts


cdef inline int64_t block_start(const Tiling *t, int64_t block) noexcept nogil:
    if block == 0 or block == t.row_blocks:
        return t.rows if block else 0
    return part_start(ceil_div(t.rows, t.row_step), block, t.row_blocks) * t.row_step


cdef inline Piece start_task(const Tiling *t, int64_t task) noexcept nogil:
    return Piece(-1, 0, 0, 0, 0, 0, False, part_start(item_count(t), task, t.tasks),
                 part_start(item_count(t), task + 1, t.tasks))


# Moves on to the task's next piece, which is never empty; false when there is none.
cdef inline bint next_piece(const Tiling *t, Piece *piece) noexcept nogil:
    cdef int64_t previous = piece.block, line
    while piece.next_item < piece.end_item:
        line, piece.first_panel = piece.next_item // t.panels, piece.next_item % t.panels
        piece.block, piece.group = line // t.groups, line % t.groups
        piece.end_panel = min(t.panels, piece.first_panel + piece.end_item - piece.next_item)
        piece.next_item += piece.end_panel - piece.first_panel
        piece.row = block_start(t, piece.block)
        piece.rows = block_start(t, piece.block + 1) - piece.row
        piece.has_new_rows = piece.block != previous
        if piece.rows:
            return True
    return False
