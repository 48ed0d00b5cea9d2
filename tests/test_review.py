"""headwise review"""

import json
from pathlib import Path

import pytest
from conftest import DEV, CommandFailed, needs_chromium, open_page

from headwise import Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.review import describe_unusual_values


@pytest.fixture
def trees(all_tasks_run):
    """The model's own trees, with a wrong value in each reviewed column of the first."""
    words = [["The", "dog", "barked", "."], *(tree.words for tree in read_conllu(DEV)[:20])]
    trees = Parser.load(all_tasks_run).parse(words)
    trees[0].heads[3] = 1
    trees[0].labels[1] = "nsbuj"
    trees[0].tags[0] = "VERB"
    trees[0].comments = ["# sent_id = <b>first"]
    write_conllu("in.conllu", trees)
    return trees


def test_errors_come_first(all_tasks_run, run_cli, trees):
    output = run_cli("review", all_tasks_run, "in.conllu", "--json")
    items = list(map(json.loads, output.splitlines()))
    assert " ".join(items[0]) == "sent_id id form column value suggestion probability"
    assert len(items) == 4 * sum(map(len, trees))
    probabilities = [item["probability"] for item in items]
    assert probabilities == sorted(probabilities)
    first_items = {tuple(item.values())[:-1] for item in items[:5]}
    assert first_items >= {
        ("<b>first", 2, "dog", "labels", "nsbuj", "nsubj"),
        ("<b>first", 4, ".", "heads", 1, 3),
        ("<b>first", 1, "The", "upos", "VERB", "DET"),
    }


def test_head_probability_is_confidence(all_tasks_run, run_cli, trees):
    output = run_cli("review", all_tasks_run, "in.conllu", "--json")
    items = [item for item in map(json.loads, output.splitlines()) if item["column"] == "heads"]
    by_id = {item["id"]: item["probability"] for item in items if item["sent_id"] == "2"}
    assert [by_id[word.id] for word in trees[1]] == pytest.approx(trees[1].confidence, abs=1e-3)


def test_text_output(all_tasks_run, run_cli, trees):
    lines = run_cli("review", all_tasks_run, "in.conllu", "--limit=5").splitlines()
    assert len(lines) == 5
    assert "  0.00%  <b>first  2 dog  labels: nsbuj -> nsubj" in lines


def test_unusual_values(all_tasks_run):
    sentence = Sentence(["a", "b", "c", "d"], labels=["nsbuj", "det", "det", "obj"])
    assert describe_unusual_values(Parser.load(all_tasks_run), [sentence]) == [
        "labels that the model does not know: nsbuj",
        "labels that occur once: obj",
    ]


def test_heads_need_not_form_a_tree(all_tasks_run, run_cli):
    write_conllu("in.conllu", [Sentence(["Dogs", "bark", "loudly"], [2, 1, 3])])
    output = run_cli("review", all_tasks_run, "in.conllu", "-o", "page.html")
    assert output.count("heads:") == 3


def test_file_without_annotation(all_tasks_run, run_cli):
    write_conllu("in.conllu", [Sentence(["Dogs", "bark"])])
    with pytest.raises(CommandFailed, match="no heads, labels or tags"):
        run_cli("review", all_tasks_run, "in.conllu")


@needs_chromium
def test_page(all_tasks_run, run_cli, trees):
    run_cli("review", all_tasks_run, "in.conllu", "-o", "page.html", "--limit=3")
    with open_page(Path("page.html").absolute().as_uri()) as (page, requests):
        assert page.locator("h2").first.inner_text().startswith("<b>first")
        assert "nsbuj" in page.locator(".note").first.inner_text()
        assert {"nsbuj", "nsubj"} <= set(page.locator("svg text").all_text_contents())
        assert len(requests) == 1
