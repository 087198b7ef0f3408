"""The recipe keys of the word language model."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from mgpu.recipe.settings import Count, DataSettings, Fraction, InputFile, ModelSettings, Sampling


class Model(ModelSettings):
    """The `model` section of a language model's recipe."""

    vocab_size: Annotated[Count, Field(ge=4)] = 32_000
    """Rows of each table. Rarer words become unknown."""
    embedding_size: Count = 512
    """Width of the embedding."""
    state_size: Count = 1024
    """Width of each LSTM."""
    num_layers: Count = 2
    """LSTMs in the stack."""
    tie_embeddings: bool = False
    """The output projection is the embedding. Needs equal widths."""
    dropout: Fraction = 0.0
    """The rate on each LSTM's input, with one mask for each example."""
    label_smoothing: Fraction = 0.0
    """Probability spread evenly over all words."""

    @model_validator(mode="after")
    def _one_width(self) -> Self:
        if self.tie_embeddings and self.embedding_size != self.state_size:
            raise ValueError("tie_embeddings needs embedding_size equal to state_size")
        return self


class Data(DataSettings):
    """The `data` section of a language model's recipe."""

    train: InputFile | None = None
    """Tokenised UTF-8 text. Without it, Python's own help pages serve as a sample."""
    valid: InputFile | None = None
    """The same, for validation."""
    seq_length: Count = 32
    """Words in an example. Each starts from a zero state."""
    extend_vocabulary: bool = False
    """Under `train.init_from`, add the training text's new words to the base's."""


class Generation(Sampling):
    """Continues each line of FILES, or of standard input, to its end."""

    length: Count = 100
    """The most words to add."""
