"""to_nvfp4.py IN.gguf OUT.gguf LLAMA_BIN: the layers of a float model as NVFP4.

llama-quantize writes no global scales. This gives each matrix its own, in the tensors where
llama.cpp's converter puts those of a published checkpoint. The embeddings become Q8_0.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from random_models import finish, quantize

#: The largest element times the largest block scale that ggml rounds correctly.
TOP = 6 * 224


def convert(source: Path, target: Path, llama_bin: Path) -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if values.ndim == 1 or "ffn_gate_inp" in tensor.name:
            writer.add_tensor(tensor.name, values)
            continue
        kind = "NVFP4" if tensor.name.startswith("blk.") else "Q8_0"
        if kind == "NVFP4":
            scales = np.abs(values).max(axis=(-2, -1), keepdims=True) / np.float32(TOP)
            values = values / np.where(scales > 0, scales, 1)
            writer.add_tensor(tensor.name.removesuffix("weight") + "scale", scales.ravel())
        blocks = quantize(values.reshape(-1, values.shape[-1]), kind, llama_bin)
        blocks = blocks.reshape(*values.shape[:-1], -1)
        writer.add_tensor(tensor.name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        raise SystemExit(__doc__)
    convert(*map(Path, sys.argv[1:]))
