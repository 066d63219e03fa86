"""`python -m kimi_autotune`. Exit status: 0 for a pass, 1 for a failed verdict, 2 if it could not run."""

import argparse
import json
import logging
import sys
from pathlib import Path

from kimi_triton.errors import StartupError
from kimi_triton.settings import Settings
from kimi_triton.torch_import import import_torch

# The keys of kimi_kernels.target.TARGETS, which cannot be imported before --help without loading torch.
TARGET_NAMES = ("sm_80", "sm_90", "sm_100", "gfx942", "ascend910b")


def build_parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("model", metavar="MODEL", help="a folder or a hub id; only config.json is read")
    shared.add_argument(
        "--tensor-parallel-size", "-tp", type=_positive, default=1, metavar="N", help="take one of N ranks"
    )
    shared.add_argument(
        "--op", action="append", default=[], metavar="NAME", help="only this operation; may be repeated"
    )
    shared.add_argument(
        "--dtype", default="auto", help="bfloat16, float16 or float32 (default: the checkpoint's)"
    )
    shared.add_argument("--hf-overrides", type=json.loads, metavar="JSON", help="laid over config.json")
    shared.add_argument(
        "--block-size", type=int, default=Settings.block_size, metavar="N", help="as the server's"
    )
    shared.add_argument(
        "--max-num-seqs", type=int, default=Settings.max_num_seqs, metavar="N", help="as the server's"
    )
    shared.add_argument(
        "--max-num-batched-tokens",
        type=int,
        default=8192,
        metavar="N",
        help="the largest step (default: 8192)",
    )
    shared.add_argument(
        "--jobs", type=_positive, metavar="N", help="compilers to run at once (default: one a core)"
    )
    shared.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")

    parser = argparse.ArgumentParser(
        prog="python -m kimi_autotune", description="Work on the kernels at a model's shapes."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check", parents=[shared], help="compile every launch for a device that need not be here"
    )
    check.add_argument("--target", required=True, choices=TARGET_NAMES)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> bool:
    if arguments.json is not None and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        raise StartupError(f"--json {arguments.json} must name a file in a folder that exists.")
    import_torch()
    from kimi_autotune.check import check
    from kimi_autotune.parallel import usable_cores
    from kimi_autotune.workload import Workload
    from kimi_kernels import BackendError
    from kimi_kernels.target import TARGETS

    workload = Workload.from_arguments(arguments)
    try:
        return check(workload, TARGETS[arguments.target], arguments.jobs or usable_cores(), arguments.json)
    except BackendError as error:
        raise StartupError(str(error)) from None


def main() -> int:
    arguments = build_parser().parse_args()
    logging.basicConfig(format="%(message)s")
    try:
        return 0 if run(arguments) else 1
    except StartupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
