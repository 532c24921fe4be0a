"""Plugin discovery, name resolution, and the extension kinds."""

import json
import shutil
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest

import cpc
import cpc_plugins.speech
from cpc import CPCError, kit, registry
from cpc.cli.main import main
from cpc.plugin import hookimpl
from cpc.registry import Plugin, Registry


def make_plugin_importer(name, target, **attributes):
    @hookimpl
    def register_modalities(register):
        register(name, target)

    return lambda: SimpleNamespace(register_modalities=register_modalities, **attributes)


def test_broken_plugin_does_not_affect_others(monkeypatch):
    points = [EntryPoint("bad", "no_such_module", "cpc"), EntryPoint("core", "cpc.builtin", "cpc")]
    monkeypatch.setattr(registry, "entry_points", lambda group: points)
    loaded_registry = registry.get_registry.__wrapped__()
    assert "gru" in loaded_registry.list_names("context")
    with pytest.raises(CPCError, match="plugin bad failed: ModuleNotFoundError"):
        loaded_registry.load_target("modality", "ecg")


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (sys.exit, "SystemExit"),
        (SimpleNamespace, "registers nothing"),
        (make_plugin_importer("ecg", "math:pi", CONTRACT=2), "for contract 2"),
    ],
)
def test_plugins_list_reports_load_failure(module, reason, plugins, capsys):
    plugins.load_plugin(Plugin("odd", "cpc-odd", "3.1"), module)
    assert main(["plugins", "list"]) == 0
    loaded, failed = capsys.readouterr().out.split("odd (cpc-odd 3.1)\n")
    assert "modality: speech" in loaded
    assert reason in failed


def test_target_is_imported_on_first_use():
    loaded_registry = Registry()
    loaded_registry.load_plugin(Plugin("lazy"), make_plugin_importer("ecg", "no_such_module:ECG"))
    assert loaded_registry.list_names("modality") == ["ecg"]
    with pytest.raises(CPCError, match="cannot load the modality 'ecg'"):
        loaded_registry.load_target("modality", "ecg")


def test_name_conflict_raises_error_naming_both_plugins():
    loaded_registry = Registry()
    for name in ("one", "two"):
        loaded_registry.load_plugin(Plugin(name), make_plugin_importer("ecg", "math:pi"))
    with pytest.raises(CPCError, match="one and two both register"):
        loaded_registry.load_target("modality", "ecg", "ecg")


@pytest.mark.parametrize("name", ["speech", "timeseries", "image"])
def test_builtin_plugin_works_under_another_package_name(
    name, plugins, corpus, image_directory, tmp_path, monkeypatch
):
    package = tmp_path / f"my_{name}"
    shutil.copytree(Path(cpc_plugins.speech.__file__).parents[1] / name, package)
    entry = package / "__init__.py"
    entry.write_text(entry.read_text().replace(f'register("{name}"', 'register("mine"'))
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_plugin(Plugin("mine", "my-package", "1"), lambda: __import__(package.name))
    (tmp_path / "log.csv").write_text("a\n" + "".join(f"{n * n % 17 / 3}\n" for n in range(99)))
    data = {"speech": corpus, "image": image_directory}.get(name, tmp_path / "log.csv")

    model = cpc.train("mine", data, tmp_path / "run", steps=1)
    components = (
        model.config.input,
        *(a for n, a in model.config.augment.items() if n != "time_warp"),
    )
    assert all(type(c).__module__.startswith(package.name) for c in components)
    assert json.loads((model.folder / "config.json").read_text())["plugins"][0]["name"] == "mine"
    plugins.load_plugin(Plugin("mine", "my-package", "1"), make_plugin_importer("other", "math:pi"))
    with pytest.raises(CPCError, match="modality 'mine': install the package my-package"):
        cpc.load(model.folder)


def test_api_entry_becomes_package_attribute(plugins):
    assert not hasattr(cpc, "tau")
    cpc.register("api", "tau", "math:tau")
    assert cpc.tau == pytest.approx(6.283185)
    assert {"tau", "abx", "import_checkpoint", "CPCTransformer"} <= set(dir(cpc))


def test_every_public_name_resolves():
    for module in (cpc, kit):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []
