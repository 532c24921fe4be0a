"""Convert a CPC_audio checkpoint to a run."""

from argparse import Namespace

from cpc.cli.options import Parser

lazy from .conversion import import_checkpoint


def add_arguments(parser: Parser) -> None:
    text = "a torch.hub file, a checkpoint_N.pt, or a training directory for its last epoch"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=text)
    parser.add_argument("--out", required=True, metavar="RUN", help="a new directory for the model")


def run_command(args: Namespace) -> int:
    import_checkpoint(args.checkpoint, args.out)
    print(f"The model is in {args.out}.")
    return 0
