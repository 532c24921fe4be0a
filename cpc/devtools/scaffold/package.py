"""Generation of a new plugin package from the files in `template/`."""

import re
import runpy
from pathlib import Path
from string import Template

from cpc.errors import CPCError
from cpc.plugin import CONTRACT
from cpc.registry import get_registry

_TEMPLATE_DIRECTORY = Path(__file__).with_name("template")


def write_package(name: str) -> Path:
    """Write a package for the modality `name`, with sample data, to a new directory `name`.

    Raises:
        CPCError: `name` is invalid or in use, or the directory exists.
    """
    if not re.fullmatch(r"[a-zA-Z](?:[-_]?[a-zA-Z0-9])*", name):
        raise CPCError(
            f"the name {name!r} must be a letter, then letters, digits and single - or _"
        )
    if name in get_registry().list_names("modality") or name.lower() in ("engine", "plugins"):
        raise CPCError(f"the name {name!r} is already in use")
    directory = Path(name)
    if directory.exists():
        raise CPCError(f"{directory} already exists")
    package = "cpc_" + name.lower().replace("-", "_")
    variables = {"name": name, "package": package, "contract": CONTRACT}
    for template in _TEMPLATE_DIRECTORY.rglob("*.in"):
        relative_path = template.relative_to(_TEMPLATE_DIRECTORY).with_suffix("").as_posix()
        path = directory / relative_path.replace("package/", f"{package}/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(template.read_text("utf-8")).substitute(variables), "utf-8")
    runpy.run_path(str(directory / package / "samples.py"))["write_samples"](directory / "samples")
    return directory
