"""What a trace costs where torch does little: in plain Python, and over tiny operators."""

import fractions
import sys

import torch
from harness import MIB, extra_peak, in_new_process, seconds, table, verdict
from torch.distributed._tools.mem_tracker import MemTracker

import closure_probe as cp

TOOLS = {
    "`trace_memory`": cp.trace_memory,
    "torch.profiler": lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
    "MemTracker": MemTracker,
}


def arithmetic():
    total = 0
    for number in range(2_000_000):
        total += number * number


def fibonacci(n=28):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def cleaned(word):
    if not word:
        raise ValueError("no word")
    return word.strip().lower()


def word_counts():
    counts = {}
    for number in range(200_000):
        word = cleaned(f" Word{number % 500} ")
        counts[word] = counts.get(word, 0) + 1


def library_calls():
    return sum(fractions.Fraction(number % 7, 5) for number in range(40_000))


PLAIN = {
    "A loop of arithmetic": arithmetic,
    "Counting words": word_counts,
    "The standard library's fractions": library_calls,
    "Recursion, with 1,000,000 tiny calls": fibonacci,
}


def inside(tool, work):
    with tool():
        work()


def slowdown(name, work):
    limit, plain = 3 if sys.version_info >= (3, 12) else 10, seconds(work, repeats=5)
    ours, profiler, tracker = TOOLS.values()
    ratios = [
        seconds(lambda tool=tool: inside(tool, work), repeats) / plain
        for tool, repeats in ((ours, 5), (profiler, 1), (tracker, 3))
    ]
    target = verdict(f"At most {limit}", ratios[0] <= limit)
    return [name, f"{plain * 1000:.0f} ms", *(f"{ratio:.1f}" for ratio in ratios), target]


def own_memory(name, count):
    x = torch.ones(4)
    with TOOLS[name]():
        x + x  # what each tool imports on first use is not its growth
    with extra_peak() as peak, TOOLS[name]():
        for _ in range(count):
            x + x
    return peak.bytes


def memory(name, count):
    size = in_new_process(own_memory, name, count)
    target = verdict("Under 100 MiB", size < 100 * MIB) if TOOLS[name] is cp.trace_memory else ""
    return [name, f"{count:,}", f"{size / MIB:,.0f} MiB", target]


def run():
    """The first table depends on the version of Python, and the page has one for each way."""
    way = "monitoring" if sys.version_info >= (3, 12) else "trace-function"
    speeds = [slowdown(*case) for case in PLAIN.items()]
    sizes = list(map(memory, TOOLS, (1_000_000, 100_000, 100_000)))
    return {
        f"plain-{way}": table(["Work", "Untraced", *TOOLS, "Target"], speeds),
        "trace-memory": table(["Tool", "Operators", "Its own peak", "Target"], sizes),
    }
