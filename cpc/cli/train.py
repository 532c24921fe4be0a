"""Train a model, or resume a run."""

import json
from argparse import SUPPRESS, BooleanOptionalAction, Namespace
from typing import Any

from cpc.cli import options
from cpc.plugin import PAIRS
from cpc.registry import get_registry
lazy from cpc import train
lazy from cpc.config.experiment import Experiment, override_experiment, read_experiment
lazy from cpc.config.presets import build_config
lazy from cpc.config.schema import flatten_settings
lazy from cpc.training.pairs import flatten_pair_settings

_SWITCHES = "recompute", "compile", "graph"


def add_arguments(parser: options.Parser) -> None:
    parser.usage = (
        "cpc train MODALITY DATA --out RUN [options] [--section.key VALUE ...]\n"
        "       cpc train --config FILE [[MODALITY] DATA] [--out RUN] [options that override it]"
    )
    parser.add_argument(
        "-h", "--help", action="store_true", help="with MODALITY, list its settings"
    )
    parser.add_argument("modality", metavar="MODALITY", nargs="?", help="see cpc plugins list")
    options.add_data(parser, nargs="?")
    parser.add_argument("--out", metavar="RUN", help="the directory for the model, state and logs")
    text = "an experiment, such as RUN/experiment.toml; --no-compile etc. turn off its switches"
    parser.add_argument("--config", metavar="FILE", help=text)
    options.add_preset(parser)
    parser.add_argument(
        "--init", metavar="RUN", help="start from this model's weights and settings"
    )
    parser.add_argument("--teacher", metavar="RUN", help="distill this frozen model's features")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=int, metavar="N", help="0 saves the untrained model")
    budget.add_argument("--minutes", type=float, metavar="M", help="summed over restarts")
    parser.add_argument("--seed", type=int, metavar="S", help="(default: 0)")
    options.add_device(parser)
    precisions = "auto", "fp32", "bf16", "fp16"
    text = "(default: 16 bits if the hardware supports them)"
    parser.add_argument("--precision", choices=precisions, help=text)
    text = "accumulate gradients over N micro-batches, to save memory"
    parser.add_argument("--accumulate", type=int, metavar="N", help=text)
    for name in ("recompute", "compile"):
        parser.add_argument(f"--no-{name}", dest=name, action="store_false", help=SUPPRESS)
    parser.add_flag("--recompute", "use activation checkpointing in the encoder, to save memory")
    parser.add_flag("--compile", "fuse GPU kernels with torch.compile")
    text = "replay each step as a CUDA graph (default: on one GPU, where that is safe)"
    parser.add_argument("--graph", action=BooleanOptionalAction, help=text)
    # Only a flag that is given may override the file. `train` has the defaults.
    parser.set_defaults(**dict.fromkeys(["preset", "columns", "device", *_SWITCHES]))


def run_command(args: Namespace) -> int:
    is_modality = args.modality in (PAIRS, *get_registry().list_names("modality"))
    if args.config and not args.data and not is_modality:
        args.data = args.modality
        args.modality = None
    if args.help:
        args.parser.print_help()
        if args.modality or args.config:
            fields = read_experiment(args.config) if args.config else {}
            _print_settings(args, override_experiment(fields, _select_train_arguments(args)))
        return 0
    if not (args.config or (args.modality and args.data and args.out)):
        args.parser.error("MODALITY, DATA and --out are required, unless --config gives them")
    train(config=args.config, **_select_train_arguments(args))
    return 0


def _select_train_arguments(args: Namespace) -> dict[str, Any]:
    return {k: v for k, v in vars(args).items() if k in Experiment.model_fields and v is not None}


def _print_settings(args: Namespace, arguments: dict[str, Any]) -> None:
    modality = arguments.get("modality", "")
    preset = arguments.get("preset", "default")
    print(f"\nsettings, with the values of the preset {preset}:")
    if modality == PAIRS:
        settings = flatten_pair_settings(preset, arguments["settings"])
    else:
        settings = flatten_settings(build_config(modality, preset, arguments["settings"]))
    for key, value, description in settings:
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        flag = f"--{key.replace('_', '-')} {text}"
        print(f"  {flag:<40} {args.rewrite(description)}".rstrip())
