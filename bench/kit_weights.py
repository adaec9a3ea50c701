"""Rounds a checkpoint's matrices for the journey, and restores them in f16 with NumPy alone."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy

PACKED = "weights.npz"
WEIGHTS = "model.safetensors"
LEAST_ROUNDED = 250_000
"""Smaller tensors are few, and travel as they are."""


def pack(weights: Path, folder: Path, coarseness: float = 0) -> None:
    """A row's values are rounded to 8 bits, or to steps of `coarseness` times their root mean square if those are larger."""
    from safetensors.numpy import load_file, save

    tensors = load_file(weights)
    arrays = {}
    for name, values in tensors.items():
        if values.size < LEAST_ROUNDED or "embed_positions" in name:
            arrays[name] = values
            continue
        rows = values.reshape(len(values), -1).astype(numpy.float32)
        step = numpy.maximum(numpy.abs(rows).max(axis=1) / 127, coarseness * numpy.sqrt((rows**2).mean(axis=1)))
        step = step.clip(1e-10)[:, None]
        # The values do not repeat, so a search for matches would only take time.
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        coded = coder.compress((rows / step).round().astype(numpy.int8).tobytes()) + coder.flush()
        arrays[name], arrays[f"{name}.step"] = numpy.frombuffer(coded, numpy.uint8), step
        tensors[name] = values.astype(numpy.float16)
    whole = save(tensors, metadata={"format": "pt"})
    header = numpy.frombuffer(whole[: 8 + int.from_bytes(whole[:8], "little")], numpy.uint8)
    numpy.savez(folder / PACKED, allow_pickle=False, header=header, **arrays)


def unpack(folder: Path) -> None:
    if (folder / WEIGHTS).exists():
        return
    with numpy.load(folder / PACKED) as packed:
        arrays = dict(packed)

    def restore(name: str) -> bytes:
        if (step := arrays.get(f"{name}.step")) is None:
            return bytes(arrays[name].tobytes())
        rounded = numpy.frombuffer(zlib.decompress(arrays[name]), numpy.int8).reshape(len(step), -1)
        return bytes((rounded * step).astype(numpy.float16).tobytes())

    header = arrays["header"].tobytes()
    layout = json.loads(header[8:])
    del layout["__metadata__"]
    partial = folder / f"{WEIGHTS}.partial"
    with partial.open("wb") as out, ThreadPoolExecutor() as threads:
        out.write(header)
        out.writelines(threads.map(restore, sorted(layout, key=lambda name: layout[name]["data_offsets"])))
    partial.rename(folder / WEIGHTS)
