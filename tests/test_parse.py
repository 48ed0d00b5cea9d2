"""headwise parse and headwise evaluate, and the Parser behind them."""

import copy
import json
import multiprocessing
import os
import pickle
import random
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import (
    DEV,
    ROOT,
    UD,
    CommandFailed,
    get_basic_columns,
    is_valid_ud,
    needs_ud,
    read_best_metrics,
    read_metrics,
    run_python,
    train_run,
)
from udtools import udeval

from headwise import HeadwiseError, Parser, Sentence
from headwise.conllu import read_conllu, write_conllu

TEXT = """\
# newdoc

# text = Don't\tgo\u00a0
1-2	Don't	_	_	_	_	_	_	_	SpaceAfter=No
1	Do	do	ODD	VB	Mood=Imp	99	root	3:aux	_
2	n't	not	_	RB	_	2	_	_	Note=a b\u2028
2.1	you	you	_	_	_	_	_	3:nsubj	_
3	go	go	_	_	_	-1	root	0:root	HeadProb=7|A=1

1	#	_	_	_	_	_	_	_	_

# the end

"""
UNUSUAL_SENTENCES = [
    ["x"],
    ["\u200b", "\ufeff", "\xa0", "\x01", "▁"],  # which give no subword
    ["<s>", "</s>", "<pad>", "<mask>", "<unk>"],
    ["New York", "_", "#", "# text = a", "a\u2028b", "c\x85d\x0ce"],
    ["many"] * 100,  # the encoder takes 64 subwords
    ["a", "".join(random.Random(0).choices("qxzjk019", k=300)), "word"],
    ["Dogs", "bark", "."] * 350,
]


def remove_predictions(text):
    """Remove the words' UPOS, HEAD, DEPREL and DEPS, the empty nodes, and HeadProb."""
    text = re.sub(r"(?m)^\d+\.\d+\t.*\n|HeadProb=7\|", "", text)
    pattern = r"(?m)^(\d+(?:\t[^\t]*){2})\t[^\t]*((?:\t[^\t]*){2})(?:\t[^\t]*){3}"
    return re.sub(pattern, r"\1\2", text)


@pytest.fixture
def input_file():
    Path("in.conllu").write_text(TEXT, "utf-8")
    return Path("in.conllu")


def test_other_values_are_preserved(trained_runs, run_cli, input_file):
    output = run_cli("parse", trained_runs[0], input_file)
    assert remove_predictions(output) == remove_predictions(TEXT)


def test_command_equals_python(trained_runs, run_cli, input_file):
    run_cli("parse", trained_runs[0], input_file, "-o", "out")
    expected = Parser.load(trained_runs[0]).parse([["Do", "n't", "go"], ["#"]])
    expected[0].tags[0] = "ODD"  # the file's own value
    assert get_basic_columns(read_conllu("out")) == get_basic_columns(expected)


def test_parsing_does_not_write_cache(trained_runs, run_cli, input_file):
    run_cli("parse", trained_runs[0], input_file)
    assert not Path("cache").exists()


def test_stale_values_are_removed(trained_runs, run_cli, input_file):
    run_cli("parse", trained_runs[0], input_file, "-o", "out")
    tree = read_conllu("out")[0]
    assert (tree.deps, tree.empty_nodes, tree.misc[2]) == (["_"] * 3, [], "A=1")


def test_confidence_flag(trained_runs, run_cli, input_file):
    run_cli("parse", trained_runs[0], "--confidence", input_file, "-o", "out")
    (tree,) = Parser.load(trained_runs[0]).parse([["Do", "n't", "go"]])
    pairs = zip(["", "Note=a b\u2028|", "A=1|"], tree.confidence, strict=True)
    assert read_conllu("out")[0].misc == [f"{misc}HeadProb={p:.4f}" for misc, p in pairs]


def test_in_place_protects_known_heads(trained_runs, run_cli, input_file):
    with pytest.raises(CommandFailed, match="in.conllu, line 5: .*--keep none"):
        run_cli("parse", trained_runs[0], input_file, "-o", input_file)
    assert input_file.read_text("utf-8") == TEXT


def test_in_place_with_keep_none(trained_runs, run_cli, input_file):
    run_cli("parse", trained_runs[0], input_file, "-o", input_file, "--keep=none")
    expected = Parser.load(trained_runs[0]).parse([["Do", "n't", "go"], ["#"]])
    assert get_basic_columns(read_conllu(input_file)) == get_basic_columns(expected)


def test_in_place_without_heads(trained_runs, run_cli):
    write_conllu("in.conllu", [Sentence(["Hi"])])
    run_cli("parse", trained_runs[0], "in.conllu", "-o", "in.conllu")
    assert read_conllu("in.conllu")[0].heads == [0]


def run_in_shell(run, arguments):
    command = f"{shlex.join([sys.executable, '-m', 'headwise', 'parse', str(run)])} {arguments}"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, shell=True, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "arguments",
    [
        "--raw -o in.conllu < in.conllu",
        "-o in.conllu < in.conllu",
        "in.conllu >> in.conllu",
        "< in.conllu >> in.conllu",
    ],
)
def test_redirection_cannot_overwrite_input(input_file, arguments):
    assert "would overwrite" in run_in_shell("no-run", arguments).stderr
    assert input_file.read_text("utf-8") == TEXT


def test_directory_excludes_redirected_output(trained_runs, input_file):
    assert run_in_shell(trained_runs[0], ". > parsed.conllu").returncode == 0
    assert len(read_conllu("parsed.conllu")) == 2


def test_directory_traversal(trained_runs, run_cli):
    for name in ["a/b", "a/.ipynb_checkpoints/c", "a/.venv/d", "a/old.txt/e", "outside/f"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.txt").write_text(Path(name).name)
    Path("a/link").symlink_to("../outside")
    Path("outside/cycle").symlink_to("../a")
    output = run_cli("parse", trained_runs[0], "--lines", "a")
    assert re.findall("# text = (.*)", output) == ["b", "f", "e"]


def test_latin_1_file_name(trained_runs, run_cli):
    names = [os.fsdecode(b"caf\xe9.txt"), "other.txt"]
    for name in names:
        Path(name).write_text("Hi")
    run_cli("parse", trained_runs[0], "--lines", *names, "-o", "out")
    assert read_conllu("out")[0].get_comment("newdoc id").startswith("caf")


def test_windows_file_on_stdin(trained_runs, run_cli):
    Path("in.conllu").write_text(TEXT, "utf-8")
    saved = "\ufeff" + TEXT.strip().replace("\n", "\r\n")
    result = run_python(
        "-m", "headwise", "parse", trained_runs[0], stdin=saved, PYTHONIOENCODING="ascii"
    )
    assert result.stdout == run_cli("parse", trained_runs[0], "in.conllu")
    assert result.stderr.startswith("Kept 7 known values")


@pytest.mark.parametrize("flags", [[], ["--lines"], ["--text=en"]])
def test_empty_file(trained_runs, run_cli, flags):
    Path("empty").touch()
    assert run_cli("parse", trained_runs[0], "empty", *flags) == ""


def test_stream_is_parsed_in_chunks(trained_runs, monkeypatch):
    parser = Parser.load(trained_runs[0])
    sentences = read_conllu(DEV)
    expected = list(parser.predict_trees(sentences))
    monkeypatch.setattr("headwise.parser.CHUNK_SIZE", 50)
    stream = iter(sentences)
    assert next(parser.predict_trees(stream)) == expected[0]
    assert len(list(stream)) > len(sentences) - 10
    assert list(parser.predict_trees(sentences)) == expected


def test_threads_share_parser(trained_runs):
    parser = Parser.load(trained_runs[0])
    inputs = [[sentence.words] for sentence in read_conllu(DEV)[:40]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(parser.parse, inputs)) == list(map(parser.parse, inputs))


def test_failure_preserves_output(trained_runs, run_cli):
    Path("in.conllu").write_text(TEXT * 60 + "1\tbroken\n", "utf-8")
    Path("out").write_text("original")
    with pytest.raises(CommandFailed, match="in.conllu, line 781: expected 10 columns"):
        run_cli("parse", trained_runs[0], "in.conllu", "-o", "out")
    assert Path("out").read_text() == "original"
    assert len(list(Path().iterdir())) == 2


def test_output_through_symlink_keeps_mode(trained_runs, run_cli):
    Path("out").touch(0o600)
    Path("link").symlink_to("out")
    run_cli("parse", trained_runs[0], DEV, "-o", "link")
    assert len(read_conllu("out")) == 106
    assert Path("out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("architecture", ["mlp", "biaffine", "disentangled"])
def test_unusual_sentences_get_trees(config, run_cli, architecture):
    chains = [
        Sentence(w, list(range(len(w))), ["root"] + ["dep"] * (len(w) - 1), ["X"] * len(w))
        for w in UNUSUAL_SENTENCES
    ]
    Path("ud").mkdir()
    for split in ("train", "dev"):
        write_conllu(f"ud/{split}.conllu", chains)
    config.architecture, config.treebank, config.epochs = architecture, "ud", 1
    config.context_dim, config.context_layers = 64, 1
    directory = train_run(config)
    assert 0 < read_metrics(directory)[0]["train_loss"] < 100

    write_conllu("bare.conllu", map(Sentence, UNUSUAL_SENTENCES))
    run_cli("parse", directory, "bare.conllu", "--confidence", "-o", "out.conllu")
    trees = read_conllu("out.conllu")  # raises on a cycle
    for words, tree in zip(UNUSUAL_SENTENCES, trees, strict=True):
        assert tree.words == words and tree.heads.count(0) == 1
        assert tree.labels == ["dep" if head else "root" for head in tree.heads]


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("\n\n" + "".join(f"{k}\ta" + "\t_" * 8 + "\n" for k in range(1, 4002)), []),
        ("Fine .\n\n" + "a " * 4001, ["--lines"]),
    ],
    ids=["conllu", "lines"],
)
def test_sentence_limit_precedes_loading(run_cli, text, flags):
    Path("in").write_text(text)
    with pytest.raises(
        CommandFailed, match="in, line 3: the sentence exceeds the limit of 4,000 words"
    ):
        run_cli("parse", "no-run", "in", *flags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a"] * 4001, "sentence 2: .* limit of 4,000 words"),
        (["q7" * 8000], "sentence 2: .* limit of 4,000 subwords"),
        (["a" * 20_000_000], "sentence 2: .* limit of 50,000 characters"),
        (["caf\udce9"], "sentence 2 contains the lone surrogate"),
        ("A string .", "sentence 2 must be a list of words.* parse_text"),
        *((w, "sentence 2 must be a list of") for w in ([], ["a", 1], None, {"a": 1}, {"a"})),
    ],
)
def test_invalid_sentence(trained_runs, words, message):
    with pytest.raises(HeadwiseError, match=message):
        Parser.load(trained_runs[0]).parse([["Fine"], words])


UNSAFE_WORDS = ["<b>", "a\tb\nc", "", "&\x01"]


def test_conllu_escapes_words(trained_runs):
    (tree,) = Parser.load(trained_runs[0]).parse([UNSAFE_WORDS])
    Path("out").write_text(f"{tree}\n")
    assert read_conllu("out") == [replace(tree, words=["<b>", "a b c", "_", "&\x01"])]


def test_svg_escapes_words(trained_runs):
    (tree,) = Parser.load(trained_runs[0]).parse([UNSAFE_WORDS])
    shapes = list(ElementTree.fromstring(tree._repr_svg_()))
    assert {"<b>", "& ", *tree.labels} <= {shape.text for shape in shapes}
    assert sum(shape.get("fill") == "none" for shape in shapes) == 4


RUNNING_TEXT = """\
He didn't go, Mr. Smith said. "Why
not?!" she asked (twice.) Cafe\u0301s\tclose\xa0at 5

A title
"""


@pytest.mark.parametrize("flag", ["--lines", "--text=en"])
def test_text_output_is_valid_ud(trained_runs, run_cli, flag):
    Path("in").write_text(RUNNING_TEXT + "\n# _ 1-2\u2028x\n", "utf-8")
    run_cli("parse", trained_runs[0], "in", flag, "--confidence", "-o", "out.conllu")
    texts = re.findall("# text = (.*)", Path("out.conllu").read_text("utf-8"))
    assert " ".join(texts).split() == Path("in").read_text("utf-8").replace("e\u0301", "é").split()
    assert is_valid_ud("out.conllu")  # which checks SpaceAfter against the text


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "--raw, --lines or --text"), (["--text=english"], "cannot tokenize the language")],
)
def test_text_flag_errors(run_cli, flags, message):
    Path("in").write_text("Dogs bark.")
    with pytest.raises(CommandFailed, match=message):
        run_cli("parse", "run", "in", *flags)


def test_rules_need_spacy(run_cli, monkeypatch):
    Path("in").write_text("Dogs bark.")
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(CommandFailed, match="needs spaCy"):
        run_cli("parse", "run", "in", "--text=en")


@pytest.mark.parametrize(
    "gold",
    [DEV]
    + [
        pytest.param(UD / file, marks=needs_ud)
        for file in ("UD_German-GSD/de_gsd-ud-dev.conllu", "UD_Vietnamese-VTB/vi_vtb-ud-dev.conllu")
    ],
)
def test_metrics_equal_ud_scorer(trained_runs, run_cli, gold):
    text = gold.read_text("utf-8")
    Path("in").write_text(re.sub(r"(?m)^(\d+(\t[^\t]*){2})\t\w+", r"\1\t_", text), "utf-8")
    run_cli("parse", trained_runs[0], "in", "-o", "out")
    assert remove_predictions(Path("out").read_text("utf-8")) == remove_predictions(text)

    metrics = json.loads(run_cli("evaluate", trained_runs[0], gold, "--json"))
    expected = udeval.evaluate(*map(udeval.load_conllu_file, [str(gold), "out"]))
    for key in ("uas", "las", "upos"):
        assert 0 < metrics[key] == pytest.approx(expected[key.upper()].f1, abs=1e-9)
    pairs = zip(read_conllu(gold), read_conllu("out"), strict=True)
    matches = [gold_tree.heads == tree.heads for gold_tree, tree in pairs]
    assert metrics["exact_match"] == sum(matches) / len(matches) >= metrics["labelled_match"]
    assert metrics.keys() == read_best_metrics(trained_runs[0]).keys()


def test_evaluate_table(trained_runs, run_cli):
    lines = run_cli("evaluate", *trained_runs, DEV).splitlines()
    table = dict(line.rsplit(maxsplit=1) for line in lines)
    expected = Parser.load(*trained_runs).evaluate(read_conllu(DEV))
    assert table["UAS"] == f"{expected['uas']:.2%}"
    assert len(table) == 7


def test_ensemble_flag(trained_runs, run_cli):
    run_cli("parse", trained_runs[0], "--ensemble", trained_runs[1], DEV, "-o", "out")
    expected = Parser.load(*trained_runs).predict_trees(read_conllu(DEV))
    assert [tree.heads for tree in read_conllu("out")] == [tree.heads for tree in expected]


def test_int8_recovers_from_corrupt_cache(trained_runs, run_cli):
    pytest.importorskip("ctranslate2")
    expected = Parser.load(trained_runs[0]).evaluate(read_conllu(DEV))["uas"]
    for _ in range(2):
        output = run_cli("evaluate", trained_runs[0], DEV, "--json", "--precision=int8")
        assert json.loads(output)["uas"] == pytest.approx(expected, abs=0.02)
        (archive,) = Path("cache/int8").iterdir()
        data = archive.read_bytes()
        archive.write_bytes(data[:1000] + bytes(4_000_000) + data[4_001_000:])


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        (
            "en",
            RUNNING_TEXT,
            'He|did|n\'t|go|,|Mr.|Smith|said|. "|Why|not|?|!|" she|asked|(|twice|.|) '
            "Cafés|close|at|5 A|title",
        ),
        ("fr", "« Il pleut. » Personne ne répond.", "«|Il|pleut|.|» Personne|ne|répond|."),
        ("de", "Er rief: „Es ist weg.“ Dann ging er.", "Er|rief|:|„|Es|ist|weg|.|“ Dann|ging|er|."),
        ("de", "Er ging. »Halt!« Sie kam.", "Er|ging|. »|Halt|!|« Sie|kam|."),
        (
            "en",
            "I ❤\ufe0f it 👨\u200d👩\u200d👧 🇩🇪.\u200b",
            "I|❤\ufe0f|it|👨\u200d👩\u200d👧|🇩🇪|.\u200b",
        ),
    ],
)
def test_rule_segmentation(trained_runs, run_cli, language, text, expected):
    Path("in").write_text(text, "utf-8")
    run_cli("parse", trained_runs[0], "in", "--text", language, "-o", "out")
    assert " ".join("|".join(sentence.words) for sentence in read_conllu("out")) == expected


@pytest.mark.parametrize("language", ["zh", "ja", "th", "vi", "zh-Hans"])
def test_rules_reject_language(run_cli, language):
    Path("in").write_text("iPhone")
    with pytest.raises(CommandFailed, match="rules cannot find the words.* --raw"):
        run_cli("parse", "no-run", "in", "--text", language)


@pytest.mark.parametrize("flags", [[], ["--lines"], ["--text=en"], ["--raw"], ["--raw", "--lines"]])
def test_word_limit_precedes_loading(run_cli, flags):
    Path("in").write_text("a" * 20_000_000)
    with pytest.raises(CommandFailed, match="in, line 1: .*exceeds the limit"):
        run_cli("parse", "no-run", "in", *flags)


def test_equal_sentences_share_no_state(trained_runs):
    words = ["Cows", "eat"]
    first, second = Parser.load(trained_runs[0]).parse([words] * 2)
    expected = copy.deepcopy(second)
    assert first == expected
    first.words[0] = "Pigs"
    first.heads[0] = 9
    first.labels[0] = "x"
    first.scores[:] = 0
    assert second == expected
    assert second.scores.any()
    assert words == ["Cows", "eat"]


def test_parser_in_process_pool(trained_runs):
    parser = Parser.load(trained_runs[0])
    inputs = [[sentence.words] for sentence in read_conllu(DEV)[:4]]
    expected = list(map(parser.parse, inputs))
    assert pickle.loads(pickle.dumps(parser)).parse(inputs[0]) == expected[0]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(parser.parse, inputs) == expected


def test_process_pool_reports_moved_run(trained_runs):
    parser = Parser.load(shutil.copytree(trained_runs[0], Path("run")))
    shutil.move("run", "moved")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.map_async(parser.parse, [[["Hi"]]])
        with pytest.raises(HeadwiseError, match="there is no run at"):
            result.get(timeout=120)


def test_dash_is_stdout(trained_runs, run_cli):
    expected = run_cli("parse", trained_runs[0], DEV)
    assert run_cli("parse", trained_runs[0], DEV, "-o", "-") == expected
    assert not Path("-").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk(trained_runs, run_cli):
    with pytest.raises(CommandFailed, match="cannot write /dev/full: No space left"):
        run_cli("parse", trained_runs[0], DEV, "-o", "/dev/full")


def test_conllu_plus_is_rejected(run_cli):
    header = "# global.columns = ID FORM LEMMA UPOS FEATS HEAD DEPREL MISC MY:NE MY:MWE\n"
    Path("in").write_text(header + "1\tHi" + "\t_" * 8 + "\n")
    with pytest.raises(CommandFailed, match="line 1: CoNLL-U Plus"):
        run_cli("parse", "no-run", "in")


def test_sigterm(trained_runs):
    command = [sys.executable, "-m", "headwise", "parse", trained_runs[0], "--lines", "-o", "out"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as process:
        while not list(Path().glob(".*.tmp")):
            assert process.poll() is None
            time.sleep(0.05)
        process.terminate()
        assert process.wait() == 130 and process.stderr.read() == b"\ninterrupted\n"
    assert not list(Path().iterdir())
