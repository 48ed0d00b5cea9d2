"""Tables of words, and the spaCy pipeline."""

from pathlib import Path

import openpyxl
import pandas
import pytest
from conftest import DEV

from headwise import Parser, Sentence, load_spacy_pipeline, to_dataframe
from headwise.conllu import read_conllu, write_conllu

WORDS = ['"', "#", ",", "NA", "naïve", "007", "-", "-5", "a b", "'"]
FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)"]
TEXT = " The dog didn't bark.  It slept\nin the garden.\n\nWho is there? "


def read_table(path):
    options = {"keep_default_na": False, "dtype": str}
    if path.endswith(".xlsx"):
        return pandas.read_excel(path, **options)
    return pandas.read_csv(path, sep="\t" if path.endswith(".tsv") else ",", **options)


@pytest.mark.parametrize("path", ["out.csv", "out.tsv", "out.xlsx"])
def test_words_survive(all_tasks_run, run_cli, path):
    write_conllu("in.conllu", [Sentence(WORDS), *read_conllu(DEV)])
    run_cli("parse", all_tasks_run, "in.conllu", "-o", path)
    run_cli("parse", all_tasks_run, "in.conllu", "-o", "out.conllu")
    words = [word for tree in read_conllu("out.conllu") for word in tree]
    table = read_table(path)
    assert list(table["form"][: len(WORDS)]) == WORDS
    assert list(table["deprel"]) == [word.deprel for word in words]


@pytest.mark.parametrize("path", ["out.csv", "out.tsv", "out.xlsx"])
def test_no_word_is_a_formula(all_tasks_run, run_cli, path):
    write_conllu("in.conllu", [Sentence(FORMULAS)])
    run_cli("parse", all_tasks_run, "in.conllu", "-o", path)
    if path.endswith(".xlsx"):
        cells = [cell for row in openpyxl.load_workbook(path).active for cell in row]
        assert {cell.data_type for cell in cells} == {"s", "n"}
        assert list(read_table(path)["form"]) == FORMULAS
    else:
        assert list(read_table(path)["form"]) == [f"'{formula}" for formula in FORMULAS]


def test_full_sheet_continues(all_tasks_run, run_cli, monkeypatch):
    monkeypatch.setattr("headwise.system.tables.MAX_SHEET_ROWS", 7)
    write_conllu("in.conllu", [Sentence(WORDS)])
    run_cli("parse", all_tasks_run, "in.conllu", "-o", "out.xlsx")
    sheets = pandas.read_excel("out.xlsx", sheet_name=None).values()
    assert [list(sheet["id"]) for sheet in sheets] == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10]]


def test_documents_are_file_names(all_tasks_run, run_cli):
    texts = {"a b.txt": "The dog slept.", "c.txt": "\nIt rains."}
    for name, text in texts.items():
        Path(name).write_text(text)
    run_cli("parse", all_tasks_run, "--raw", *texts, "-o", "out.csv")
    table = pandas.read_csv("out.csv")
    assert set(table["document"]) == set(texts)
    assert all(texts[row.document][row.start : row.end] == row.form for row in table.itertuples())


def test_dataframe_has_heads():
    sentence = Sentence(["Dogs", "bark"], [2, 0], ["nsubj", "root"], ["NOUN", "VERB"])
    table = to_dataframe([sentence])
    first_row = table.loc[0, ["sent_id", "text", "head", "head_form", "head_upos"]]
    assert list(first_row) == ["1", "Dogs bark", 2, "bark", "VERB"]
    assert list(table["head_form"].isna()) == [False, True]


def test_subtree():
    sentence = Sentence(["The", "old", "dog", "barked"], [3, 3, 4, 0])
    assert [word.form for word in sentence.get_children(sentence[3])] == ["dog"]
    assert [word.form for word in sentence.get_subtree(sentence[2])] == ["The", "old", "dog"]


@pytest.fixture(scope="module")
def nlp(all_tasks_run):
    return load_spacy_pipeline(all_tasks_run, cuda_device="cpu")


def test_doc_has_our_annotation(nlp, all_tasks_run):
    doc = nlp(TEXT)
    sentences = Parser.load(all_tasks_run, cuda_device="cpu").parse_text(TEXT)
    assert doc.text == TEXT
    for span, sentence in zip(doc.sents, sentences, strict=True):
        tokens = [token for token in span if not token.is_space]
        for token, word in zip(tokens, sentence, strict=True):
            columns = (token.text, token.lemma_, token.pos_, token.tag_, str(token.morph) or "_")
            assert columns == word[1:6]
            assert token.head == (tokens[word.head - 1] if word.head else token)
            assert token.dep_ == word.deprel


def test_pipe_batches_texts(nlp, monkeypatch):
    parser = nlp.get_pipe("headwise").parser
    batches = []
    parse_texts = parser.parse_texts

    def record_batch(texts, language):
        batches.append(texts)
        return parse_texts(texts, language)

    monkeypatch.setattr(parser, "parse_texts", record_batch)
    texts = ["It rains.", "", " \n", TEXT]
    pairs = nlp.pipe([(text, len(text)) for text in texts], as_tuples=True)
    assert [(doc.text, length) for doc, length in pairs] == [(text, len(text)) for text in texts]
    assert batches == [texts]
