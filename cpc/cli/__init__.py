"""The `cpc` command line. Each command is one module that parses, calls the library and prints.

A command module has a docstring, `add_arguments(parser)` and `run_command(args)`, and imports the
library lazily so that `cpc --help` does not import torch. Plugin commands may use the helpers in
`cpc.cli.options` and `cpc.cli.scoring`.
"""
