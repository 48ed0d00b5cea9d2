"""The real wandb, offline or against servers on loopback."""

import gzip
import json
import re
import shlex
import shutil
import socket
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import yaml
from conftest import (
    ROOT,
    evaluate_run,
    load_data,
    read_metrics,
    run_python,
    serve_http,
    write_config,
)
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from headwise.conllu import write_conllu

TRACK_ONE_EPOCH = """
import pathlib
from headwise import Config
from headwise.training import tracking
tracking.START_TIMEOUT = 3
with tracking.Tracker(Config().model_dump(mode="json"), pathlib.Path(), []) as tracker:
    tracker.log_epoch({"epoch": 1, "uas": 0.5})
"""


def read_offline_records(directory="offline-run-*"):
    """After a 7-byte header, a .wandb file has LevelDB's log format in blocks of 32 KiB."""
    records = []
    for path in sorted(Path("wandb").glob(f"{directory}/run-*.wandb")):
        data = path.read_bytes()
        offset = 7
        message = b""
        while offset < len(data):
            size = int.from_bytes(data[offset + 4 : offset + 6], "little")
            is_complete = data[offset + 6] in (1, 4)  # a whole message, or its last fragment
            message += data[offset + 7 : offset + 7 + size]
            offset += 7 + size
            if is_complete:
                records.append(Record.FromString(message))
                message = b""
            if -offset % 32768 < 7:
                offset += -offset % 32768
    return records


def decode_items(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def read_history():
    return [decode_items(r.history.item) for r in read_offline_records() if r.HasField("history")]


def run_tracker(address, key=None, mode=None, script=TRACK_ONE_EPOCH):
    home = Path.cwd()  # where there is no login
    env = {"WANDB_BASE_URL": address, "WANDB_API_KEY": key, "WANDB_MODE": mode}
    env["WANDB_HTTP_TIMEOUT"] = 3
    return run_python("-c", script, HOME=home, NETRC=None, WANDB_ERROR_REPORTING=None, **env)


@pytest.fixture
def silent_server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server, f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def config(config):
    write_config(config)
    return config


def train_offline(*flags, **env):
    result = run_python(ROOT / "main.py", "--output_dir=run", *flags, WANDB_MODE="offline", **env)
    assert (result.returncode, result.stderr) == (0, "")
    return result


def test_epochs_are_logged(config):
    result = train_offline("--architecture=mlp", "--wandb_project=course")
    first_words = [line.split()[0] for line in result.stdout.splitlines()]
    assert first_words == ["Device:", "Data:", "W&B", "epoch", "epoch", "Best"]

    records = read_offline_records()
    run = next(r.run for r in records if r.HasField("run"))
    assert (run.project, run.display_name) == ("course", "mlp")
    assert decode_items(run.config.update)["batchsize"] == 8
    assert any(r.metric.glob_name == "*" and r.metric.step_metric == "epoch" for r in records)
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [{key: logged[key] for key in rows[0]} for logged in read_history()[:-1]] == rows

    (table,) = Path("wandb").glob("offline-*/files/media/table/*")
    counts = [row[2:] for row in json.loads(table.read_text())["data"] if row[0] == "relation"]
    word_count, wrong_head_count, _ = map(sum, zip(*counts, strict=True))
    assert 1 - wrong_head_count / word_count == pytest.approx(rows[-1]["uas"])


@pytest.mark.parametrize("wandb_examples", [False, True])
def test_text_is_sent_only_on_request(config, wandb_examples):
    trees = load_data("sample", limit_dev=20).dev
    for tree in trees:
        tree.words[0] = "Confidential"
    write_conllu("dev.conllu", trees)
    train_offline("--dev_treebank=dev.conllu", *["--wandb_examples"] * wandb_examples)
    files = [path for path in Path("wandb").rglob("*") if path.is_file()]
    assert any(b"Confidential" in path.read_bytes() for path in files) == wandb_examples


def test_run_name(config):
    train_offline("--run_name=my-baseline")
    run = next(r.run for r in read_offline_records() if r.HasField("run"))
    assert run.display_name == "my-baseline"


def test_offline_resume_repeats_no_epoch(config):
    script = (
        "import main; from headwise.training.run import Run\n"
        "iterate_updates = Run.iterate_updates\n"
        "Run.iterate_updates = lambda run: exit() if run.history else iterate_updates(run)\n"
        "main.main()"
    )
    run_python("-c", script, "--output_dir=run", WANDB_MODE="offline")
    result = train_offline("--resume=run")
    assert [row["epoch"] for row in read_history() if "uas" in row] == [1, 2]
    (command,) = re.findall("wandb sync .*", result.stdout)
    assert command.count("offline-run-") == 2


def test_ensemble_in_sweep(config):
    train_offline(f"--more_encoders={config.encoder}", WANDB_SWEEP_ID="s", WANDB_RUN_ID="trial")
    history = read_history()
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1
    for member in ("member-1", "member-2"):
        values = [row[f"{member}/uas"] for row in history if f"{member}/uas" in row]
        assert values == [row["uas"] for row in read_metrics(Path("run", member))]
    assert [row["uas"] for row in history if "uas" in row] == [evaluate_run("run")["uas"]]


def test_active_run_receives_metrics(config):
    script = (
        "import main, wandb\n"
        "with wandb.init(config={'epochs': 99}) as run:\n"
        "    for step in range(5): run.log({'mine': step})\n"
        "    main.main()\n"
        "    run.log({'mine': 5})"
    )
    result = run_python("-c", script, WANDB_MODE="offline")
    assert result.returncode == 0, result.stderr
    history = read_history()
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1
    assert [row["epoch"] for row in history if "uas" in row] == [1, 2]
    assert history[-1]["mine"] == 5


def test_wandb_is_not_left_silent(silent_server):
    script = TRACK_ONE_EPOCH + "import wandb; wandb.termlog('visible')"
    assert "visible" in run_tracker(silent_server[1], script=script).stderr


@pytest.mark.parametrize(("key", "mode"), [(None, None), (None, "online"), ("a" * 40, "offline")])
def test_offline_mode_makes_no_request(silent_server, key, mode):
    server, address = silent_server
    result = run_tracker(address, key, mode)
    assert result.stderr == "" and result.stdout.count("\n") == 1
    assert Path(result.stdout.split("wandb sync ")[1].strip()).is_dir()
    assert read_history()[0]["uas"] == 0.5
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.parametrize("key", ["a" * 40, "malformed"])
def test_fallback_to_offline(silent_server, key):
    result = run_tracker(silent_server[1], key)
    assert (result.returncode, result.stderr) == (0, "")
    assert "wandb sync" in result.stdout and result.stdout.count("\n") == 1
    assert read_history()[0]["uas"] == 0.5


def test_failed_run_exit_code(config):
    write_config(config)
    result = run_python(ROOT / "main.py", "--learning_rate=1e30", WANDB_MODE="offline")
    assert result.stderr.startswith("error: the loss is NaN") and result.stderr.count("\n") == 1
    assert [r.exit.exit_code for r in read_offline_records() if r.HasField("exit")] == [1]


def test_disabled_mode(silent_server):
    result = run_tracker(silent_server[1], mode="disabled")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(Path().rglob("*.wandb"))


def serve_wandb(received, silent=lambda: False, epochs=0):
    """A server that has `epochs` rows of the run, and that hangs whenever it is `silent`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
            if silent():
                return self.rfile.read()  # until the client gives up
            project = {"name": "headwise", "entity": {"name": "student"}}
            run_id = json.loads(received[-1]).get("variables", {}).get("name") or "one"
            bucket = {"id": "1", "name": run_id, "displayName": "biaffine", "project": project}
            tail = json.dumps([json.dumps({"_step": epochs})])
            bucket |= {"historyTail": tail, "historyLineCount": epochs, "wandbConfig": '{"t": 1}'}
            bucket |= {"summaryMetrics": "{}", "config": "{}", "eventsTail": "[]"}
            bucket |= {"eventsLineCount": 0, "logLineCount": 0}
            data = {"upsertBucket": {"bucket": bucket}, "createRunFiles": {"files": []}}
            data["model"] = {"bucket": bucket}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

        def log_message(self, *_):
            pass

    return serve_http(Handler)


def test_online_logging():
    received = []
    with serve_wandb(received) as address:
        result = run_tracker(address, "a" * 40)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(f"W&B: {address}/student/headwise/runs/")
    assert any(b"wandb-history" in body and b"uas" in body for body in received)


def test_online_resume_sends_missing_rows():
    received, rows = [], [{"epoch": n, "uas": n / 10} for n in (1, 2)]
    Path("wandb-id.txt").write_text("earlier\n")
    with serve_wandb(received, epochs=1) as address:
        script = TRACK_ONE_EPOCH.replace("[]", str(rows)).replace('"epoch": 1', '"epoch": 3')
        result = run_tracker(address, "a" * 40, script=script)
    assert result.stderr == "" and any(b'"name":"earlier"' in body for body in received)
    files = [json.loads(body).get("files", {}) for body in received]
    sent = [line for f in files for line in f.get("wandb-history.jsonl", {}).get("content", [])]
    assert [json.loads(line)["epoch"] for line in sent] == [2, 3]


def test_server_stops_responding(config):
    write_config(config)
    script = "import main, headwise.training.tracking as t; t.FINISH_TIMEOUT = 9; main.main()"
    with serve_wandb([], silent=lambda: any(Path().glob("runs/*/wandb-id.txt"))) as address:
        result = run_tracker(address, "a" * 40, script=script)
    assert (result.returncode, result.stderr) == (0, "")
    starts = [line[:5] for line in result.stdout.splitlines()[2:]]
    assert starts == ["W&B: ", "epoch", "epoch", "W&B f", "W&B f", "Best "]
    (path,) = Path("wandb").glob("run-*/run-*.wandb")
    assert b"train_loss" in path.read_bytes()
    sync_arguments = shlex.split(re.findall("wandb (sync .*)", result.stdout)[-1])
    assert "Would sync 1 run" in run_python("-m", "wandb", *sync_arguments, "--dry-run").stderr


def test_sweep_trials(config):
    config.output_dir = Path("taken")
    write_config(config)
    sweep = yaml.safe_load((ROOT / "configs/sweep.yml").read_text())
    assert sweep["command"][:3] == ["${env}", "${interpreter}", "${program}"]
    cached = []
    for trial, (end, bound) in enumerate([(0, "min"), (-1, "max")]):
        values = {
            k: v["values"][end] if "values" in v else v[bound]
            for k, v in sweep["parameters"].items()
        }
        chosen = {key: {"value": value} for key, value in values.items()}
        Path("trial.yaml").write_text(yaml.safe_dump(chosen))
        flags = [*sweep["command"][3:-1], *create_sweep_command_args({"args": chosen})["args"]]
        env = {"SWEEP_ID": "sweep1", "RUN_ID": f"trial{trial}", "SWEEP_PARAM_PATH": "trial.yaml"}
        env |= {"PROJECT": "other", "ENTITY": "student", "MODE": "offline"}
        shutil.rmtree("wandb", ignore_errors=True)
        result = run_python(
            ROOT / sweep["program"], *flags, **{f"WANDB_{k}": v for k, v in env.items()}
        )
        assert (result.returncode, result.stderr) == (0, "")

        run = next(r.run for r in read_offline_records() if r.HasField("run"))
        assert (run.sweep_id, run.run_id, run.project) == ("sweep1", f"trial{trial}", "other")
        assert sweep["metric"]["name"] in read_history()[0]
        saved = yaml.safe_load(Path(result.stdout.split()[-1], "config.yml").read_text())
        assert {key: saved[key] for key in values} == values
        cached.append({path: path.stat().st_ino for path in Path("cache").rglob("*.safetensors")})
    assert cached[0] and cached[0] == cached[1]


@pytest.mark.parametrize(
    "env", [{"WANDB__SERVICE_WAIT": 0.0001}, {"WANDB_MODE": "ofline"}], ids=str
)
def test_wandb_cannot_start(config, env):
    write_config(config)
    result = run_python(ROOT / "main.py", **{"WANDB_MODE": "offline"} | env)
    assert result.returncode == 0 and "W&B failed" in result.stdout and "Best UAS" in result.stdout
