"""Between a side's tokens and its ids, through subwords if the run has learnt any."""

import io
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mgpu.data.text import END, Dictionary
from mgpu.errors import InputError
from mgpu.models.nematus.parallel import ParallelText

_FILE = "subwords.model"
_MOST_LINES = 1_000_000
"""Subwords are learnt from this many lines of each side, spread evenly. They are kept in memory."""


def given_dictionary(path: Path) -> Dictionary:
    """Refuses one that numbers plain words from 0, since its first word would end every sentence."""
    dictionary = Dictionary.read(path)
    for token, i in dictionary.ids.items():
        if i == END and not re.fullmatch(r"(?i)\W.*|_.*|eos|pad|", token):
            raise InputError(
                f"The dictionary {path} gives {token!r} the id {END}, which ends a sentence. "
                "Start it with <EOS>, <GO> and <UNK>, or leave out data.dictionaries."
            )
    return dictionary


def learn_subwords(folder: Path, text: ParallelText, size: int) -> None:
    """Byte-pair encoding of both sides together, which changes no character."""
    stride, model = 1 + text.count // _MOST_LINES, io.BytesIO()
    sides = [itertools.islice(text.sentences(side), 0, None, stride) for side in (0, 1)]
    try:
        SentencePieceTrainer.train(
            sentence_iterator=map(" ".join, itertools.chain(*sides)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            split_by_unicode_script=False,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(f"data.subwords={size} cannot be learnt from {text}: {error}") from None
    (folder / _FILE).write_bytes(model.getvalue())


def has_subwords(folder: Path) -> bool:
    return (folder / _FILE).exists()


def forget_subwords(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


def extend_subwords(folder: Path, text: Iterable[list[str]]) -> None:
    """Makes each new character a subword. No merge is added, so known words are split as before."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString((folder / _FILE).read_bytes())
    characters: set[str] = set()
    for tokens in text:
        characters.update(*tokens)
    lowest = min(piece.score for piece in model.pieces)
    # SentencePiece has no piece for the null character.
    for character in sorted(characters - {piece.piece for piece in model.pieces} - {"\0"}):
        model.pieces.add(piece=character, score=lowest - 1)
    (folder / _FILE).write_bytes(model.SerializeToString())


class Subwords:
    """Splits and joins subwords. Without learnt ones, text is taken as it is, and `@@` marks are undone."""

    def __init__(self, folder: Path) -> None:
        path = folder / _FILE
        self._model = SentencePieceProcessor(model_proto=path.read_bytes()) if path.exists() else None

    def split(self, tokens: list[str]) -> list[str]:
        return self._model.encode(" ".join(tokens), out_type=str) if self._model else tokens

    def join(self, pieces: list[str]) -> str:
        return unmarked(self._model.decode_pieces(pieces).split() if self._model and pieces else pieces)


def unmarked(tokens: list[str]) -> str:
    return " ".join(tokens).replace("@@ ", "").removesuffix("@@")


class Words:
    """The dictionary and the subwords of one language."""

    def __init__(self, folder: Path, side: str) -> None:
        self.dictionary, self._subwords = Dictionary.read(folder / f"{side}.json"), Subwords(folder)

    def encode(self, tokens: list[str]) -> list[int]:
        return self.dictionary.encode(self._subwords.split(tokens))

    def decode(self, ids: Iterable[int]) -> str:
        return self._subwords.join(self.dictionary.decode(ids))
