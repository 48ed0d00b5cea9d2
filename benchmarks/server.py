"""Compare the throughput of 16 clients with that of one, and track the server's memory.

python -m benchmarks.server multilingual path/to/en_ewt-ud-train.conllu
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from timeit import timeit
from urllib.parse import urlencode
from urllib.request import urlopen

from benchmarks.timing import format_spread
from headwise.conllu import read_conllu

CLIENT_COUNT = 16
ROUNDS = 5
SINGLE_REQUESTS = 100  # per round
CONCURRENT_REQUESTS = 900


def measure_throughput(address: str, texts: Iterator[str], count: int, client_count: int) -> float:
    """Return requests per second. Each request is one new sentence."""

    def send_request(text: str) -> bytes:
        body = urlencode({"data": text, "tokenizer": "", "tagger": "", "parser": ""})
        with urlopen(f"{address}/process", body.encode()) as response:
            return response.read()

    with ThreadPoolExecutor(client_count) as pool:
        return count / timeit(lambda: list(pool.map(send_request, islice(texts, count))), number=1)


def read_resident_gigabytes(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1e6


def main() -> None:
    arg_parser = argparse.ArgumentParser(description=__doc__)
    arg_parser.add_argument("run")
    arg_parser.add_argument("file", type=Path, help="CoNLL-U with over 5,000 sentences")
    args = arg_parser.parse_args()
    sentences = read_conllu(args.file)
    texts = (sentence.text for sentence in random.Random(0).sample(sentences, len(sentences)))
    command = [sys.executable, "-m", "headwise", "serve", args.run, "--port=0"]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"HEADWISE_CACHE": cache}
        server = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        try:
            address = server.stdout.readline().split()[-1]
            measure_throughput(address, texts, CLIENT_COUNT, CLIENT_COUNT)  # warms up
            ratios = []
            for _ in range(ROUNDS):
                single = measure_throughput(address, texts, SINGLE_REQUESTS, 1)
                concurrent = measure_throughput(address, texts, CONCURRENT_REQUESTS, CLIENT_COUNT)
                ratios.append(concurrent / single)
                memory = read_resident_gigabytes(server.pid)
                print(f"{single:.1f} and {concurrent:.1f} requests per second, {memory:.2f} GB")
            print(f"{CLIENT_COUNT} clients against one: {format_spread(ratios)}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
