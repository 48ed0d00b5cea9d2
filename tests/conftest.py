import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

# Nothing but model downloads may leave the machine.
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # the tests run in parallel instead
}

import pytest  # noqa: E402
import torch  # noqa: E402
from transformers import AutoTokenizer, XLMRobertaConfig, XLMRobertaModel  # noqa: E402

from headwise import Config, Parser  # noqa: E402
from headwise.architectures import build_model  # noqa: E402
from headwise.cli.commands import main  # noqa: E402
from headwise.conllu import write_conllu  # noqa: E402
from headwise.data.treebanks import load_treebank  # noqa: E402
from headwise.encoder.bert_engine import BertEngine  # noqa: E402
from headwise.encoder.pretrained import PretrainedCheckpoint  # noqa: E402
from headwise.encoder.tokenizer import SubwordTokenizer  # noqa: E402
from headwise.model.parser_model import ParserModel  # noqa: E402
from headwise.training.run import Run  # noqa: E402
from min_train import train  # noqa: E402

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "headwise" / "sample"
DEV = SAMPLE / "en_sample-ud-dev.conllu"
UD = ROOT.parent / "shared" / "ud"
SAVED_RUNS = ROOT.parent / "shared" / "saved-runs"
needs_ud = pytest.mark.skipif(not UD.is_dir(), reason="needs the treebanks in ../shared/ud")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--local_addr=127.0.0.1"]
TORCHRUN += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"]
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Give each test an empty working directory and an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # a scorer's directory is appended to it


def build_tiny_xlmr(seed=0, num_hidden_layers=2, max_position_embeddings=66):
    torch.manual_seed(seed)
    shape = XLMRobertaConfig(
        vocab_size=250002,
        hidden_size=16,
        num_hidden_layers=num_hidden_layers,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=max_position_embeddings,
    )
    return XLMRobertaModel(shape).eval()


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A directory with XLM-R's real tokenizer and a tiny random model that takes 64 subwords."""
    directory = tmp_path_factory.mktemp("tiny-xlmr")
    AutoTokenizer.from_pretrained(Config().encoder).save_pretrained(directory)
    build_tiny_xlmr().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def config(tiny_encoder):
    return make_tiny_config(tiny_encoder)


@pytest.fixture(scope="session")
def trained_runs(tiny_encoder, tmp_path_factory):
    """The directories of a disentangled run and an mlp run, which no test may modify."""
    directory = tmp_path_factory.mktemp("trained")
    config = make_tiny_config(tiny_encoder).copy_with(
        context_dim=64, context_layers=1, learning_rate=0.01, limit_train=200
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADWISE_CACHE", str(directory / "cache"))
        return [
            train_run(config.copy_with(architecture=name, output_dir=directory / name))
            for name in ("disentangled", "mlp")
        ]


@pytest.fixture(scope="session")
def all_tasks_run(tmp_path_factory):
    """A run with every task, over the real embeddings of XLM-R. No test may modify it."""
    directory = tmp_path_factory.mktemp("complete")
    write_conllu(directory / "train.conllu", add_synthetic_columns(load_data("sample").train))
    write_conllu(directory / "dev.conllu", add_synthetic_columns(load_data("sample").dev))
    config = Config(
        architecture="disentangled",
        encoder_layers=0,
        context_dim=64,
        mlp_dim=64,
        treebank=str(directory),
        tasks="all",
        epochs=4,
        segmenter_epochs=12,
        batchsize=8,
        learning_rate=0.005,
        precision="fp32",
        cuda_device="cpu",
        output_dir=directory / "run",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADWISE_CACHE", str(directory / "cache"))
        return train_run(config)


def add_synthetic_columns(trees):
    """The sample has no lemmas, XPOS or features, so generate them by learnable rules."""
    for tree in trees:
        for k, (word, tag) in enumerate(zip(tree.words, tree.tags, strict=True)):
            plural = tag == "NOUN" and word.endswith("s")
            tree.lemmas[k] = word.lower()[:-1] if plural else word.lower()
            tree.xpos[k] = tag[0] + ("S" if plural else "")
            tree.feats[k] = "Number=Plur" if plural else "_"
    return trees


class CommandFailed(Exception):
    """The message is everything that the command printed."""


@pytest.fixture
def run_cli(monkeypatch, capfd):
    """Run `headwise` in this process, which avoids importing torch again. Return its stdout."""

    def run_command(*args):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["headwise", *map(str, args)])
        try:
            main()
        except SystemExit as exit:
            if exit.code:
                raise CommandFailed("".join(capfd.readouterr())) from None
        return capfd.readouterr().out

    return run_command


def make_tiny_config(encoder):
    return Config(
        encoder=encoder,
        encoder_layers=2,
        treebank="sample",
        mlp_dim=32,
        epochs=2,
        batchsize=8,
        limit_train=40,
        limit_dev=20,
        cuda_device="cpu",
        precision="fp32",
    )


def load_data(names, limit_train=None, limit_dev=None, **settings):
    config = Config(treebank=names, limit_train=limit_train, limit_dev=limit_dev, **settings)
    return load_treebank(config)


def build_parser_model(scorer, encoder, device="cpu"):
    return ParserModel(
        scorer, SubwordTokenizer(PretrainedCheckpoint(encoder)), torch.device(device)
    )


def get_basic_columns(trees):
    return [(tree.words, tree.heads, tree.labels, tree.tags) for tree in trees]


def read_best_metrics(directory):
    """Return the dev metrics of the saved epoch."""
    row = max(read_metrics(directory), key=lambda row: row["uas"])
    return {key: value for key, value in row.items() if key not in ("epoch", "train_loss")}


def read_metrics(directory):
    rows = [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]
    assert all(row.pop("seconds") >= 0 for row in rows)
    return rows


def train_run(config):
    return train(config, config.treebank, build_model(config))


def run_python(*args, stdin=None, **env):
    """Run Python as a user would. A variable that is given as None is unset."""
    if "HF_ENDPOINT" in env:
        # Users of a Hub mirror may set this timeout to years, which overflows in httpx2 2.19.
        # A test's own Hub does not need it.
        env["HF_HUB_ETAG_TIMEOUT"] = None
    env = {k: str(v) for k, v in (os.environ | {"PYTHONPATH": ROOT} | env).items() if v is not None}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, input=stdin, env=env, capture_output=True, encoding="utf-8", timeout=280
    )


def is_valid_ud(file):
    result = run_python(
        "-c", "from udtools.cli import main; main()", "--lang=en", "--level=2", file
    )
    return "*** PASSED ***" in result.stdout + result.stderr


@contextmanager
def serve_http(handler):
    """Yield the address of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def open_page(url):
    """Yield a page in Chromium, and a list that receives the URLs of its requests."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]  # loopback only
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page, requests


COMMIT = "c0ffee" * 6 + "0123"


def serve_hub(pages, rate_limited_count=0):
    """Mock the Hugging Face Hub. `pages` maps paths to bodies, and the first requests get 429."""
    request_indices = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if next(request_indices) < rate_limited_count:
                self.send_response(429)
                self.send_header("RateLimit", '"api";r=0;t=0')
                self.end_headers()
                return b""
            body = pages.get(unquote(urlsplit(self.path).path))
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", len(body or b""))
            if body:
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    return serve_http(Handler)


def interrupt_after_epochs(monkeypatch, *epoch_counts):
    """Raise KeyboardInterrupt when the total of finished epochs is in `epoch_counts`."""
    finish_epoch = Run.finish_epoch
    counter = itertools.count(1)

    def finish_and_interrupt(*arguments):
        finish_epoch(*arguments)
        if next(counter) in epoch_counts:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "finish_epoch", finish_and_interrupt)


def stop_after_one_epoch(config, monkeypatch, model=None):
    """Leave an interrupted run in the directory "stopped"."""
    config = config.copy_with(output_dir="stopped")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="config.resume"):
        interrupt_after_epochs(patch, 1)
        train(config, config.treebank, model or build_model(config))


def write_config(config):
    Path("config.yml").write_text(config.model_dump_json())


def read_model_metadata(directory):
    return json.loads(Path(directory, "model/model.json").read_text("utf-8"))


def evaluate_run(directory, **options):
    """Return the metrics on the dev sentences of `make_tiny_config`."""
    parser = Parser.load(directory, cuda_device="cpu", **options)
    return parser.evaluate(load_data("sample", limit_dev=20).dev)


def copy_writable(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in [Path(target), *Path(target).rglob("*/")]:
        path.chmod(0o755)
    return Path(target)


def record_encoded_batches(monkeypatch):
    """Return a list that receives each batch that goes through the frozen layers."""
    batches = []
    run_engine = BertEngine.__call__

    def record_and_run(engine, batch):
        batches.append(batch)
        return run_engine(engine, batch)

    monkeypatch.setattr(BertEngine, "__call__", record_and_run)
    return batches
