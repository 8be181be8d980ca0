"""Runs the `tilefold` command for the Ascend tests."""

import json
import os
import subprocess


def run(*arguments):
    command = [os.environ["TILEFOLD_BIN"], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)


def result(*arguments, status=0):
    done = run(*arguments, "--json")
    assert done.returncode == status, done.stderr + done.stdout
    return json.loads(done.stdout)


def refusal(*arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr
