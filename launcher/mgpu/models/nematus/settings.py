"""The recipe keys of Nematus, under the original tool's names."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mgpu.recipe.settings import Count, DataSettings, Fraction, InputFile, ModelSettings, Settings


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be two files, written [SOURCE, TARGET]")
    return value


def _text(value: Any) -> Any:
    files = value if isinstance(value, list | tuple) else [value]
    if len(files) not in (1, 2):
        raise ValueError("should be two files, written [SOURCE, TARGET], or one with a tab between them")
    return files


def _columns(value: Any) -> Any:
    if isinstance(value, str):  # As an option has them.
        words = [word.strip() for word in value.strip("[]").split(",")]
        value = [int(word) if word.isdecimal() else word for word in words]
    listed = list(value) if isinstance(value, list | tuple) else []
    numbers = all(type(column) is int and column > 0 for column in listed)
    names = all(isinstance(column, str) for column in listed)
    if len(listed) != 2 or listed[0] == listed[1] or not (numbers or names):
        raise ValueError("should be two different columns, as numbers from 1 or as names: [1, 2] or [en, de]")
    return value


Text = Annotated[tuple[InputFile, ...], BeforeValidator(_text)]
Columns = Annotated[tuple[int, int] | tuple[str, str], BeforeValidator(_columns)]
Pair = Annotated[tuple[InputFile, InputFile], BeforeValidator(_pair)]
TableSize = Annotated[Count, Field(ge=4)]
Tokenizer = Literal["auto", "13a", "intl", "zh", "char", "none"]


class Model(ModelSettings):
    """The `model` section of a Nematus recipe."""

    source_vocab_size: TableSize | None = None
    """Rows of the source table; by default the dictionary's size. Higher ids become unknown."""
    target_vocab_size: TableSize | None = None
    """The same for the target table."""
    embedding_size: Count = 512
    """Width of the embeddings and the read-out."""
    state_size: Count = 1024
    """Width of every GRU."""
    rnn_enc_transition_depth: Count = 1
    """GRU cells per token in each direction of the encoder."""
    rnn_dec_base_transition_depth: Annotated[Count, Field(ge=2)] = 2
    """GRU cells per token in the decoder. Attention follows the first."""
    rnn_layer_normalisation: bool = False
    """Normalise the result of every product."""
    tie_decoder_embeddings: bool = False
    """The output projection is the target embedding."""
    tie_encoder_decoder_embeddings: bool = False
    """Source and target share one dictionary and one table."""
    rnn_use_dropout: bool = False
    """Mask the input of every product, once for each sentence."""
    rnn_dropout_embedding: Fraction = 0.2
    """The rate on embeddings."""
    rnn_dropout_hidden: Fraction = 0.2
    """The rate on states and contexts."""
    label_smoothing: Fraction = 0.0
    """Probability spread evenly over all target words."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.tie_encoder_decoder_embeddings and self.source_vocab_size != self.target_vocab_size:
            raise ValueError("tie_encoder_decoder_embeddings needs equal source and target vocab sizes")
        return self


class Data(DataSettings):
    """The `data` section of a Nematus recipe."""

    files = (*DataSettings.files, "dictionaries")
    scoring: ClassVar[tuple[str, ...]] = ("bleu_tokenizer",)

    train: Text | None = None
    """`[SOURCE, TARGET]`, line-aligned, or one TSV: tokenised UTF-8. Without it, a sample serves."""
    valid: Text | None = None
    """The same, for validation."""
    columns: Columns | None = None
    """The source's and the target's in a TSV that has others: numbers from 1, or names in its header."""
    dictionaries: Pair | None = None
    """`[SOURCE, TARGET]`: Nematus JSON of either kind. Built from the training text if absent."""
    subwords: Count | None = None
    """Learn this many subwords from both sides of the training text, and undo them in translations."""
    extend_vocabulary: bool = False
    """Under `train.init_from`, add the training text's new tokens to the base's."""
    maxlen: Count = 50
    """Pairs with more tokens (or subwords) on a side, or with none, are skipped."""
    maxibatch_size: Count = 20
    """Batches that are sorted by length together."""
    bleu_tokenizer: Tokenizer = "auto"
    """How sacrebleu splits text for BLEU. `auto` chooses by the reference translations."""

    @model_validator(mode="after")
    def _one_vocabulary(self) -> Self:
        if self.subwords and self.dictionaries:
            raise ValueError("subwords makes its own dictionaries, so leave out one of the two keys")
        return self


class Decoding(Settings):
    """Translates each line of FILES, or of standard input. They are tokenised like the training text."""

    beam_size: Annotated[Count, Field(le=1024)] = 12
    """Hypotheses that the search keeps for each sentence."""


class Evaluation(Decoding):
    """Scores the translations of a source file against its references. FILES are these two, or one TSV."""

    bleu_tokenizer: Tokenizer | None = None
    """In place of the run's data.bleu_tokenizer."""
    columns: Columns | None = None
    """In place of the run's data.columns: 2,4 or en,de."""
