"""Rounds a checkpoint's matrices to 8 bits for the journey, and restores it in f16 with NumPy alone."""

import json
from pathlib import Path

import numpy

PACKED = "weights.npz"
WEIGHTS = "model.safetensors"


def pack(weights: Path, folder: Path) -> None:
    from safetensors.numpy import load_file, save

    tensors = {name: values.astype(numpy.float16) for name, values in load_file(weights).items()}
    whole = save(tensors, metadata={"format": "pt"})
    arrays = {"header": numpy.frombuffer(whole[: 8 + int.from_bytes(whole[:8], "little")], numpy.uint8)}
    for name, values in tensors.items():
        arrays[name] = values
        if values.ndim == 2 and "embed_positions" not in name:
            step = numpy.abs(values).max(axis=1, keepdims=True).astype(numpy.float32).clip(1e-8) / 127
            arrays[name], arrays[f"{name}.step"] = (values / step).round().astype(numpy.int8), step
    numpy.savez(folder / PACKED, allow_pickle=False, **arrays)


def unpack(folder: Path) -> None:
    if (folder / WEIGHTS).exists():
        return
    partial = folder / f"{WEIGHTS}.partial"
    with numpy.load(folder / PACKED) as arrays, partial.open("wb") as out:
        header = arrays["header"].tobytes()
        out.write(header)
        layout = json.loads(header[8:])
        del layout["__metadata__"]
        for name in sorted(layout, key=lambda name: layout[name]["data_offsets"]):
            out.write((arrays[name] * arrays.get(f"{name}.step", 1)).astype(numpy.float16).tobytes())
    partial.rename(folder / WEIGHTS)
