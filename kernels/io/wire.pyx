"""Decodes protobuf's wire format by a table, leaving large payloads where they lie.

The protobuf package takes longer to import than a small model takes to load, and it copies all
that it parses.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy

from array import array

from ortpy._kernels import errors


cdef enum:
    VARINT = 0
    FIXED64 = 1
    DELIMITED = 2
    GROUP_START = 3
    GROUP_END = 4
    FIXED32 = 5

cdef enum Kind:
    INT32, INT64, UINT64, FLOAT, DOUBLE, TEXT, BYTES, MESSAGE

cdef enum:
    LARGE_BYTES = 4096
    WINDOW_BYTES = 16384
    CHUNK_BYTES = 2048
    MAX_DEPTH = 110  # three for each level of subgraphs, and a few for a type

KINDS = ("int32", "int64", "uint64", "float", "double", "text", "bytes")
ARRAY_CODES = "iqQfd"


class WireError(Exception):
    """The bytes are no such message. `args` may hold the size that it would need at least."""


cdef class Field:
    """`kind` is one of KINDS, or a message class, which has its Fields by number in `FIELDS`.

    Repeated numbers are an `array.array`. A payload is a tensor's data. A large one that lies in
    one piece is not read: the message's `span` is set to its Field, its offset and its size.
    """
    cdef readonly str name
    cdef readonly object message_class
    cdef readonly bint is_repeated
    cdef Kind kind
    cdef int wire_type
    cdef bint is_payload

    def __init__(self, str name, kind, bint is_repeated, bint is_payload):
        self.name, self.is_repeated, self.is_payload = name, is_repeated, is_payload
        if kind in KINDS:
            self.kind = KINDS.index(kind)
        else:
            self.kind, self.message_class = MESSAGE, kind
        self.wire_type = (
            VARINT if self.kind < FLOAT else
            FIXED32 if self.kind == FLOAT else
            FIXED64 if self.kind == DOUBLE else DELIMITED
        )


def decode(message_class, read, int64_t size, int64_t max_messages):
    """The message in the `size` bytes that `read(offset, count)` gives. Unknown fields are skipped.

    The fields that are present become instance attributes, in the order of their appearance.
    """
    cdef Decoder decoder = Decoder()
    decoder.read, decoder.size, decoder.window = read, size, b""
    decoder.window_data = decoder.window
    decoder.messages_left = max_messages
    message = message_class()
    decoder.fill(message, size, 0)
    return message


@cython.final
cdef class Decoder:
    cdef object read
    cdef bytes window
    cdef const char *window_data
    cdef int64_t size, position, window_start, window_end, messages_left

    cdef const char *take(self, int64_t count, int64_t end) except NULL:
        """The next `count` bytes, valid until the next call."""
        cdef int64_t start = self.position
        if count > end - start:
            raise WireError(start + count)
        if start < self.window_start or start + count > self.window_end:
            wanted = max(count, <int64_t>WINDOW_BYTES)
            self.window = self.read(start, min(wanted, self.size - start))
            self.window_start, self.window_end = start, start + len(self.window)
            self.window_data = self.window
            if len(self.window) < count:
                raise WireError
        self.position += count
        return self.window_data + (start - self.window_start)

    cdef inline uint64_t varint(self, int64_t end) except? 0xFFFF:
        cdef uint64_t value = 0
        cdef unsigned char byte
        cdef int index
        for index in range(10):
            if self.window_start <= self.position < min(self.window_end, end):
                byte = self.window_data[self.position - self.window_start]
                self.position += 1
            else:
                byte = self.take(1, end)[0]
            value |= <uint64_t>(byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value
        raise WireError

    cdef int64_t content_end(self, int64_t end) except -1:
        cdef uint64_t length = self.varint(end)
        if length > <uint64_t>(end - self.position):
            raise WireError(<object>self.position + <object>length)
        return self.position + <int64_t>length

    cdef int skip(self, uint64_t tag, int64_t end, int depth) except -1:
        cdef int wire_type = tag & 7
        cdef uint64_t inner
        if wire_type == VARINT:
            self.varint(end)
        elif wire_type == GROUP_START and depth < MAX_DEPTH:
            inner = self.varint(end)
            while inner != tag - GROUP_START + GROUP_END:
                self.skip(inner, end, depth + 1)
                inner = self.varint(end)
        elif wire_type == DELIMITED:
            self.position = self.content_end(end)
        elif wire_type == FIXED32 or wire_type == FIXED64:
            self.take(4 if wire_type == FIXED32 else 8, end)
        else:
            raise WireError
        return 0

    cdef object scalar(self, Kind kind, int64_t end):
        """Text and bytes reach to `end`."""
        cdef int64_t length = end - self.position
        cdef float single
        cdef double wide
        if kind == TEXT:
            return PyUnicode_DecodeUTF8(self.take(length, end), length, "backslashreplace")
        if kind == BYTES:
            return PyBytes_FromStringAndSize(self.take(length, end), length)
        if kind == FLOAT:
            memcpy(&single, self.take(4, end), 4)
            return single
        if kind == DOUBLE:
            memcpy(&wide, self.take(8, end), 8)
            return wide
        if kind == UINT64:
            return self.varint(end)
        return <int64_t>self.varint(end) if kind == INT64 else <int32_t>self.varint(end)

    cdef int fill(self, message, int64_t end, int depth) except -1:
        cdef dict fields = message.FIELDS, values = message.__dict__
        cdef Field field
        cdef uint64_t tag
        cdef int wire_type
        cdef int64_t stop
        cdef bint is_packed
        if depth > MAX_DEPTH:
            raise errors.InvalidGraph("the model's subgraphs or types nest too deeply")
        self.messages_left -= 1
        if self.messages_left < 0:
            raise errors.InvalidGraph("the model has too many nodes, attributes and types")
        while self.position < end:
            tag = self.varint(end)
            if tag < 8:
                raise WireError
            field, wire_type = fields.get(tag >> 3), tag & 7
            if field is None:
                self.skip(tag, end, depth)
                continue
            is_packed = field.is_repeated and field.kind < TEXT and wire_type == DELIMITED
            if wire_type != field.wire_type and not is_packed:
                self.skip(tag, end, depth)
                continue
            stop = self.content_end(end) if wire_type == DELIMITED else end
            if field.is_payload and self.leave_unread(field, values, wire_type, stop):
                self.position = stop
            elif field.kind == MESSAGE:
                self.fill(submessage(field, values), stop, depth + 1)
            else:
                self.store(field, values, 0 if wire_type == DELIMITED else tag, stop)
        return 0

    cdef int store(self, Field field, dict values, uint64_t tag, int64_t end) except -1:
        """Repeated numbers are packed up to `end`, or else each has the `tag`."""
        if not field.is_repeated:
            values[field.name] = self.scalar(field.kind, end)
            return 0
        items = values.get(field.name)
        if items is None:
            items = values[field.name] = array(ARRAY_CODES[field.kind]) if field.kind < TEXT else []
        if field.kind >= TEXT:
            items.append(self.scalar(field.kind, end))
            return 0
        return self.read_numbers(items, field.kind, tag, end)

    cdef int read_numbers(self, items, Kind kind, uint64_t tag, int64_t end) except -1:
        """Makes no object of each: tree ensembles have millions."""
        cdef char chunk[CHUNK_BYTES]
        cdef int used = 0, size = 4 if kind == INT32 or kind == FLOAT else 8
        cdef int64_t start
        cdef uint64_t value
        cdef bint goes_on = tag != 0 or self.position < end
        while goes_on:
            if kind == FLOAT:
                memcpy(chunk + used, self.take(4, end), 4)
            elif kind == DOUBLE:
                memcpy(chunk + used, self.take(8, end), 8)
            elif kind == INT32:
                value = self.varint(end)
                memcpy(chunk + used, &value, 4)
            else:
                value = self.varint(end)
                memcpy(chunk + used, &value, 8)
            used, start, goes_on = used + size, self.position, self.position < end
            if goes_on and tag and self.varint(end) != tag:
                self.position, goes_on = start, False
            if used == CHUNK_BYTES or not goes_on:
                items.frombytes(PyBytes_FromStringAndSize(chunk, used))
                used = 0
        return 0

    cdef int leave_unread(self, Field field, dict values, int wire_type, int64_t end) except -1:
        cdef int64_t start = self.position
        if "span" in values:  # there is more data, so the earlier piece must be read after all
            earlier, self.position, length = values.pop("span")
            self.store(earlier, values, 0, self.position + length)
            self.position = start
            return False
        # Packed floats have the same bytes as an array of them; varints do not.
        if wire_type != DELIMITED or field.kind < FLOAT or end - start < LARGE_BYTES:
            return False
        if field.name in values:
            return False
        values["span"] = field, start, end - start
        return True


cdef object submessage(Field field, dict values):
    """A message that appears twice is merged, as protobuf does."""
    found = values.get(field.name)
    if not field.is_repeated:
        if found is None:
            found = values[field.name] = field.message_class()
        return found
    if found is None:
        found = values[field.name] = []
    message = field.message_class()
    (<list>found).append(message)
    return message
