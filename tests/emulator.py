"""Controls for the pretend GPU in tests/shim/. `native` is the module `_bnext_emulated`."""

import contextlib
import ctypes
from typing import NamedTuple

KIB = 1024


class Card(NamedTuple):
    sms: int
    shared_per_sm: int
    shared_per_block: int
    largest_cluster: int


CARDS = {
    "T4": Card(40, 64 * KIB, 64 * KIB, 1),
    "A100": Card(108, 164 * KIB, 163 * KIB, 1),
    "RTX 4090": Card(128, 100 * KIB, 99 * KIB, 1),
    "RTX 5090": Card(170, 100 * KIB, 99 * KIB, 8),
    "H100": Card(132, 228 * KIB, 227 * KIB, 16),
}


class Launch(NamedTuple):
    schedule: str
    blocks: int
    threads: int
    shared_bytes: int
    refused: bool


@contextlib.contextmanager
def as_card(native, name, sms=0, refuses=False):
    """Give each SM a real card's limits, and yield a function that lists the launches so far.

    With fewer `sms` than the card has, a smaller input fills it. A card that `refuses` starts no
    cluster and no cooperative launch, like one that other work has a share of.
    """
    shim = ctypes.CDLL(native.__file__)
    shim.emulate_card.restype = ctypes.c_bool
    shim.emulated_launches.restype = ctypes.c_char_p

    def launches():
        lines = map(str.split, shim.emulated_launches().decode().splitlines())
        return [Launch(schedule, *map(int, numbers)) for schedule, *numbers in lines]

    try:
        assert shim.emulate_card(name.encode(), sms, refuses), f"no card is named {name}"
        yield launches
    finally:
        shim.emulate_card(None, 0, False)


@contextlib.contextmanager
def without(native, *sites):
    """Run the kernels as if the barrier, fence or wait at each (file, line) had been deleted."""
    shim = ctypes.CDLL(native.__file__)
    for file, line in sites:
        shim.omit_line(f"cuda/{file}".encode(), line)
    try:
        yield
    finally:
        shim.restore_lines()
