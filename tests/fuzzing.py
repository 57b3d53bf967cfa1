"""Random mutation of inputs, and limits on the memory and CPU time of parsing them."""

import copy
import json
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

MAX_BYTES, MAX_CPU_SECONDS = 1 << 30, 20
FUZZ_TOKENS = [
    *(text.encode() for text in "\"'\\[]{}*-+=,.:/#@ \t\r\n\x000é\u2028\u0663"),
    *(b"", b"null", b"1e999", b"nan", b"--max-update", b"\\ud800", b"<0xFF>", b"</s>", b"\xff"),
    *(b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 8, b"9" * 5000, b"[" * 5000, b"*?" * 50),
]
FUZZ_VALUES = [
    *(None, True, 0, -1, 1.5, 10**400, float("nan"), "", "x", "../x", "\0", "\ud800", "x" * 5000),
    *([], [[]], [None], ["x"], [["x"]], [1, 2], {}, {"x": None}, {"x": {"x": []}}),
]


def mutate_bytes(data, rng):
    """Insert, overwrite or truncate bytes. In JSON, mutate a value instead with probability 0.5."""
    if data.startswith((b"{", b"[")) and rng.random() < 0.5:
        return json.dumps(_mutate_json(json.loads(data), rng)).encode()
    for _ in range(rng.choice([1, 1, 2, 3])):
        # A third of the mutations target the header.
        start = rng.randrange(min(len(data), rng.choice([32, len(data), len(data)])) + 1)
        inserted = rng.choice([rng.choice(FUZZ_TOKENS), rng.randbytes(1)])
        deleted_count = rng.choice([0, 1, 3, 9, len(inserted), len(inserted), len(data)])
        data = data[:start] + inserted + data[start + deleted_count :]
    return data


def _mutate_json(value, rng):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.15:
        return copy.deepcopy(rng.choice(FUZZ_VALUES))
    key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = _mutate_json(value[key], rng)
    return value


class FuzzTimeout(BaseException):
    """Derives from BaseException, so that `except Exception` does not catch it."""


@contextmanager
def limit_resources():
    """Raise MemoryError above MAX_BYTES of new memory, and FuzzTimeout after MAX_CPU_SECONDS."""

    def raise_timeout(*_):
        raise FuzzTimeout

    limits, handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, raise_timeout),
    )
    current_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (current_bytes + MAX_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
