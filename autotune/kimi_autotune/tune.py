"""`tune`: watches over the tuner, which runs apart because a bad candidate can ruin its device context."""

import multiprocessing
import signal
import sys
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tqdm import tqdm

from kimi_autotune.output import print_table, write_json
from kimi_autotune.parallel import describe
from kimi_autotune.tuner import Options, run_tuner
from kimi_autotune.workload import Workload
from kimi_kernels import BackendError
from kimi_kernels.tuning import TableError
from kimi_triton.errors import StartupError

HANG_SECONDS = 60  # for one candidate, on a device


@dataclass
class Progress:
    bar: Any
    rows: dict[tuple, dict[str, Any]] = field(default_factory=dict)
    crashed: dict[str, str] = field(default_factory=dict)
    table: Path | None = None
    unfinished: int | None = None  # problems with candidates left, once the tuner has ended


def tune(workload: Workload, options: Options, json_path: Path | None) -> bool:
    """Print a row for each problem and then a verdict. Return whether each of them has tiles that work."""
    with tqdm(desc="Tuning", unit=" problems", mininterval=1, leave=False) as bar:
        progress = Progress(bar)
        try:
            while progress.unfinished is None:
                _follow_one_tuner(workload, options, progress)
                if progress.rows:
                    options = replace(options, retune=False)  # a replacement goes on from the table
        except KeyboardInterrupt:
            print(f"\nStopped. The same command goes on from {progress.table}.", file=sys.stderr)
            raise

    rows = sorted(
        progress.rows.values(), key=lambda row: (row["operation"], list(row["shape"].values())[::-1])
    )
    print_table([_for_people(row) for row in rows])
    for row in rows:
        for tiles, reason in row["dropped"].items():
            if reason.startswith(("wrong", "failed", "crashed")):  # the rest merely do not fit
                print(f"Dropped {row['operation']} at {row['shape']['tokens']} tokens with {tiles}: {reason}")
    head = {"model": workload.name, "tensor_parallel_size": workload.config.tensor_parallel_size}
    write_json(
        json_path, head | {"table": str(progress.table), "unfinished": progress.unfinished, "problems": rows}
    )
    if broken := sorted({row["operation"] for row in rows if row["tiles"] is None}):
        print(f"FAIL: no tiles that were tried give right results for {', '.join(broken)}.")
        return False
    rest = (
        f"{progress.unfinished} have candidates left for another run"
        if progress.unfinished
        else "none is left"
    )
    print(f"DONE: searched {len(rows)} problems of {workload} into {progress.table}; {rest}.")
    return True


def _follow_one_tuner(workload: Workload, options: Options, progress: Progress) -> None:
    """Returns when the tuner has finished, or when a candidate has taken it down. This process never opens the device."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_tuner_main, args=(workload, options, progress.crashed, sender))
    process.start()
    sender.close()
    running, reason = None, "crashed: no result in time"
    try:
        while progress.unfinished is None:
            interpreted = progress.table is not None and progress.table.name.startswith("interpreter")
            if not receiver.poll(HANG_SECONDS * (10 if interpreted else 1) if running else None):
                break
            kind, value = receiver.recv()
            if kind == "refused" or (kind == "error" and not running):
                raise StartupError(value)
            if kind == "error":
                reason = f"crashed: {value}"
                break
            if kind == "running":
                running = value
            else:
                _note(progress, kind, value)
    except EOFError:
        process.join()
        reason = f"crashed: the process died with status {process.exitcode}"
        if not running:
            raise StartupError(
                f"The tuner died with status {process.exitcode}, between candidates."
            ) from None
    finally:
        process.kill()
        process.join()
    if running:
        progress.crashed[running] = reason


def _note(progress: Progress, kind: str, value: Any) -> None:
    if kind == "table":
        progress.table = value
    elif kind == "done":
        progress.unfinished = value
    elif kind == "progress":
        progress.bar.total = value[1]
        progress.bar.update(value[0] - progress.bar.n)
    else:
        key = value["operation"], value["dtype"], *value["shape"].items()
        earlier = progress.rows.get(key, {}).get("dropped", {})
        progress.rows[key] = value | {"dropped": earlier | value["dropped"]}
        progress.bar.set_postfix_str(
            f"{value['operation']} at {value['shape']['tokens']} tokens", refresh=False
        )


def _tuner_main(workload: Workload, options: Options, crashed: dict[str, str], sender: Connection) -> None:
    signal.signal(
        signal.SIGINT, signal.SIG_IGN
    )  # the parent ends this process, and tables are written atomically
    try:
        run_tuner(workload, options, crashed, lambda kind, value: sender.send((kind, value)))
    except TableError as error:
        sender.send(
            ("refused", f"Cannot add to the table, because {error}: move it away, or set KIMI_TRITON_CACHE.")
        )
    except (StartupError, BackendError) as error:
        sender.send(("refused", str(error)))
    except Exception as error:
        sender.send(("error", describe(error)))


def _for_people(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "op": row["operation"],
        "shape": " ".join(f"{name}={size}" for name, size in row["shape"].items()),
        "tiles": row["tiles"] or "none works",
        "µs": row["microseconds"],
        "heuristic µs": row["heuristic_microseconds"],
        "tried": row["tried"],
        "dropped": len(row["dropped"]),
        "left": row["untried"],
    }
