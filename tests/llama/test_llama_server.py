"""llama-server, with its default flags, answers a chat alike whatever else it is doing."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from conftest import BUILD, LLAMA_BIN
from tiny import DELTA_NET, GPT_OSS

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
OPENINGS = ["Tell me of a lighthouse. " * 3, "What is a prime?", "Count to five. " * 9, "Why?"]
MODELS = {"gpt-oss": GPT_OSS, "delta-net": DELTA_NET}


class Server:
    def __init__(self, port, log):
        self.port, self.log = port, log
        self.accepted = self.drafted = 0

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with OPENER.open(f"http://127.0.0.1:{self.port}/{path}", data, timeout=120) as response:
            return json.load(response)

    def turn(self, history, length):
        """Extends the history, and returns each token with the three likeliest."""
        options = {"temperature": 0, "n_probs": 3, "ignore_eos": True, "return_tokens": True}
        answer = self.request("completion", {"prompt": history, "n_predict": length, **options})
        history += [*answer["tokens"], 9, 10, 11]
        self.drafted += answer["timings"].get("draft_n", 0)
        self.accepted += answer["timings"].get("draft_n_accepted", 0)
        return [
            (step["id"], [(each["id"], each["logprob"]) for each in step["top_logprobs"]])
            for step in answer["completion_probabilities"]
        ]

    def start(self, index):
        return self.request("tokenize", {"content": OPENINGS[index]})["tokens"]

    def chat(self, index):
        history = self.start(index)
        return [self.turn(history, 20 + 9 * index) for _ in range(3)]

    def overlapping_chats(self):
        """Each turn of all the chats at once. Between turns, a stranger makes the server put the
        idle slots away, so that it has to restore them."""
        histories = [self.start(index) for index in range(len(OPENINGS))]
        turns = []
        with ThreadPoolExecutor(len(OPENINGS)) as pool:
            for turn in range(3):
                lengths = [20 + 9 * index for index in range(len(OPENINGS))]
                turns.append(list(pool.map(self.turn, histories, lengths)))
                self.turn([200 + turn] * 5, 1)
        return [list(chat) for chat in zip(*turns, strict=True)]


@contextlib.contextmanager
def serve(llama, model, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1], llama.folder / "server.log")
    command = [
        BUILD / "bin/tilefold",
        "llama",
        LLAMA_BIN / "llama-server",
        "-m",
        model,
        "-v",
        *flags,
    ]
    command += ["--host", "127.0.0.1", "--port", str(server.port)]
    with (
        server.log.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                assert process.poll() is None, server.log.read_text(errors="replace")[-3000:]
                with contextlib.suppress(OSError):
                    server.request("health")
                    break
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


def quiet_chats(llama, path, *flags):
    with serve(llama, path, "-np", "1", *flags) as server:
        return [server.chat(index) for index in range(len(OPENINGS))]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return replace(MODELS[request.param], has_tokenizer=True)


@pytest.fixture(scope="module")
def quiet(llama, model):
    return quiet_chats(llama, llama.write(model))


def test_overlapping_chats_and_restored_slots(llama, model, quiet):
    with serve(llama, llama.write(model)) as server:
        assert server.overlapping_chats() == quiet
    assert "found better prompt" in server.log.read_text(errors="replace")


def test_a_quantized_cache(llama, model):
    path, flags = llama.write(model), ("-ctk", "q8_0", "-ctv", "q4_0")
    with serve(llama, path, *flags) as server:
        busy = server.overlapping_chats()
    assert busy == quiet_chats(llama, path, *flags)


@pytest.mark.parametrize("kind", ["ngram-simple", "draft-simple"])
def test_speculation(llama, model, quiet, kind):
    # The same weights, rounded otherwise, make a draft that is often right.
    draft = llama.write(replace(model, types={"*": "Q4_0"}))
    flags = {
        "ngram-simple": ["--spec-ngram-simple-size-n", "1", "--spec-ngram-simple-size-m", "3"],
        "draft-simple": ["-md", draft, "--spec-draft-p-min", "0"],
    }
    with serve(llama, llama.write(model), "--spec-type", kind, *flags[kind]) as server:
        assert server.overlapping_chats() == quiet
    assert 0 < server.accepted < server.drafted
