"""Nematus as a task: its data preparation, its network and its sample translations."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mgpu.data.text import END, Dictionary, inherit_dictionary, unknown_note
from mgpu.errors import InputError
from mgpu.model import Examples, Fields, Generator, Network, Split, Task, Vocabulary
from mgpu.models.nematus import bleu, corpus, sample, words
from mgpu.models.nematus.corpus import SIDES, Pairs
from mgpu.models.nematus.parallel import ParallelText
from mgpu.models.nematus.settings import Data, Decoding, Evaluation, Model
from mgpu.models.nematus.words import Subwords, Words


class Nematus(Task):
    """Translation by a GRU encoder and decoder with attention."""

    metrics: ClassVar = {"bleu": "highest", "chrf": "highest"}
    decoding, generation = Evaluation, Decoding

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model, data
        self.sizes = (model.source_vocab_size, model.target_vocab_size)

    def preparation(self) -> Sequence[Any]:
        data = self.data
        files = [data.train, data.valid, data.dictionaries, data.columns]
        tied = self.model.tie_encoder_decoder_embeddings
        return [*files, self.sizes, data.maxlen, data.subwords, tied, data.extend_vocabulary]

    def sample(self, folder: Path) -> dict[Split, Any]:
        return sample.write(folder, self.data.maxlen)

    def learn(self, folder: Path, files: Sequence[Path]) -> None:
        text = ParallelText(files, self.data.columns)
        if self.data.subwords:
            words.learn_subwords(folder, text, self.data.subwords)
        for side, dictionary, size in zip(SIDES, self._dictionaries(folder, text), self.sizes, strict=True):
            dictionary.capped(size).write(folder / f"{side}.json")

    def _dictionaries(self, folder: Path, training: ParallelText) -> list[Dictionary]:
        shared = self.model.tie_encoder_decoder_embeddings
        if not self.data.dictionaries:
            sides = [map(Subwords(folder).split, training.sentences(side)) for side in (0, 1)]
            if shared:
                return [Dictionary.build(itertools.chain(*sides))] * 2
            return [*map(Dictionary.build, sides)]
        source, target = map(words.given_dictionary, self.data.dictionaries)
        if shared and source != target:
            raise InputError(
                "model.tie_encoder_decoder_embeddings needs the same file twice in data.dictionaries."
            )
        return [source, target]

    def inherit(self, folder: Path, files: Sequence[Path]) -> str:
        if self.data.dictionaries:
            words.forget_subwords(folder)
            self.learn(folder, files)
            return ""
        if self.data.subwords and not words.has_subwords(folder):
            raise InputError(
                "train.init_from: the base has whole tokens, not subwords. Set data.subwords=null."
            )
        text = ParallelText(files, self.data.columns)
        if self.data.extend_vocabulary and words.has_subwords(folder):
            words.extend_subwords(folder, itertools.chain(text.sentences(0), text.sentences(1)))
        split = Subwords(folder).split
        counts = [Counter(token for line in text.sentences(side) for token in split(line)) for side in (0, 1)]
        notes, extend = [], self.data.extend_vocabulary
        for side, own, size in zip(SIDES, counts, self.sizes, strict=True):
            wanted = counts[0] + counts[1] if self.model.tie_encoder_decoder_embeddings else own
            path, size_key = folder / f"{side}.json", f"model.{side}_vocab_size"
            dictionary, fix = inherit_dictionary(path, wanted, extend, size, size_key)
            notes.append(unknown_note(own, dictionary.ids, f"{side} tokens", fix))
        return "; ".join(filter(None, notes))

    def vocabularies(self, folder: Path) -> list[Vocabulary]:
        source, target = (Dictionary.read(folder / f"{side}.json").rows for side in SIDES)
        weights = {"target_embedding/rows": 0, "softmax/bias": 0}
        if not self.model.tie_decoder_embeddings:
            weights["output_projection/rows"] = 0
        if self.model.tie_encoder_decoder_embeddings:
            return [Vocabulary("tokens", target, weights)]
        return [
            Vocabulary("source tokens", source, {"source_embedding/rows": 0}),
            Vocabulary("target tokens", target, weights),
        ]

    def store(self, folder: Path, split: Split, files: Sequence[Path]) -> str:
        return corpus.store(folder, split, ParallelText(files, self.data.columns), self.data.maxlen)

    def examples(self, folder: Path, split: Split) -> Examples | None:
        stored = (folder / f"{split}.lengths.npy").exists()
        return Pairs(folder, split, self.data.maxibatch_size) if stored else None

    def network(self, folder: Path) -> Network:
        from mgpu.models.nematus.network import build

        sides = zip(SIDES, self.sizes, strict=True)
        sizes = [size or Dictionary.read(folder / f"{side}.json").size for side, size in sides]
        return build(self.model, *sizes)

    def generator(self, folder: Path, trained: Any) -> Generator:
        from mgpu.models.nematus.translator import Translator

        return Translator(folder, trained, self.data)

    def signatures(self, files: Sequence[Path], options: Evaluation) -> dict[str, str]:
        references = bleu.references(ParallelText(files, self.data.columns))
        metric = bleu.metric(references, self.data.bleu_tokenizer)
        return {"bleu": str(metric.get_signature())}

    def sound_in_float16(self) -> bool:
        """With deep transitions, the first gradients reach 1e11 and more."""
        return self.model.rnn_enc_transition_depth == 1 and self.model.rnn_dec_base_transition_depth == 2

    def shorter(self, length: int) -> str | None:
        return f"data.maxlen={length - 1}"

    def economies(self) -> list[str]:
        ties = ("tie_decoder_embeddings", "tie_encoder_decoder_embeddings")
        return [f"model.{tie}=true" for tie in ties if not getattr(self.model, tie)]

    def samples(self, folder: Path, count: int, predict: Callable[[Fields], np.ndarray]) -> list[str]:
        """Greedy translations of the first validation sentences."""
        pairs = self.examples(folder, "valid") or self.examples(folder, "train")
        assert pairs is not None
        indices = np.arange(min(count, len(pairs.lengths)))
        given = pairs.collate(indices, len(indices), pairs.lengths.max(axis=0))
        guess = np.full_like(given["target"], END)
        for time in range(len(guess)):
            guess[time] = predict(corpus.fields(given["source"], guess))[time]
            if (guess[: time + 1] == END).any(axis=0).all():
                break
        source, target = (Words(folder, side) for side in SIDES)
        return [f"{source.decode(given['source'][:, i])} -> {target.decode(guess[:, i])}" for i in indices]
