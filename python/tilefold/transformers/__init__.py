"""Runs a transformers model on Tilefold's expert and linear layers.

model = tilefold.transformers.from_pretrained("openai/gpt-oss-20b")    # straight from the files
tilefold.transformers.convert(model, "int8")                           # one already in memory
"""

from tilefold.transformers._convert import convert
from tilefold.transformers._load import from_pretrained

__all__ = ["convert", "from_pretrained"]
