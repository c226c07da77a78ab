"""The kernel benchmark's tables: rates and memory, then magi's ratios to its peers."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from magi.cli.contest import Reading

# Runs on one machine agree to about this much. Beyond it, the machine differs from the published one.
NOISE = 0.03

Pair = Sequence[float]  # forward, backward
Readings = dict[str, dict[str, Reading]]  # by mask, then by contestant


def line(label: str, cells: Iterable[str]) -> str:
    return (f"{label:<16}" + "".join(f"{cell:>16}" for cell in cells)).rstrip()


def header(names: Sequence[str]) -> str:
    return line("mask", [f"{name} {unit}" for unit in ("TFLOP/s", "MiB") for name in names])


def row(mask: str, readings: dict[str, Reading], names: Sequence[str]) -> str:
    rates = [_cell(readings[name].tflops) if name in readings else "-" for name in names]
    memory = [_cell(readings[name].extra_mib) if name in readings else "-" for name in names]
    return line(mask, rates + memory)


def published_best(readings: Readings) -> tuple[dict[str, Pair], Pair]:
    """The best published rates on the masks read, and the scale that they were given to stand for this machine."""
    published = json.loads(Path(__file__).with_name("published.json").read_text())["tflops"]
    drifts = [
        _divide(found["cudnn"].tflops, published[mask]["cudnn"]) for mask, found in readings.items() if "cudnn" in found
    ]
    scale = [drift if abs(drift - 1) > NOISE else 1.0 for drift in _mean(drifts or [(1.0, 1.0)])]
    best: dict[str, Pair] = {
        mask: [factor * max(rates) for factor, *rates in zip(scale, *published[mask].values(), strict=True)]
        for mask in readings
    }
    return best, scale


def ratios(readings: Readings, peers: Sequence[str], *, published: bool) -> str:
    """magi's rates over each peer's in this run and, if `published`, over the best published ones."""
    rivals = {peer: {mask: found[peer].tflops for mask, found in readings.items() if peer in found} for peer in peers}
    notes = []
    if published:
        rivals["best"], scale = published_best(readings)
        notes.append("best: the best rate in published.json, " + _scaling(scale, rivals.get("cudnn")))
    columns = {
        f"magi/{name}": {mask: _divide(readings[mask]["magi"].tflops, pair) for mask, pair in rates.items()}
        for name, rates in rivals.items()
        if rates
    }
    return "\n".join([table(columns, readings), *notes]) if columns else ""


def table(columns: dict[str, dict[str, Pair]], masks: Iterable[str]) -> str:
    """Ratios by column and then by mask, and their means."""
    rows = [line(mask, [_cell(c[mask], 2) if mask in c else "-" for c in columns.values()]) for mask in masks]
    means = line("geometric mean", [_cell(_mean(column.values()), 2) for column in columns.values()])
    return "\n".join([line("mask", columns), *rows, means])


def _scaling(scale: Pair, cudnn: dict[str, Pair] | None) -> str:
    if not cudnn:
        return "not scaled, since cuDNN did not run"
    return f"times {_cell(scale, 3)} (cuDNN's reading over its published one, where that is more than {NOISE:.0%} off)"


def _divide(pair: Pair, by: Pair) -> Pair:
    return [a / b for a, b in zip(pair, by, strict=True)]


def _mean(pairs: Iterable[Pair]) -> Pair:
    return [geometric_mean(values) for values in zip(*pairs, strict=True)]


def _cell(pair: Pair, digits: int = 0) -> str:
    return "/".join(f"{value:.{digits}f}" for value in pair)
