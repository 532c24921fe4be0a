"""The `cpc` logger in a host application. Each test has its own process and logging state."""

import subprocess
import sys

import pytest

SCRIPT = """
import logging
{setup}
from cpc.utils.logging import logger
base = logging.getLogger("cpc")
assert not base.handlers and base.propagate
logger.info("step %d", 1)
logger.warning("skipped")
"""


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("", "step 1\nskipped\n"),
        ("logging.getLogger('cpc').setLevel('WARNING')", "skipped\n"),
        ("logging.basicConfig()", "WARNING:cpc:skipped\n"),
        ("logging.basicConfig(level='INFO')", "INFO:cpc:step 1\nWARNING:cpc:skipped\n"),
        ("logging.disable()", ""),
    ],
)
def test_logger_follows_host_configuration(setup, expected):
    command = [sys.executable, "-c", SCRIPT.format(setup=setup)]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True) == expected
