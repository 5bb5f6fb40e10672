"""Times contenders in turns, so that a busy machine slows them all alike."""

import statistics
import time


def interleaved(contenders, calls, rounds, between=lambda: None):
    """Seconds a call for each contender in each round. A first round warms up and is left out."""
    times = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        for name in list(contenders)[:: 1 if round_ % 2 else -1]:
            between()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(values, baseline):
    """The median of the rounds' ratios, with their quartiles."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(values, baseline)], method="inclusive")
    return f"{median:.2f}x ({low:.2f}-{high:.2f})"


def duration(seconds):
    return (
        f"{seconds:.2f} s"
        if seconds > 0.5
        else f"{seconds * 1e3:.1f} ms"
        if seconds > 2e-3
        else f"{seconds * 1e6:.0f} µs"
    )


def report(work, measured, target=None, unit=duration):
    """Prints one row. The first contender is the baseline."""
    (name, baseline), *others = measured.items()
    ratios = "; ".join(f"{other} {ratio(values, baseline)}" for other, values in others)
    goal = f"{target}x" if target else ""
    print(f"| {work} | {name}, {unit(statistics.median(baseline))} | {goal} | {ratios} |", flush=True)
