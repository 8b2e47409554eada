"""The bytes of .npy files, of Megatron's pairs and of llm.c's files."""

import io
import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def npy(array, version=None):
    np.lib.format.write_array(content := io.BytesIO(), np.asanyarray(array), version)
    return content.getvalue()


def megatron(documents, dtype="uint16", edges=None):
    """By extension. Each document is a list of sequences."""
    sequences = [np.array(each, dtype) for document in documents for each in document]
    lengths = np.array([len(each) for each in sequences], "<i4")
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, documents)]) if edges is None else np.array(edges, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(edges))
    return {
        "bin": b"".join(each.tobytes() for each in sequences),
        "idx": header + lengths.tobytes() + starts.tobytes() + edges.tobytes(),
    }


def write_megatron(prefix, documents, **options):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for extension, content in megatron(documents, **options).items():
        prefix.with_name(f"{prefix.name}.{extension}").write_bytes(content)
    return prefix


def llm_c(ids, magic=20240520, version=1):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.tobytes()
