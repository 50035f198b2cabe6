"""Cutting an axis into the chunks that are worked on at once."""


def spans(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, length, step)]


def batched_spans(examples: int, most: int) -> list[slice]:
    """Of a power of two, since threads share out a batched product: three examples would keep one of two waiting."""
    return spans(examples, most if most >= examples else 2 ** max(most, 1).bit_length() // 2)
