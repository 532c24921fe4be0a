"""The command line: dispatch, exit statuses, messages and optional imports."""

import json
import subprocess
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest

import cpc
from cpc.cli.main import main
from cpc.utils.logging import logger
from support import TINY_FLAGS, read_rows, write_audio


def run_cli(*arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as error:
        return error.code


def run_python_without(module, code):
    """Run `code` where importing `module` fails."""
    script = f"import sys; sys.modules[{module!r}] = None\nfrom cpc.cli.main import main\n{code}"
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )


def test_help_and_plugins_list_run_without_torch():
    output = run_python_without("torch", "main(['plugins', 'list']); main(['--help'])").stdout
    assert "speech preset: default, distill, speaker, large, reference, paper, modified" in output
    assert "extract" in output


def test_workflow_runs_without_torchaudio(corpus, tmp_path):
    run = tmp_path / "run"
    out = tmp_path / "out"
    result = tmp_path / "probe.json"
    commands = [
        ["train", "speech", corpus, "--out", run, "--steps", 3, *TINY_FLAGS],
        ["extract", run, corpus, "--out", out],
        ["probe", run, corpus, "--labels", corpus / "phones.csv", "--json", result],
    ]
    run_python_without(
        "torchaudio", "\n".join(f"assert not main({[*map(str, c)]})" for c in commands)
    )
    assert len(read_rows(out / "index.csv")) == 20
    accuracy = json.loads(result.read_text())["accuracy"]
    assert accuracy["trained"]["value"] > 0.6 > 3 * accuracy["majority"]["value"]


def test_train_prints_nothing_after_final_message(corpus, tmp_path):
    arguments = [sys.executable, "-m", "cpc", "train", "speech", corpus, "--out", tmp_path]
    command = map(str, [*arguments, "--steps", 1, *TINY_FLAGS])
    output = subprocess.check_output([*command], stderr=subprocess.STDOUT, text=True)
    assert output.splitlines()[-1].startswith("Finished at step 1.")


def test_inspect_and_extract_name_unreadable_file(run, tmp_path, capsys, messages):
    write_audio(tmp_path / "data/good.wav", 2)
    (tmp_path / "data/empty.wav").touch()
    (tmp_path / "data/notes.txt").touch()
    assert run_cli("inspect", "speech", tmp_path / "data") == 0
    output = capsys.readouterr().out
    for line in ("Usable: 1 item (2 s)", "passed over: 1 .txt", "empty.wav: the file is empty"):
        assert line in output
    assert run_cli("extract", run, tmp_path / "data", "--out", tmp_path / "out") == 3
    assert "empty.wav: the file is empty" in messages.text
    assert (tmp_path / "out/features/good.npy").exists()


def test_train_help_lists_preset_settings(capsys):
    assert run_cli("train", "speech", "--preset", "paper", "--help") == 0
    assert "--encoder.width 512" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train speech nowhere --out run", "nowhere does not exist"),
        ("train speech . --out run", "has no speech files"),
        ("train smell . --out run", "no modality is named 'smell'"),
        ("train speech . --out run --preset huge", "installed: byol, default"),
        ("train speech . --out run --steps -1", "zero or more"),
        ("train speech . --out run --steps 1 --minutes 1", "not allowed with"),
        ("train speech . --out run --encoder.width", "needs a value"),
        ("train speech .", "--out are required"),
        ("extract . . --out features", "is not a run"),
        ("extract . . --out features --encoder.width 3", "is a setting"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert run_cli(*arguments.split()) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


SMALL_DEMO_CORPORA = {
    "speech": {"voices": 5, "recordings": 2, "words": 6},
    "timeseries": {"machines": 5, "episodes": 3},
    "image": {"image_count": 8},
}
"""`make test-wheel` trains and probes on the full corpora."""


@pytest.mark.parametrize("modality", SMALL_DEMO_CORPORA)
@pytest.mark.usefixtures("small_feature_map")
def test_demo_writes_report(modality, tmp_path, capsys, monkeypatch):
    module = import_module(f"cpc_plugins.{modality}.modality")
    write_corpus = partial(module.write_corpus, **SMALL_DEMO_CORPORA[modality])
    monkeypatch.setattr(module, "write_corpus", write_corpus)
    assert run_cli("demo", modality, "--out", tmp_path, "--minutes", 0.02) == 0
    assert "synthetic" in capsys.readouterr().out
    assert "<td>trained</td>" in (tmp_path / "report.html").read_text()


def test_package_lists_public_names_without_torch():
    code = "import cpc; print(set(cpc.__all__) - set(dir(cpc)))"
    assert run_python_without("torch", code).stdout == "set()\n"


def test_out_of_memory_error_is_one_line(corpus, tmp_path, capsys):
    assert run_cli("train", "speech", corpus, "--out", tmp_path, "--context.width", 10**12) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("cpc: error: out of memory")


COMMAND_PLUGIN = """
'''Print a greeting.'''
import sys
from cpc.plugin import hookimpl

def add_arguments(parser):
    parser.add_argument("name")

def run_command(args):
    print("hello", args.name[1])
    return 0

@hookimpl
def register_components(register):
    register("command", "greet", sys.modules[__name__])
    register("command", "broken", "no_such_module")
"""


@pytest.fixture
def command_plugin(tmp_path, plugins, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "greeting.py").write_text(COMMAND_PLUGIN)
    return tmp_path / "greeting.py"


def test_plugin_command_runs_beside_broken_command(command_plugin, capsys):
    assert run_cli("greet", "xy", "--plugin", command_plugin) == 0
    assert capsys.readouterr().out == "hello y\n"
    assert run_cli("broken") == 1
    assert "No module named 'no_such_module'" in capsys.readouterr().err


def test_unexpected_error_is_one_line_unless_debugging(command_plugin, monkeypatch):
    command = [sys.executable, "-m", "cpc", "greet", "x", "--plugin", command_plugin]
    monkeypatch.delenv("CPC_DEBUG", raising=False)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("cpc: error: IndexError")
    monkeypatch.setenv("CPC_DEBUG", "1")
    assert (
        "Traceback" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    )


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("use another `out`", "use another --out"),
        ("`training.batch_size=2` is small", "--training.batch-size 2 is small"),
        (
            "set `caption.encoder.width` or `path.from`",
            "set --caption.encoder.width or --path.from",
        ),
        ("pass `shards=True` and `per_speaker=False`", "pass --shards and --no-per-speaker"),
        ("`layer='x'`, `frame_rate`, `templates`", "--layer 'x', --frame-rate, --template"),
        ("`data` is empty", "DATA is empty"),
        ("see `model.encode` and `config.json`", "see `model.encode` and `config.json`"),
    ],
)
def test_messages_show_python_arguments_as_flags(message, expected, plugins, capsys):
    def run_command(args):
        logger.info("%s", message)
        raise cpc.CPCError(message)

    command = SimpleNamespace(add_arguments=lambda parser: None, run_command=run_command)
    cpc.register("command", "fail", command)
    assert run_cli("fail") == 1
    assert capsys.readouterr().err.splitlines() == [expected, f"cpc: error: {expected}"]


def test_encoding_option_decodes_manifest(run, tmp_path, capsys):
    write_audio(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("path,label\na.wav,кошка\n", "cp1251")
    command = "extract", run, tmp_path / "list.csv", "--out", tmp_path / "out"
    assert run_cli(*command) == 1
    assert "--encoding" in capsys.readouterr().err
    assert run_cli(*command, "--encoding", "cp1251") == 0
    assert read_rows(tmp_path / "out/index.csv")[0]["label"] == "кошка"
    command += "--encoding", "cp1251", "--pool", "mean"
    assert run_cli(*command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_cli(*command, "--overwrite") == 0
