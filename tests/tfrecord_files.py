"""TFRecord files written and parsed with Google's protobuf library, as an outside oracle."""

import gzip
import struct

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto


def _messages(packed):
    file = descriptor_pb2.FileDescriptorProto(name="e.proto", package="t", syntax="proto3")

    def add(holder, name, *fields):
        message = holder.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, 1):
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            typed = {"type_name": f".t.{kind}"} if isinstance(kind, str) else {"type": kind}
            added = message.field.add(name=field, number=number, label=label, **typed)
            if repeated and kind in (Field.TYPE_FLOAT, Field.TYPE_INT64):
                added.options.packed = packed
        return message

    top = file.message_type
    kinds = {"Bytes": Field.TYPE_BYTES, "Float": Field.TYPE_FLOAT, "Int64": Field.TYPE_INT64}
    for name, kind in kinds.items():
        add(top, f"{name}List", ("value", kind, True))
    feature = add(top, "Feature", *((f"{n.lower()}_list", f"{n}List", False) for n in kinds))
    feature.oneof_decl.add(name="kind")
    for field in feature.field:
        field.oneof_index = 0
    add(top, "FeatureList", ("feature", "Feature", True))
    for name, value in (("Features", "Feature"), ("FeatureLists", "FeatureList")):
        holder = add(top, name, ("item", f"{name}.ItemEntry", True))
        pair = ("key", Field.TYPE_STRING, False), ("value", value, False)
        add(holder.nested_type, "ItemEntry", *pair).options.map_entry = True
    # An Example is, byte for byte, a SequenceExample without feature lists.
    add(top, "Record", ("context", "Features", False), ("lists", "FeatureLists", False))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("t.Record"))


RECORD = {packed: _messages(packed) for packed in (True, False)}


def _fill(feature, values):
    feature.SetInParent()
    if values is not None:
        values = [values] if not isinstance(values, list) else values
        values = [value.encode() if isinstance(value, str) else value for value in values]
        kind = {bytes: "bytes", float: "float", int: "int64"}[type(values[0]) if values else int]
        getattr(feature, f"{kind}_list").SetInParent()
        getattr(feature, f"{kind}_list").value.extend(values)


def serialise(features, lists=None, packed=True):
    record = RECORD[packed]()
    for name, values in features.items():
        _fill(record.context.item[name], values)
    for name, steps in (lists or {}).items():
        record.lists.item[name].SetInParent()
        for values in steps:
            _fill(record.lists.item[name].feature.add(), values)
    return record.SerializeToString(deterministic=True)


def parse(data):
    """A record's features, without those of no kind."""

    def values(feature):
        kind = feature.WhichOneof("kind")
        return kind and list(getattr(feature, kind).value)

    record = RECORD[True].FromString(data)
    features = {name: values(feature) for name, feature in record.context.item.items()}
    features |= {name: list(map(values, s.feature)) for name, s in record.lists.item.items()}
    return {name: value for name, value in features.items() if value is not None}


def _crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(records):
    sized = ((struct.pack("<Q", len(record)), record) for record in records)
    return b"".join(size + _crc(size) + record + _crc(record) for size, record in sized)


def unframed(data):
    at = 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        yield data[at + 12 : at + 12 + size]
        at += size + 16


def write_records(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = framed(map(serialise, rows))
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path
