"""The real data of the tasks in tune_tasks.py. Each set is a pair: the training examples, and the held-out ones."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from curv import CurvError
from curv_experiments.digits import load_digits

Examples = tuple[Tensor, Tensor]
Splits = tuple[Examples, Examples]

ALPHABET = " abcdefghijklmnopqrstuvwxyz.,;'-"
CONTEXT = 16  # characters
WORDS, ERAS = 1000, 8
PRETRAINED, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 12
HELD_OUT = 2048


def _split(inputs: Tensor, targets: Tensor, held_out: int = HELD_OUT) -> Splits:
    if len(inputs) < 2 * held_out:
        raise CurvError(f"the text gives {len(inputs):,} examples, and at least {2 * held_out:,} are needed")
    held, train = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0)).tensor_split([held_out])
    return (inputs[train], targets[train]), (inputs[held], targets[held])


def _by_era(texts: list[list[int]], length: int) -> Examples:
    """Passages of `length` tokens, each with the eighth of the texts that it comes from."""
    passages = [torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length) for tokens in texts]
    eras = [torch.full((len(rows),), index * ERAS // len(texts)) for index, rows in enumerate(passages)]
    return torch.cat(passages), torch.cat(eras)


class Data:
    """Reads each set on first use. `images` holds Fashion-MNIST, and `text` the State of the Union addresses."""

    def __init__(self, images: Path | None, text: Path | None) -> None:
        self._images, self._text = images, text

    @cached_property
    def clothes(self) -> Splits:
        """Fashion-MNIST (Xiao et al. 2017) at 14 × 14 pixels."""
        if self._images is None:
            raise CurvError("this task needs --images")
        train, (images, labels) = load_digits(width=14, train_size=60_000, folder=self._images)
        return train, (images[:4096], labels[:4096])

    @cached_property
    def digits(self) -> Splits:
        """4,000 MNIST digits at 14 × 14 pixels: so few that a run overfits."""
        return load_digits(width=14)

    @cached_property
    def upscaling(self) -> Splits:
        """Fashion-MNIST at 7 × 7 pixels, and at 14 × 14."""
        train, held_out = ((avg_pool2d(images, 2), images) for images, _ in self.clothes)
        return train, held_out

    @cached_property
    def _texts(self) -> list[str]:
        """In the order of the files' names, which begin with the year."""
        if self._text is None or not (files := sorted(self._text.rglob("*.txt"))):
            raise CurvError("this task needs --text, a folder of .txt files")
        return [file.read_text(errors="ignore") for file in files]

    @cached_property
    def characters(self) -> Splits:
        """Each position's target is the next character."""
        codes = np.zeros(256, np.int64)
        codes[list(ALPHABET.encode())] = range(len(ALPHABET))
        text = torch.from_numpy(codes[np.frombuffer(" ".join(self._texts).lower().encode(), np.uint8)])
        rows = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
        return _split(rows[:, :-1], rows[:, 1:], 1024)

    @cached_property
    def last_character(self) -> Splits:
        """Eight characters, and the one after them."""
        rows = self.characters[0][0]
        return _split(rows[:, :8], rows[:, 8], 8192)

    @cached_property
    def middle_character(self) -> Splits:
        """Three characters on each side, and the one between them."""
        rows = self.characters[0][0]
        return _split(rows[:, [0, 1, 2, 4, 5, 6]], rows[:, 3], 8192)

    @cached_property
    def eras(self) -> Splits:
        """Sixteen words, and their era. Rare words share the code 0."""
        texts = [re.findall("[a-z]+", text.lower()) for text in self._texts]
        common = Counter(word for words in texts for word in words).most_common(WORDS - 1)
        codes = {word: code for code, (word, _) in enumerate(common, 1)}
        return _split(*_by_era([[codes.get(word, 0) for word in words] for words in texts], 16), 4096)

    @cached_property
    def _word_pieces(self) -> list[list[int]]:
        """The start of each text, in the pretrained model's tokens."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(PRETRAINED)
        tokenizer.no_padding(), tokenizer.no_truncation()
        return [tokenizer.encode(text[:2000], add_special_tokens=False).ids for text in self._texts]

    @cached_property
    def passages(self) -> Splits:
        """Twelve tokens, and their era."""
        return _split(*_by_era(self._word_pieces, TOKENS), 1024)

    @cached_property
    def punctuation(self) -> Splits:
        """Tokens without punctuation. The target is 1 where a comma came next, 2 where a full stop did, and else 0."""
        tokens = torch.tensor([token for text in self._word_pieces for token in text])
        marks = (tokens == 1010) + 2 * (tokens == 1012)  # their codes in BERT's vocabulary
        words, following = tokens[:-1][marks[:-1] == 0], marks[1:][marks[:-1] == 0]
        return _split(words.unfold(0, TOKENS, TOKENS), following.unfold(0, TOKENS, TOKENS), 512)
