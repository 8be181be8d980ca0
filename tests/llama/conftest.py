"""These tests need llama.cpp, so scripts/check-llama runs them, and a plain pytest does not."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import random_models

LLAMA_BIN = Path(os.environ["LLAMA_BIN"])
BUILD = Path(os.environ["TILEFOLD_PLUGIN_BUILD"])
PLUGIN = BUILD / "lib/libggml-tilefold.so"


@dataclass
class Run:
    status: int
    log: str
    logits: np.ndarray | None  # [sequences, tokens, vocabulary]

    @property
    def messages(self):
        return re.findall(r"^tilefold: (.*)", self.log, re.MULTILINE)

    @property
    def calls(self):
        """How often each of the plug-in's ops ran in the last context."""
        lines = [line for line in self.messages if line.startswith("ran ")] or [""]
        return {name: int(count) for count, name in re.findall(r"(\d+) ([^,]+)", lines[-1])}


class Llama:
    def __init__(self, folder):
        self.folder = folder
        self.files = {}

    def write(self, model, **options):
        key = repr((model, options))
        if key not in self.files:
            path = self.folder / f"model{len(self.files)}.gguf"
            self.files[key] = random_models.write(model, path, LLAMA_BIN, **options)
        return self.files[key]

    def write_lora(self, model, kind):
        return random_models.write_lora(model, self.folder / "lora.gguf", LLAMA_BIN, kind)

    def start(self, runs, plugin=True, impostor=None, devices=None, host=None, environment=()):
        """One process for a list of settings, of which the later ones change the first."""
        variables = os.environ | {"GGML_BACKEND_PATH": str(PLUGIN)} | dict(environment)
        if not plugin:
            del variables["GGML_BACKEND_PATH"]
        if impostor:
            variables["IMPOSTOR"], variables["IMPOSTOR_PLUGIN"] = impostor, str(PLUGIN)
            variables["GGML_BACKEND_PATH"] = str(BUILD / "lib/libllama_impostor.so")
        command = [Path(host or BUILD / "bin") / "llama_logits"]
        if devices:
            variables["MOCK_DEVICES"] = devices
            command.append(f"backend={BUILD}/lib/libllama_mock_devices.so")
        for settings in runs:
            settings["out"].unlink(missing_ok=True)
            command += [*(f"{key}={value}" for key, value in settings.items()), "then"]
        return subprocess.run(
            command[:-1], env=variables, capture_output=True, text=True, errors="replace"
        )

    def run(self, path, fails=False, **options):
        """The options are those of `start`, and the settings of logits.cpp."""
        ways = ("plugin", "impostor", "devices", "host", "environment")
        way = {key: options.pop(key) for key in ways if key in options}
        out = self.folder / "logits"
        settings = {"model": path, "out": out, "sequences": 1, "prompt": 40, "steps": 8} | options
        done = self.start([settings], **way)
        assert (done.returncode != 0) == fails, done.stderr[-1000:]
        if fails:
            return Run(done.returncode, done.stderr, None)
        shape = (settings["sequences"], settings["prompt"] + settings["steps"], -1)
        return Run(0, done.stderr, np.fromfile(out, np.float32).reshape(shape))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Llama(tmp_path_factory.mktemp("llama"))
