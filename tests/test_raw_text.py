"""The segmenter, and parsing from raw text."""

import io
import itertools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import pandas
import pytest
import regex
import torch
from conftest import (
    DEV,
    ROOT,
    UD,
    CommandFailed,
    build_parser_model,
    is_valid_ud,
    needs_ud,
    read_metrics,
    train_run,
)

from headwise import Config, HeadwiseError, Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.data.text import BLANK_LINE, Passage, split_passages
from headwise.segmenter import gold
from headwise.segmenter import training as segmenter_training
from headwise.segmenter.boundaries import Boundaries, build_sentences
from headwise.segmenter.characters import NON_PRINTING
from headwise.segmenter.layout import SOFT_BREAK
from headwise.segmenter.stream import segment_passages

TEXT = "The dog didn't bark. It slept in the\nold garden.\n \nA title\n\nWho is there?"
FRAGMENTS = [
    *"abcZ9.,!'你好กั้",
    "the ",
    ". ",
    " ",
    "\t",
    "\n",
    "\r\n",
    "\n\n",
    "\xa0",
    "\u2028",
    "\x1c",
    "\x85",
]
FRAGMENTS += [
    "\u200b",
    "\ufe0f",
    "\u0301",
    "\u0600",
    "\x01",
    "👨\u200d👩\u200d👧",
    "🇩🇪",
    "<s>",
    "#",
    "_",
    "ﷺ",
]


@pytest.fixture(scope="module")
def parser(all_tasks_run):
    return Parser.load(all_tasks_run, cuda_device="cpu")


def generate_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(40))) for _ in range(count)]


def get_token_forms(sentences):
    return [token.form for sentence in sentences for token in sentence.tokens]


def test_sentence_boundaries(parser):
    assert [sentence.text for sentence in parser.parse_text(TEXT)] == [
        "The dog didn't bark.",
        "It slept in the old garden.",
        "A title",
        "Who is there?",
    ]


def test_words_as_dataframe(parser):
    sentence = parser.parse_text(TEXT)[0]
    table = pandas.DataFrame(sentence)
    assert list(table.form) == ["The", "dog", "did", "n't", "bark", "."]
    assert TEXT[table.start[3] : table.end[3]] == "didn't"
    assert table.lemma[0] == "the"
    assert list(table["head"]) == sentence.heads


def test_source_locations(parser):
    locations = [sentence.source_location for sentence in parser.parse_text("\n" + TEXT)]
    assert locations == [f"text 1, line {number}" for number in (2, 2, 5, 7)]


def test_characters_are_preserved(parser):
    texts = [*generate_texts(300), "x" * 9000, "a " * 5000, "你" * 3000]
    for text, sentences in zip(texts, parser.parse_texts(texts), strict=True):
        lines = [line for line in io.StringIO(text, newline="") if not BLANK_LINE.fullmatch(line)]
        expected = "".join("".join(lines).split())
        assert "".join("".join(get_token_forms(sentences)).split()) == expected
        spans = list(dict.fromkeys(span for sentence in sentences for span in sentence.spans))
        forms = [" ".join(SOFT_BREAK.sub("", text[a:b]).split()) for a, b in spans]
        assert forms == get_token_forms(sentences)
        for sentence in sentences:
            assert not re.search(r"\n\s*\n", text[sentence.spans[0][0] : sentence.spans[-1][1]])
            assert all(NON_PRINTING.sub("", word) for word in sentence.words) or len(sentence) == 1
        for emoji in regex.finditer("👨\u200d👩\u200d👧", text):
            assert not any(emoji.start() < end < emoji.end() for _, end in spans)


@pytest.fixture
def text_directory():
    Path("texts").mkdir()
    Path("texts/a b.txt").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode())
    Path("texts/odd.txt").write_bytes("\n\n".join(generate_texts(100)).encode())
    Path("texts/picture.png").write_bytes(b"\x89\0")
    return Path("texts")


def test_output_is_valid_ud(all_tasks_run, run_cli, text_directory):
    flags = ["--raw", "--offsets", "--confidence"]
    run_cli("parse", all_tasks_run, *flags, text_directory, "-o", "out.conllu")
    assert is_valid_ud("out.conllu")


def test_document_comments(all_tasks_run, run_cli, text_directory):
    run_cli("parse", all_tasks_run, "--raw", text_directory, "-o", "out.conllu")
    sentences = read_conllu("out.conllu")
    names = filter(None, (sentence.get_comment("newdoc id") for sentence in sentences))
    assert list(names) == [str(text_directory / name) for name in ("a_b.txt", "odd.txt")]
    assert [sentence.get_comment("newpar") for sentence in sentences[:4]] == ["", None, "", ""]


def test_output_cannot_be_an_input(all_tasks_run, run_cli, text_directory):
    with pytest.raises(CommandFailed, match="would overwrite"):
        run_cli("parse", all_tasks_run, "--raw", text_directory, "-o", "texts/odd.txt")


@pytest.mark.parametrize("flags", [["--raw"], ["--raw", "--lines"], ["--lines"], ["--text=en"]])
def test_offsets_in_concatenated_windows_files(all_tasks_run, run_cli, flags):
    text = "The dog didn't bark.\r\n\ufeffIt slept.\r\n\r\n\ufeffWho is there?\r\n"
    Path("in").write_bytes(("\ufeff" + text).encode())
    output = run_cli("parse", all_tasks_run, "in", "--offsets", *flags)
    tokens = re.findall(r"(?m)^[\d-]+\t([^\t]*)\t.*TokenRange=(\d+):(\d+)", output)
    assert "\ufeff" not in output
    assert tokens[-1][0].endswith("?")
    assert all(text[int(start) : int(end)] == form for form, start, end in tokens)


def test_invisible_line_is_blank(parser):
    sentences = parser.parse_text("She left.\n\u200b\nHe stayed.")
    assert [sentence.text for sentence in sentences] == ["She left.", "He stayed."]


def test_long_sentence_does_not_abort(all_tasks_run, run_cli):
    Path("in").write_text("Fine.\n" + "q7" * 5000 + "\nGood.\n")
    run_cli("parse", all_tasks_run, "--raw", "--lines", "in", "-o", "out")
    assert [sentence.heads.count(0) for sentence in read_conllu("out")] == [1, 1, 1]


@pytest.mark.parametrize("sentence", ["abc.", "यह।"])
def test_long_text_without_spaces(parser, sentence):
    text = sentence * (51_000 // len(sentence))
    assert "".join(get_token_forms(parser.parse_text(text))) == text


@pytest.mark.parametrize("segment_length", [700, 20_000])
def test_output_ignores_wrapping(all_tasks_run, run_cli, monkeypatch, segment_length):
    monkeypatch.setattr("headwise.data.text.PASSAGE_LENGTH", segment_length)
    monkeypatch.setattr("headwise.segmenter.stream.SEGMENT_LENGTH", segment_length)
    text = "The café is old. " + " ".join(sentence.text for sentence in read_conllu(DEV))
    outputs = []
    for variant in (text, unicodedata.normalize("NFD", text).replace(" ", " \n  ")):
        Path("in").write_text(variant, "utf-8")
        outputs.append(run_cli("parse", all_tasks_run, "--raw", "in"))
    assert outputs[0] == outputs[1]
    assert outputs[0].count("# text") > 100


def test_lines_flag(all_tasks_run, run_cli):
    Path("in").write_text("It rains. We don't mind.\n\nno full stop\n")
    run_cli("parse", all_tasks_run, "--raw", "--lines", "in", "-o", "out")
    assert [" ".join(sentence.words) for sentence in read_conllu("out")] == [
        "It rains . We do n't mind .",
        "no full stop",
    ]


def test_long_paragraph(parser, monkeypatch):
    text = " ".join(sentence.text for sentence in read_conllu(DEV))
    expected = parser.parse_text(text)
    monkeypatch.setattr("headwise.data.text.PASSAGE_LENGTH", 500)
    monkeypatch.setattr("headwise.segmenter.stream.SEGMENT_LENGTH", 700)
    sentences = parser.parse_text(text)
    assert len({s.text for s in expected} ^ {s.text for s in sentences}) <= 4
    assert "".join(get_token_forms(sentences)) == text.replace(" ", "")
    assert all(text[s.spans[0][0] : s.spans[-1][1]] == s.text for s in sentences)


def test_endless_paragraph_streams(parser):
    lines = enumerate(itertools.repeat("The dog slept in the garden.\n"), start=1)
    _, sentences = next(segment_passages(split_passages(lines, "endless"), parser.find_boundaries))
    assert sentences[0].text == "The dog slept in the garden."


@contextmanager
def start_parse_process(run, *flags, stdin=subprocess.PIPE):
    command = [sys.executable, "-m", "headwise", "parse", run, *flags]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        command, env=env, stdin=stdin, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_sentence_text(process):
    block = "".join(itertools.takewhile(str.strip, process.stdout))
    return re.search("# text = (.*)", block)[1]


@pytest.mark.parametrize(("flags", "ending"), [(["--raw"], "\n\n"), (["--raw", "--lines"], "\n")])
def test_pipe_gets_prompt_answer(all_tasks_run, flags, ending):
    with start_parse_process(all_tasks_run, *flags) as process:
        for text in ("The dog slept.", "A title"):
            print(text, end=ending, file=process.stdin, flush=True)
            assert read_sentence_text(process) == text
        process.stdin.close()
        assert process.wait() == 0


def test_pipe_pause_does_not_end_sentence(all_tasks_run):
    with start_parse_process(all_tasks_run, "--raw") as process:
        print("Hello.\n\nThe dog slept in", file=process.stdin, flush=True)
        assert read_sentence_text(process) == "Hello."  # this is sent at the pause
        print("the garden.\n", file=process.stdin, flush=True)
        assert read_sentence_text(process) == "The dog slept in the garden."


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_terminal_pause_ends_sentence(all_tasks_run):
    controller, terminal = os.openpty()
    with start_parse_process(all_tasks_run, "--raw", stdin=terminal) as process:
        os.write(controller, b"A title\n")
        assert read_sentence_text(process) == "A title"


def test_empty_texts(parser):
    assert parser.parse_texts(["", " \n"]) == [[], []]


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("parse", "A string.", "use parse_text"),
        ("parse_texts", "A string.", "use parse_text"),
        ("parse_texts", ["Fine.", float("nan")], "text 2 must be a string"),
        ("parse_text", "caf\udce9", "lone surrogate"),
    ],
    ids=["parse", "parse_texts", "nan", "surrogate"],
)
def test_invalid_text(parser, method, argument, message):
    with pytest.raises(HeadwiseError, match=message):
        getattr(parser, method)(argument)


def test_suggested_command_adds_segmenter(trained_runs, run_cli):
    shutil.copytree(trained_runs[0], "my run")
    expected = run_cli("parse", "my run", DEV)
    with pytest.raises(CommandFailed, match="has no segmenter") as failure:
        run_cli("evaluate", "my run", DEV, "--raw")
    run_cli(*shlex.split(str(failure.value).split("headwise ")[1]))
    assert json.loads(run_cli("evaluate", "my run", DEV, "--raw", "--json"))["words"] > 0.95
    assert run_cli("parse", "my run", DEV) == expected


@pytest.mark.parametrize("name", ["model", "model.previous"])
def test_saving_keeps_user_files(trained_runs, run_cli, name):
    """model.previous is what a crash between the two renames leaves."""
    shutil.copytree(trained_runs[0], "run")
    Path("run/model/README.md").write_text("mine")
    Path("run/model").rename(f"run/{name}")
    run_cli("add-segmenter", "run", "--segmenter_epochs=1")
    assert Path("run/model/README.md").read_text() == "mine"


def test_add_segmenter_needs_replace(all_tasks_run, run_cli):
    path = shutil.copytree(all_tasks_run, Path("run")) / "model/segmenter.safetensors"
    original = path.read_bytes()
    with pytest.raises(CommandFailed, match="already has a segmenter.*--replace"):
        run_cli("add-segmenter", "run")
    assert path.read_bytes() == original
    run_cli("add-segmenter", "run", "--replace", "--segmenter_epochs=1")
    assert path.read_bytes() != original


def test_resume_trains_segmenter_once(config, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    config = config.copy_with(tasks=["segmentation"], segmenter_epochs=1)
    uninterrupted = train_run(config)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("headwise.training.add_segmenter.train_segmenter", interrupt)
        train_run(config.copy_with(output_dir=Path("stopped")))
    for _ in range(2):
        resumed = train_run(config.copy_with(resume=Path("stopped")))
        monkeypatch.setattr("headwise.training.add_segmenter.train_segmenter", None)
    file = "model/segmenter.safetensors"
    assert (resumed / file).read_bytes() == (uninterrupted / file).read_bytes()
    assert read_metrics(resumed) == read_metrics(uninterrupted)


@pytest.mark.parametrize(("layer_count", "expected_width"), [(0, 48), (1, 96)])
def test_segmenter_width(config, monkeypatch, layer_count, expected_width):
    monkeypatch.setattr("headwise.segmenter.training.SMALL_CORPUS_SIZE", 100)
    config = config.copy_with(encoder_layers=layer_count, epochs=1, segmenter_epochs=1)
    parser = Parser.load(train_run(config.copy_with(tasks="segmentation")))
    assert parser.load_segmenter().tagger.boundary.in_features == expected_width


def test_limit_segmenter_keeps_all_expansions(config, monkeypatch):
    trees = [Sentence(["a", str(i)]) for i in range(8)]
    for i, tree in enumerate(trees):
        tree.multiword_tokens = [["1-2", f"x{i}", *"_" * 8]]
    sizes = []
    make_examples = segmenter_training._make_examples

    def record_size(sample, tokenizer):
        sizes.append(len(sample))
        return make_examples(sample, tokenizer)

    monkeypatch.setattr(segmenter_training, "_make_examples", record_size)
    config = config.copy_with(limit_segmenter=3, segmenter_epochs=1)
    model = build_parser_model(torch.nn.Identity(), config.encoder)
    segmenter = segmenter_training.train_segmenter(config, trees, model.tokenizer, model.device)
    assert sizes == [3]
    assert len(segmenter.settings.expansions) == 8


def test_expansion_depends_on_context():
    contracted = Sentence(["Il", "parle", "de", "les", "10 000", "."])
    contracted.multiword_tokens = [["3-4", "des", *"_" * 8]]
    plain = Sentence(["Il", "mange", "des", "10 000", "."])
    parser = train_segmenter_on(contracted, plain)
    sentences = parser.parse_text("Il mange des 10 000 . Il parle des 10\n000 .")
    assert [sentence.words for sentence in sentences] == [plain.words, contracted.words]


@needs_ud
@pytest.mark.parametrize("file", sorted(UD.glob("*/*dev.conllu")), ids=lambda file: file.stem)
def test_gold_boundaries_round_trip(file):
    trees = read_conllu(file)
    expansions = gold.build_expansion_table(trees)
    rebuilt_trees = []
    for paragraph in gold.split_paragraphs(trees, 12):
        characters, types, _ = gold.label_characters(paragraph)
        passage = Passage(gold.reconstruct_text(paragraph), "gold", 1, 0)
        rebuilt_trees += build_sentences(passage, characters, Boundaries(types, {}), False)
    for tree, rebuilt in zip(trees, rebuilt_trees, strict=True):
        assert rebuilt.text == " ".join(tree.text.split())
        for token, rebuilt_token in zip(tree.tokens, rebuilt.tokens, strict=True):
            assert token.words == rebuilt_token.words or token.form.lower() in expansions


@pytest.mark.parametrize("page", ["raw-text.md", "one-sentence.md"])
def test_manual_examples(all_tasks_run, page):
    shutil.copytree(all_tasks_run, "runs/cpu")
    names = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8")):
        exec(block, names)
    if page == "raw-text.md":
        assert all(names["text"][a:b] == form for _, form, a, b in names["arguments"])
        assert names["arguments"]
    else:
        assert names["edges"].shape == (1, 6, 6) and list(names["heads"][0]).count(0) == 1


def train_segmenter_on(*trees):
    """Return a parser that was trained on copies of `trees`, with arbitrary heads."""
    for tree in trees:
        tree.heads = list(range(len(tree)))
    write_conllu("train.conllu", random.Random(0).choices(trees, k=150))
    settings = {"encoder_layers": 0, "epochs": 1, "mlp_dim": 8, "tasks": "segmentation"}
    config = Config(treebank="train.conllu", dev_treebank="train.conllu", **settings)
    return Parser.load(train_run(config))


def get_words(parser, text):
    return " | ".join(" ".join(sentence.words) for sentence in parser.parse_text(text))


def test_typographic_apostrophe():
    parser = train_segmenter_on(Sentence(["L'", "homme", "dort"], misc=["SpaceAfter=No", "_", "_"]))
    assert get_words(parser, "L’homme dort") == "L’ homme dort"


def test_unspaced_text():
    """As in Japanese-GSD, each sentence is marked as a document."""
    expected = "雨 が 降り まし た 。 | 私 は 家 に い まし た 。"
    trees = [Sentence(text.split(), comments=["# newdoc"]) for text in expected.split("|")]
    for tree in trees:
        tree.misc = ["SpaceAfter=No"] * len(tree)
    parser = train_segmenter_on(*trees)
    assert get_words(parser, "雨が降りました。私は家にいました。") == expected
    assert get_words(parser, "雨が降\nりました。私は家にいま\r\nした。") == expected
    assert len(gold.split_paragraphs(trees * 5)) == 1  # so evaluate --raw has to find the ends


def test_treebank_without_punctuation():
    parser = train_segmenter_on(Sentence(["καὶ", "εἶπεν", "αὐτοῖς", "ἔρχεσθε"]))
    words = get_words(parser, "καὶ εἶπεν αὐτοῖς, ἔρχεσθε.").replace(" |", "")
    assert words == "καὶ εἶπεν αὐτοῖς , ἔρχεσθε ."


@pytest.mark.parametrize(
    ("text", "sentence_count"),
    [
        ("The old garden\nThe dog slept in the garden all day long.", 2),
        ("The dog slept in the garden of\nMary and her sister all day.", 1),
    ],
)
def test_heading_is_a_sentence(parser, text, sentence_count):
    assert len(parser.parse_text(text)) == sentence_count
