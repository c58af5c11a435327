# Elements of any plain numeric type as doubles, for the slow paths of kernels that interpolate.

from libc.math cimport rint
from libc.stdint cimport (
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)

from ortpy._kernels.runtime.core cimport (
    BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64,
)


cdef inline bint is_real(int dtype) noexcept nogil:
    return FLOAT32 <= dtype <= INT64 or FLOAT64 <= dtype <= UINT64 or dtype == BOOL


cdef inline double load_real(const void *data, int dtype, int64_t at) noexcept nogil:
    if dtype == FLOAT32:
        return (<const float *>data)[at]
    if dtype == FLOAT64:
        return (<const double *>data)[at]
    if dtype == INT8:
        return (<const int8_t *>data)[at]
    if dtype == INT16:
        return (<const int16_t *>data)[at]
    if dtype == INT32:
        return (<const int32_t *>data)[at]
    if dtype == INT64:
        return (<const int64_t *>data)[at]
    if dtype == UINT16:
        return (<const uint16_t *>data)[at]
    if dtype == UINT32:
        return (<const uint32_t *>data)[at]
    if dtype == UINT64:
        return (<const uint64_t *>data)[at]
    return (<const uint8_t *>data)[at]


cdef inline double saturated(double value, double low, double high) noexcept nogil:
    value = min(max(value, low), high) if value == value else 0
    # Adding so large a number rounds to a whole one, and costs far less than a call to rint.
    return (value + 1.5 * 2.0**52) - 1.5 * 2.0**52 if high < 2.0**51 else rint(value)


# Integers are rounded to the nearest that the type holds.
cdef inline void store_real(void *data, int dtype, int64_t at, double value) noexcept nogil:
    if dtype == FLOAT32:
        (<float *>data)[at] = <float>value
    elif dtype == FLOAT64:
        (<double *>data)[at] = value
    elif dtype == INT8:
        (<int8_t *>data)[at] = <int8_t>saturated(value, -128, 127)
    elif dtype == INT16:
        (<int16_t *>data)[at] = <int16_t>saturated(value, -32768, 32767)
    elif dtype == INT32:
        (<int32_t *>data)[at] = <int32_t>saturated(value, -2.0**31, 2.0**31 - 1)
    elif dtype == INT64:
        (<int64_t *>data)[at] = <int64_t>saturated(value, -2.0**63, 2.0**63 - 1024)
    elif dtype == UINT16:
        (<uint16_t *>data)[at] = <uint16_t>saturated(value, 0, 65535)
    elif dtype == UINT32:
        (<uint32_t *>data)[at] = <uint32_t>saturated(value, 0, 2.0**32 - 1)
    elif dtype == UINT64:
        (<uint64_t *>data)[at] = <uint64_t>saturated(value, 0, 2.0**64 - 2048)
    else:
        (<uint8_t *>data)[at] = <uint8_t>saturated(value, 0, 255 if dtype == UINT8 else 1)
