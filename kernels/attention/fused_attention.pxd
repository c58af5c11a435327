from libc.stdint cimport int64_t


cdef extern from "micro/attention.h" nogil:
    enum:
        ATTENTION_ROWS, ATTENTION_MASKS
        ZERO_NO_ROWS, ZERO_HIDDEN_ROWS, ZERO_NAN_ROWS
        STORED_FLOAT32, STORED_FLOAT16, STORED_BFLOAT16, STORED_INT8

    ctypedef struct RowSoftmax:
        float peak, total

    ctypedef struct MaskRule:
        int is_boolean, keeps, replaces
        float fill

    ctypedef struct AttentionMask:
        MaskRule rule
        int64_t step
        const void **rows

    ctypedef struct Upcoming:
        const float *first
        int64_t stride, rows, width

    ctypedef struct AttentionBlock:
        int rows, mask_count, upcoming_count, zeroed_rows
        float scale, softcap
        int64_t depth, value_depth
        const void *keys
        const void *values
        int key_format, value_format
        int64_t key_stride, key_step, value_stride, value_step, query_step, output_step
        const float **queries
        float **outputs
        int64_t *first
        int64_t *end
        float *sinks
        AttentionMask *masks
        Upcoming *upcoming
        const void *products
        char *staged
        RowSoftmax *softmax

    ctypedef struct TileProducts:
        void (*start_head)(const AttentionBlock *, int64_t) noexcept nogil

    ctypedef struct AttentionOps:
        int lanes, tile_rows, few_rows
        void (*attend_tile)(const AttentionBlock *, float *) noexcept nogil
        void (*attend_few)(const AttentionBlock *, float *) noexcept nogil
        void (*rotate)(float *, const float *, const float *, const float *, int64_t, int,
                       int) noexcept nogil

    int64_t attention_scratch(int64_t depth, int64_t value_depth)


cdef const AttentionOps *attention_ops() noexcept nogil
