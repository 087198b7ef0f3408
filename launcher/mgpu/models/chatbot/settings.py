"""The recipe keys of the chatbot, under the original tool's names."""

from typing import Annotated, Literal

from pydantic import Field

from mgpu.recipe.settings import Amount, Count, DataSettings, InputPath, ModelSettings, Natural, Sampling


class Model(ModelSettings):
    """The `model` section of a chatbot recipe."""

    model: Literal["gru", "lstm"] = "gru"
    """The kind of cell."""
    rnn_size: Count = 1500
    """Width of the embedding and of each layer."""
    num_layers: Count = 4
    """Recurrent layers in the stack."""


class Data(DataSettings):
    """The `data` section of a chatbot recipe."""

    train: InputPath | None = None
    """A folder of UTF-8 `.txt` and `.bz2` files, or one file. A turn is a line that starts with `> `."""
    valid: InputPath | None = None
    """The same, for validation. Characters that the training text lacks are counted, and left out."""
    seq_length: Count = 50
    """Characters that each row reads in a step. Its state carries on to the next."""
    extend_vocabulary: bool = False
    """Under `train.init_from`, add the training text's new characters to the base's."""


class Generation(Sampling):
    """Chats: replies to each line of standard input, or of FILES. A line that is one of these options
    changes it, and the line --reset forgets the conversation."""

    n: Count = 500
    """The most characters in a reply."""
    beam_width: Annotated[Count, Field(le=1024)] = 2
    """Replies that are followed at once. 1 is plain sampling."""
    topn: Natural = 0
    """Draw only from this many of the likeliest characters; 0 for all."""
    relevance: Amount = 0.0
    """How far to avoid what would be likely without the conversation. Up to 0.4 stays coherent."""
