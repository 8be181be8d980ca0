"""Loads the plug-in for llama.cpp into llama-cpp-python."""

import ctypes
import importlib
import os
from pathlib import Path

from tilefold._native import Error


def accelerate_llama_cpp() -> None:
    """Makes llama-cpp-python compute with Tilefold, for the models that are loaded afterwards.

    Raises `Error` if the plug-in declines that llama.cpp, after it has said why on stderr.
    """
    bindings = importlib.import_module("llama_cpp.llama_cpp")
    bindings.llama_backend_init()
    # libllama's handle also finds the functions of the ggml that it was linked with.
    load = bindings._lib["ggml_backend_load"]
    load.argtypes, load.restype = [ctypes.c_char_p], ctypes.c_void_p
    plugin = Path(__file__).parent / "lib" / "libggml-tilefold.so"
    if load(bytes(plugin)) is None and os.environ.get("TILEFOLD_LLAMA") != "off":
        raise Error(f"llama-cpp-python did not take {plugin}: the reason is on stderr")
