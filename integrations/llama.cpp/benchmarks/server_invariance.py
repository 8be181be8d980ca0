"""How far llama-server's log-probabilities move between a request alone and among three others."""

import argparse
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

PROMPTS = [
    "Explain why the sky is blue, and why a sunset is red. Begin with the wavelength of light.",
    "Count to five.",
    "Write a short poem about a lighthouse in winter, and about the person who keeps it.",
    "What is a prime number?",
]
Steps = list[list[tuple[int, float]]]


def request(port: int, path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}", data) as response:
        return json.load(response)


def complete(port: int, prompt: str, steps: int) -> Steps:
    """The five likeliest tokens of each greedy step."""
    options = {"temperature": 0, "n_probs": 5, "cache_prompt": False, "ignore_eos": True}
    result = request(port, "completion", {"prompt": prompt, "n_predict": steps, **options})
    return [
        [(each["id"], each["logprob"]) for each in step["top_logprobs"]]
        for step in result["completion_probabilities"]
    ]


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        try:
            request(port, "health")
            return
        except OSError:
            time.sleep(0.2)
    raise SystemExit("llama-server ended before it was ready")


def among_others(port: int, steps: int) -> Steps:
    """The others come first and then keep coming, so that cells are freed in mid-answer."""
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(complete, port, each, steps // 6) for each in PROMPTS[1:] * 5]
        others[0].result()
        return complete(port, PROMPTS[0], steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("command", nargs="+", help="after --: llama-server and its arguments")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*arguments.command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(server, port)
            alone = complete(port, PROMPTS[0], arguments.steps)
            together = among_others(port, arguments.steps)
        finally:
            server.terminate()
    move = 0.0
    for step, (first, second) in enumerate(zip(alone, together, strict=True)):
        move = max(move, *(abs(a - b) for (_, a), (_, b) in zip(first, second, strict=True)))
        if first[0][0] != second[0][0]:
            print(f"The texts part at step {step}.")
            break
    print(f"Log-probabilities move by up to {move:.2g}.")


if __name__ == "__main__":
    main()
