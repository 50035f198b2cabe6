"""Cutting an axis into the chunks that are worked on at once."""


def spans(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, length, step)]


def even_spans(examples: int, most: int) -> list[slice]:
    """For batched products, whose threads share out the examples: three would leave one of two idle half the time."""
    return spans(examples, most if most >= examples else 2 ** max(most, 1).bit_length() // 2)
