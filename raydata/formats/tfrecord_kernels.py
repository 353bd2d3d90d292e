"""Compiled loops for TFRecord framing and for the protobuf wire format of `Example`.

Numba does not check bounds, so every read here is compared with the end of its message first.
A position of -1 means that the bytes are malformed.

    Example          {1: Features}                 Features     {1: repeated {1: name, 2: Feature}}
    SequenceExample  {1: Features, 2: FeatureLists}
    FeatureLists     {1: repeated {1: name, 2: {1: repeated Feature}}}
    Feature          one of {1: BytesList, 2: FloatList, 3: Int64List}, each {1: repeated value}
"""

from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from raydata.core.jit import kernel

HEADER_BYTES = 12
FOOTER_BYTES = 4
OK, BAD_LENGTH, BAD_DATA, TOO_LONG, MALFORMED, NEW_NAME, MIXED_KINDS = range(7)
NO_KIND, BYTES, FLOATS, INTEGERS = range(4)

Array = np.ndarray


def _crc_tables() -> Array:
    """Tables for CRC-32C, eight bytes at a time."""
    tables = np.empty((8, 256), uint32)
    crc = np.arange(256, dtype=uint32)
    for table in tables:
        for _ in range(8):
            crc = (crc >> 1) ^ (uint32(0x82F63B78) * (crc & 1))
        table[:] = crc
    return tables


_CRC = _crc_tables()


@kernel
def _word(data: Array, at: int) -> Any:
    i = uint64(at)
    low = uint64(data[i]) | uint64(data[i + uint64(1)]) << uint64(8)
    high = uint64(data[i + uint64(2)]) | uint64(data[i + uint64(3)]) << uint64(8)
    return low | high << uint64(16)


@kernel
def _masked_crc(data: Array, at: int, end: int) -> Any:
    crc = uint64(0xFFFFFFFF)
    byte = uint64(255)
    s8 = uint64(8)
    s16 = uint64(16)
    s24 = uint64(24)
    while at + 8 <= end:
        a = _word(data, at) ^ crc
        b = _word(data, at + 4)
        first = _CRC[7, a & byte] ^ _CRC[6, a >> s8 & byte] ^ _CRC[5, a >> s16 & byte]
        second = _CRC[3, b & byte] ^ _CRC[2, b >> s8 & byte] ^ _CRC[1, b >> s16 & byte]
        crc = uint64(first ^ _CRC[4, a >> s24] ^ second ^ _CRC[0, b >> s24])
        at += 8
    while at < end:
        crc = uint64(_CRC[0, (crc ^ uint64(data[uint64(at)])) & byte]) ^ crc >> s8
        at += 1
    crc ^= uint64(0xFFFFFFFF)
    return ((crc >> uint64(15) | crc << uint64(17)) + uint64(0xA282EAD8)) & uint64(0xFFFFFFFF)


@kernel
def frame(data: Array, at: int, stop: int, max_bytes: int, spans: Array) -> tuple[int, int, int]:
    """Fill `spans` with the whole records that begin in [at, stop), checking both checksums.

    Returns their number, where the next record begins, and what is wrong with that one.
    """
    count = 0
    while count < len(spans) and at < stop and at + HEADER_BYTES <= len(data):
        if _masked_crc(data, at, at + 8) != _word(data, at + 8):
            return count, at, BAD_LENGTH
        if _word(data, at + 4) != 0 or int64(_word(data, at)) > max_bytes:
            return count, at, TOO_LONG
        start = at + HEADER_BYTES
        end = start + int64(_word(data, at))
        if end + FOOTER_BYTES > len(data):
            break
        if _masked_crc(data, start, end) != _word(data, end):
            return count, at, BAD_DATA
        spans[count, 0] = start
        spans[count, 1] = end
        count += 1
        at = end + FOOTER_BYTES  # type: ignore[assignment]
    return count, at, OK


@kernel
def find_header(data: Array, at: int) -> int:
    """The first place from `at` on with a length that matches its checksum, or -1."""
    for start in range(at, len(data) - HEADER_BYTES + 1):
        if _word(data, start + 4) != 0:
            continue
        if _masked_crc(data, start, start + 8) == _word(data, start + 8):
            return start
    return -1


@kernel
def _varint(data: Array, at: int, end: int) -> tuple[Any, int]:
    value = uint64(0)
    shift = uint64(0)
    while at < end and shift < uint64(70):
        byte = uint64(data[uint64(at)])
        value |= (byte & uint64(127)) << shift
        at += 1
        if byte < uint64(128):
            return int64(value), at
        shift += uint64(7)
    return int64(0), -1


@kernel
def _message(data: Array, at: int, end: int) -> tuple[int, int, int]:
    """The number, start and end of the length-delimited field at `at`. Number 0 is malformed."""
    tag = int64(data[uint64(at)])
    length, start = _varint(data, at + 1, min(end, at + 6))
    if tag & 0x87 != 2 or start < 0 or length > end - start:
        return 0, end, end
    return tag >> 3, start, start + length  # type: ignore[return-value]


@kernel
def _find_name(data: Array, at: int, end: int, is_list: int, names: Any, guess: int) -> int:
    text, offsets, lists = names
    count = len(lists)
    # Records nearly always repeat the order of the one before, so start after the last match.
    for step in range(count):
        number = guess + step if guess + step < count else guess + step - count
        start = offsets[number]
        if lists[number] != is_list or offsets[number + 1] - start != end - at:
            continue
        same = 0
        while same < end - at and text[uint64(start + same)] == data[uint64(at + same)]:
            same += 1
        if same == end - at:
            return number
    return -1


@kernel
def locate(data: Array, spans: Array, row: int, names: Any, places: Array) -> tuple[int, ...]:
    """Set `places[feature, row]` to the span of each feature's map entry, from `row` on.

    Returns a status and its row; and for a NEW_NAME, its span and whether it is a feature list.
    """
    guess = 0
    while row < len(spans):
        at = spans[row, 0]
        end = spans[row, 1]
        while at < end:
            section, entries, at = _message(data, at, end)
            if section != 1 and section != 2:
                return MALFORMED, row, 0, 0, 0
            while entries < at:
                number, start, entries = _message(data, entries, at)
                if number != 1:
                    return MALFORMED, row, 0, 0, 0
                part = start
                name_start = 0
                name_end = 0
                keys = 0
                while part < entries:
                    number, first, part = _message(data, part, entries)
                    if number == 1:
                        name_start = first
                        name_end = part
                        keys = keys + 1
                    if (number != 1 and number != 2) or keys > 1:
                        return MALFORMED, row, 0, 0, 0
                feature = _find_name(data, name_start, name_end, section - 1, names, guess)
                if feature < 0:
                    return NEW_NAME, row, name_start, name_end, section - 1
                places[feature, row, 0] = start
                places[feature, row, 1] = entries
                guess = feature + 1
        row += 1
    return OK, row, 0, 0, 0


@kernel
def split_steps(data: Array, entries: Array, steps: Array, offsets: Array) -> int:
    """The span of each step of a feature list. Returns the first malformed row, or -1."""
    count = 0
    for row in range(len(entries)):
        at = entries[row, 0]
        end = entries[row, 1]
        while at < end:
            number, part, at = _message(data, at, end)
            while number == 2 and part < at:
                tag, steps[count, 0], part = _message(data, part, at)
                if tag != 1:
                    return row
                steps[count, 1] = part
                count += 1
        offsets[row + 1] = count
    return -1


@kernel
def _read_list(data: Array, at: int, end: int, kind: int, out: Any, count: int) -> int:
    """Append a BytesList, FloatList or Int64List. Returns the new count of values, or -1."""
    integers, floats, blob, blob_ends = out
    while at < end:
        tag = data[uint64(at)]
        if tag == 0x0A:  # a string, or packed numbers
            number, start, at = _message(data, at, end)
            at = at if number == 1 else -1
        elif tag == 0x08 and kind == INTEGERS:
            start = at + 1
            at = _varint(data, at + 1, end)[1]
        elif tag == 0x0D and kind == FLOATS:
            start = at + 1
            at = at + 5
        else:
            return -1
        if at < 0 or at > end or (kind == FLOATS and (at - start) % 4):
            return -1
        if kind == BYTES:
            used = blob_ends[count]
            for offset in range(at - start):
                blob[uint64(used + offset)] = data[uint64(start + offset)]
            count += 1
            blob_ends[count] = used + at - start
        elif kind == FLOATS:
            for place in range(start, at, 4):
                floats[uint64(count)] = _word(data, place)
                count += 1
        else:
            while start < at:
                integers[uint64(count)], start = _varint(data, start, at)
                if start < 0:
                    return -1
                count += 1
    return count


@kernel
def read_features(
    data: Array, spans: Array, in_entries: bool, out: Any, offsets: Array, present: Array
) -> tuple[int, int, int]:
    """Decode one feature of many rows. Returns a status, its row, and the kind of the values.

    Each span is a map entry if `in_entries`, else a bare Feature. `out` must have room for one
    value, and one byte, for each byte of the spans.
    """
    column_kind = NO_KIND
    count = 0
    for row in range(len(spans)):
        kind = NO_KIND
        first = count
        at = spans[row, 0]
        end = spans[row, 1]
        while at < end:
            if in_entries:
                number, part, at = _message(data, at, end)
                if number != 2:
                    continue
            else:
                part = at
                at = end
            while part < at:
                number, start, part = _message(data, part, at)
                if number < BYTES or number > INTEGERS:
                    return MALFORMED, row, column_kind
                if number != kind:  # of a `oneof`, the last wins
                    kind = number
                    count = first
                if kind == BYTES and column_kind > BYTES and count == first:
                    out[3][count] = 0  # no string has been read, so this end was never set
                count = _read_list(data, start, part, kind, out, count)
                if count < 0:
                    return MALFORMED, row, column_kind
        if count > first:
            if column_kind != NO_KIND and column_kind != kind:
                return MIXED_KINDS, row, column_kind
            column_kind = kind
        offsets[row + 1] = count
        present[row] = kind != NO_KIND
    return OK, 0, column_kind
