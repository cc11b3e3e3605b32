"""Time this project and torchvision side by side."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.rows import BREADTH, COUNTED, GPU, HEADLINE, RUN
from fpn_det.errors import UserError
from fpn_det.files import atomic_write


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("fpn-det benchmark", description=f"{__doc__} Run it on an idle machine.")
    parser.add_argument("words", nargs="*", help="time the rows that have all these words, as in: step laptop")
    parser.add_argument("--all", action="store_true", help="time every row, not only the headline ones")
    parser.add_argument("--gpu", action="store_true", help="time the rows that are sized for a GPU")
    parser.add_argument("--data", type=Path, help="time the default preset's whole run on this data set, once")
    parser.add_argument("--count", action="store_true", help="count the calls and bytes of a GPU's step, without one")
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    parser.add_argument("--repeats", type=int, default=5, help="timed turns for each side (default: 5)")
    parser.add_argument("--device", help="cpu or cuda (default: the best at hand)")
    parser.add_argument("--output", type=Path, help="also write every timing to this JSON file")
    arguments = parser.parse_intermixed_args(argv)
    offered = HEADLINE + BREADTH if arguments.all or arguments.words or arguments.list else HEADLINE
    offered = [RUN] if arguments.data else COUNTED if arguments.count else GPU if arguments.gpu else offered
    rows = [row for row in offered if set(arguments.words) <= set(row.name.split())]
    if not rows:
        raise UserError(f"No row has the words `{' '.join(arguments.words)}`. `benchmark --list` names the rows.")
    if arguments.repeats < 1:
        raise UserError("--repeats must be 1 or more.")
    if arguments.list:
        print(*(row.name for row in rows), sep="\n")
        return

    if arguments.count:
        from benchmarks import counts

        print(counts.HEADING)
        for row in rows:
            print(counts.describe_counts(row), flush=True)
        return

    from benchmarks.race import HEADING, describe_machine, race
    from fpn_det.distributed import pick_device

    device = pick_device(arguments.device)
    results = []
    machine = describe_machine(device)
    repeats = 1 if arguments.data else arguments.repeats
    print(f"{machine}\nMedians of {repeats} turns, and the peak memory of each side's process.\n\n{HEADING}")
    for row in rows:
        results.append(race(row, device, repeats, arguments.data))
        print(results[-1], flush=True)
        if arguments.output:
            with atomic_write(arguments.output) as file:
                file.write(json.dumps({"machine": machine, "rows": [asdict(r) for r in results]}, indent=1).encode())
