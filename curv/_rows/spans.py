"""Splits an axis into slices, for chunked computation."""


def spans(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, length, step)]


def batched_spans(examples: int, most: int) -> list[slice]:
    """Slices of at most `most` examples. Their length is a power of two, which divides evenly among threads."""
    return spans(examples, most if most >= examples else 2 ** max(most, 1).bit_length() // 2)
