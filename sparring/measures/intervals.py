"""95% intervals: for a mean, a share, and the difference of two models on the same items."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

Z = 1.96
T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # for 1 to 9 degrees


def mean(key: str, values: Sequence[float]) -> dict[str, float]:
    """The mean, and half the width of its normal interval; as much of that as the values allow."""
    metrics = {key: fmean(values)} if values else {}
    if len(values) > 1:
        metrics[f"{key}_ci95"] = Z * stdev(values) / math.sqrt(len(values))
    return metrics


def interval(key: str, value: float, low: float, high: float) -> dict[str, float]:
    return {key: value, f"{key}_low": low, f"{key}_high": high}


def student_margin(values: Sequence[float]) -> float:
    """Half the width of the mean's interval by Student's t, which a handful of seeds needs.

    >>> round(student_margin([1, 3]), 2)
    12.71
    """
    degrees = len(values) - 1
    # Past the table, the first terms of the quantile's series in 1 / degrees are within 0.01.
    t = T_975[degrees - 1] if degrees <= len(T_975) else Z + 2.373 / degrees + 2.823 / degrees**2
    return t * stdev(values) / math.sqrt(len(values))


def share(key: str, cases: Sequence[bool]) -> dict[str, float]:
    """Wilson's interval, which does not shrink to nothing at 0% and 100% as the normal one does.

    >>> {key: round(value, 3) for key, value in share("p", [False] * 10).items()}
    {'p': 0.0, 'p_low': 0.0, 'p_high': 0.278}
    """
    n = len(cases)
    if n == 0:
        return {}
    hits = sum(cases)
    centre = (hits + Z**2 / 2) / (n + Z**2)
    half = Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4) / (n + Z**2)
    return interval(key, hits / n, max(0.0, centre - half), min(1.0, centre + half))


def average(key: str, metrics: Mapping[str, float], parts: Sequence[str]) -> dict[str, float]:
    """The plain mean of independent estimates. On each side, their margins add in quadrature."""
    centre = fmean(metrics[part] for part in parts)
    below = math.hypot(*(metrics[f"{part}_low"] - metrics[part] for part in parts)) / len(parts)
    above = math.hypot(*(metrics[f"{part}_high"] - metrics[part] for part in parts)) / len(parts)
    return interval(key, centre, centre - below, centre + above)


def difference(key: str, first: Sequence[bool], second: Sequence[bool]) -> dict[str, float]:
    """Second less first, item by item: Bonett and Price's interval for paired shares.

    It is the normal one, with one case added to each of the two kinds of disagreement.
    """
    gained = sum(b and not a for a, b in zip(first, second, strict=True))
    lost = sum(a and not b for a, b in zip(first, second, strict=True))
    n = len(first) + 2
    centre = (gained - lost) / n
    half = Z * math.sqrt(gained + lost + 2 - (gained - lost) ** 2 / n) / n
    value = (gained - lost) / len(first)
    return interval(key, value, max(-1.0, centre - half), min(1.0, centre + half))
