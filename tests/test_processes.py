"""Parsing in several processes, and parse --output_dir."""

import itertools
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path
from threading import RLock
from types import SimpleNamespace

import pytest
from conftest import DEV, TORCHRUN, CommandFailed, run_python

from headwise import HeadwiseError, Parser
from headwise.conllu import read_conllu
from headwise.system.processes import map_in_processes


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr("headwise.parser.CHUNK_SIZE", 100)
    monkeypatch.setattr("headwise.segmenter.stream.BATCH_LENGTH", 500)
    monkeypatch.setattr("headwise.segmenter.stream.SEGMENT_LENGTH", 700)


@pytest.fixture
def text():
    """Short paragraphs, and then a long one."""
    texts = [tree.text for tree in read_conllu(DEV)]
    return "\n\n".join(texts[:50]) + " ".join(texts[50:])


@pytest.mark.parametrize("flags", [["--raw", "--offsets", "in.txt"], [DEV, "--keep=heads"]])
def test_output_ignores_process_count(all_tasks_run, run_cli, small_tasks, text, flags):
    Path("in.txt").write_text(text)
    outputs = [
        run_cli("parse", all_tasks_run, *flags, "--confidence", f"--processes={count}")
        for count in (1, 3)
    ]
    assert outputs[0] == outputs[1]
    assert outputs[0].count("\troot\t") > 100


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_parse_text_in_processes(all_tasks_run, small_tasks, text, monkeypatch, platform):
    expected = Parser.load(all_tasks_run, processes=1).parse_text(text)
    parser = Parser.load(all_tasks_run, processes=2)
    monkeypatch.setattr("headwise.model.parallel.sys", SimpleNamespace(platform=platform))
    assert parser.parse_text(text) == expected
    assert multiprocessing.active_children() == []


def get_process_id(_):
    return os.getpid()


def test_default_is_one_process_per_thread(all_tasks_run, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    parser = Parser.load(all_tasks_run, cuda_device="cpu")
    assert list(parser.map_tasks(get_process_id, range(1))) == [os.getpid()]
    assert os.getpid() not in parser.map_tasks(get_process_id, range(3))


def test_worker_error_is_reported(all_tasks_run, small_tasks):
    sentences = [["word"] * 100, ["word"] * 100, ["q7" * 5000]]
    with pytest.raises(HeadwiseError, match="sentence 3: .* 4,000 subwords"):
        Parser.load(all_tasks_run, processes=2).parse(sentences)


def test_killed_worker_is_reported():
    with pytest.raises(HeadwiseError, match="was killed"):
        list(map_in_processes(signal.raise_signal, [signal.SIGKILL], 2, "fork", RLock()))


def test_closing_stops_workers():
    results = map_in_processes(
        time.sleep, itertools.chain([0], itertools.repeat(1000)), 2, "fork", RLock()
    )
    next(results)
    results.close()
    assert multiprocessing.active_children() == []


@pytest.fixture
def corpus():
    Path("corpus/inner").mkdir(parents=True)
    for name in ("a", "c", "inner/a", "inner/b"):
        Path(f"corpus/{name}.txt").write_text(f"The dog slept in {name}.\n")
    Path("corpus/bad.txt").write_bytes(b"Fine.\n\ncaf\xe9\n")
    return Path("corpus")


def list_outputs():
    return sorted(path.as_posix() for path in Path("out").rglob("*") if path.is_file())


EXPECTED_OUTPUTS = [f"out/{name}.conllu" for name in ("a", "c", "inner/a", "inner/b")]


@pytest.mark.parametrize("process_count", [1, 2])
def test_bad_file_fails_alone(all_tasks_run, run_cli, corpus, process_count):
    flags = ["--raw", "--output_dir=out", f"--processes={process_count}"]
    with pytest.raises(CommandFailed, match=r"(?s)bad.txt, line 3: not UTF-8.*4 files.* 1 failed"):
        run_cli("parse", all_tasks_run, corpus, *flags)
    assert list_outputs() == EXPECTED_OUTPUTS
    expected = run_cli("parse", all_tasks_run, "--raw", "corpus/inner/b.txt")
    assert Path("out/inner/b.conllu").read_text() == expected


def test_finished_files_are_skipped(all_tasks_run, run_cli, corpus):
    Path("corpus/bad.txt").unlink()
    Path("out").mkdir()
    Path("out/a.conllu").write_text("corrected")
    run_cli("parse", all_tasks_run, corpus, "--raw", "--output_dir=out")
    assert list_outputs() == EXPECTED_OUTPUTS

    os.utime("out/a.conllu", (0, 0))
    with pytest.raises(CommandFailed, match=r"(?s)a.txt is newer than .* 3 already finished"):
        run_cli("parse", all_tasks_run, corpus, "--raw", "--output_dir=out")
    assert Path("out/a.conllu").read_text() == "corrected"


def test_output_directory_is_not_input(all_tasks_run, run_cli):
    shutil.copy(DEV, "a.conllu")
    for _ in range(2):
        run_cli("parse", all_tasks_run, ".", "--output_dir=out")
    assert list_outputs() == ["out/a.conllu"]
    with pytest.raises(CommandFailed, match="would overwrite the input"):
        run_cli("parse", all_tasks_run, "out", "--output_dir=out")


def test_output_names_must_differ(all_tasks_run, run_cli, corpus):
    with pytest.raises(CommandFailed, match="would both be written to out/a.conllu"):
        run_cli("parse", all_tasks_run, "--raw", corpus, "corpus/inner", "--output_dir=out")


def test_torchrun_divides_files(all_tasks_run, corpus):
    command = ["-m", "headwise", "parse", all_tasks_run, corpus, "--raw", "--output_dir=out"]
    result = run_python(*TORCHRUN, *command)
    assert result.returncode == 1
    assert "4 files parsed, 0 already finished, 1 failed." in result.stderr
    assert list_outputs() == EXPECTED_OUTPUTS
