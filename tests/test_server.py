"""headwise serve, on loopback."""

import http.client
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest
from conftest import DEV, ROOT, CommandFailed, needs_chromium, open_page
from udapi.core.root import Root
from udapi.tool.udpipeonline import UDPipeOnline

from headwise import Parser, Sentence
from headwise.conllu import read_conllu
from headwise.server.app import MAX_REQUEST_SIZE
from headwise.server.jobs import Job, JobQueue

TEXT = "The dog didn't bark. It slept in the café."
ALL_STEPS = {"tokenizer": "", "tagger": "", "parser": ""}


@pytest.fixture(scope="module")
def parser(all_tasks_run):
    return Parser.load(all_tasks_run, cuda_device="cpu")


@pytest.fixture(scope="module")
def address(all_tasks_run):
    """At the end, verify that the server has logged nothing."""
    command = [sys.executable, "-m", "headwise", "serve", all_tasks_run, "--port=0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()
        assert server.stdout.read() == ""


def send_request(address, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=120)
    connection.request(method, path, body, headers or {})
    response = connection.getresponse()
    return response.status, response.read().decode()


def process_data(address, data, **parameters):
    status, body = send_request(address, "POST", "/process", urlencode({"data": data} | parameters))
    assert status == 200, body
    return json.loads(body)["result"]


def test_binds_to_loopback(address):
    assert address.startswith("http://127.0.0.1:")


def test_result_equals_parser(address, parser):
    expected = "# newdoc\n" + "".join(f"{sentence}\n" for sentence in parser.parse_text(TEXT))
    assert process_data(address, TEXT, **ALL_STEPS) == expected
    _, body = send_request(address, "GET", "/process?" + urlencode({"data": TEXT} | ALL_STEPS))
    assert json.loads(body) == {"model": "run", "acknowledgements": [], "result": expected}
    multipart_result = UDPipeOnline("run", address).perform_request({"data": TEXT} | ALL_STEPS)
    assert multipart_result == expected


def test_udapi_client(address, parser):
    client = UDPipeOnline("run", server=address)
    assert client.list_models() == ["run"]
    assert client.segment_text(TEXT) == ["The dog didn't bark.", "It slept in the café."]

    root = Root()
    root.text = TEXT
    trees = client.tokenize_tag_parse_tree(root, resegment=True)
    heads = [[node.parent.ord for node in tree.descendants] for tree in trees]
    assert heads == [sentence.heads for sentence in parser.parse_text(TEXT)]

    root = Root()
    for form in ("Dogs", "bark"):
        root.create_child(form=form)
    client.tag_parse_tree(root)
    assert [node.lemma for node in root.descendants] == parser.parse([["Dogs", "bark"]])[0].lemmas


@pytest.mark.parametrize(
    ("steps", "expected"),
    [([], (True, False)), (["tagger"], (False, False)), (["parser"], (True, True))],
)
def test_only_requested_steps_run(address, steps, expected):
    data = f"{Sentence(['Dogs', 'bark'], tags=['X', 'X'])}\n"
    Path("out").write_text(process_data(address, data, **dict.fromkeys(steps, "")))
    (tree,) = read_conllu("out")
    assert (tree.tags == ["X", "X"], tree.has_heads()) == expected


def test_formats(address):
    result = process_data(address, "a\nb c\n\nd\n", input="vertical", output="horizontal")
    assert result == "a b\xa0c\nd\n"
    result = process_data(address, "It rains. Yes\nNo", tokenizer="presegmented;ranges")
    assert result.count("# text") == 2
    assert "TokenRange=14:16" in result


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("tokenizer=", "'data' is required"),
        ("data=a&tokenizer=joint_with_parsing", "option 'joint_with_parsing' is not supported"),
        ("data=a&output=matxin", "option 'matxin' is not supported"),
        ("data=a&tokenizer&model=czech", "model 'czech' does not exist"),
        ("data=a&parser", "data, line 1: expected 10 columns"),
        ("data=caf%E9&tokenizer", "not UTF-8"),
        ("input=horizontal&parser&data=" + "a+" * 4001, "limit of 4,000 words"),
    ],
    ids=range(7),
)
def test_invalid_request(address, query, message):
    status, body = send_request(address, "POST", "/process", query)
    assert status == 400
    assert message in body


def test_large_request_is_not_read(address):
    headers = {"Content-Length": MAX_REQUEST_SIZE + 1}
    assert send_request(address, "POST", "/process", headers=headers)[0] == 413


def test_concurrent_requests(address):
    def parse_text(text):
        return process_data(address, text, **ALL_STEPS)

    texts = [tree.text for tree in read_conllu(DEV)[:32]]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(parse_text, texts)) == list(map(parse_text, texts))


def test_invalid_job_fails_alone(parser):
    queue = JobQueue(parser)
    inputs = [["First"], ["Second"], ["q7" * 5000], ["Fourth"]]
    with parser.ensemble.lock:  # so that the last jobs wait, and share a batch
        jobs = [Job(sentences=[Sentence(words)], keep=frozenset()) for words in inputs]
        futures = list(map(queue.submit_job, jobs))
    assert [future.exception() is None for future in futures] == [True, True, False, True]


def test_port_in_use(all_tasks_run, address, run_cli):
    with pytest.raises(CommandFailed, match="cannot use --host 127.0.0.1 --port"):
        run_cli("serve", all_tasks_run, "--port", urlsplit(address).port)


@needs_chromium
def test_page(address):
    text = "The dog barked at </textarea><b>cats."
    with open_page(address) as (page, requests):
        page.fill("textarea", text)
        page.click("button")
        with page.expect_download() as download:
            page.click("#download")
        conllu = Path(download.value.path()).read_text("utf-8")
        assert page.input_value("textarea") == text
        assert page.locator("b").count() == 0
        assert "dog" in page.locator("svg text").all_text_contents()
        assert "nsubj" in page.locator("table").first.inner_text()
    assert conllu == process_data(address, text, **ALL_STEPS).removeprefix("# newdoc\n")
    assert all(url.startswith((address, "data:")) for url in requests)
