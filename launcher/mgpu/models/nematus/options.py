"""What the options of Nematus mean here, from its Theano versions to the last in TensorFlow."""

from typing import Any

RENAMED = {
    "dim_word": "embedding_size",
    "dim": "state_size",
    "n_words_src": "source_vocab_sizes",
    "source_vocab_size": "source_vocab_sizes",
    "n_words": "target_vocab_size",
    "enc_recurrence_transition_depth": "rnn_enc_transition_depth",
    "dec_base_recurrence_transition_depth": "rnn_dec_base_transition_depth",
    "layer_normalisation": "rnn_layer_normalisation",
    "use_layer_norm": "rnn_layer_normalisation",
    "rnn_layer_normalization": "rnn_layer_normalisation",
    "lrate": "learning_rate",
    "validFreq": "valid_freq",
    "saveFreq": "save_freq",
    "reload_": "reload",
    **{name: f"rnn_{name}" for name in ("enc_depth", "dec_depth", "lexical_model", "use_dropout")},
    **{f"dropout_{site}": f"rnn_dropout_{site}" for site in ("embedding", "hidden", "source", "target")},
}
NEGATED = {"no_shuffle": "shuffle_each_epoch", "no_sort_by_length": "sort_by_length"}

KEYS = {
    "source_vocab_sizes": "model.source_vocab_size",
    "target_vocab_size": "model.target_vocab_size",
    "clip_c": "train.clip_norm",
    "finish_after": "train.max_steps",
    "valid_freq": "train.validate_every",
    "save_freq": "train.checkpoint_every",
    **{name: f"data.{name}" for name in ("maxlen", "maxibatch_size")},
    **{name: f"train.{name}" for name in ("batch_size", "optimizer", "learning_rate", "warmup_steps")},
    **{name: f"train.{name}" for name in ("max_epochs", "patience")},
    **{name: f"model.{name}" for name in ("embedding_size", "state_size", "label_smoothing")},
    **{f"rnn_{part}_transition_depth": f"model.rnn_{part}_transition_depth" for part in ("enc", "dec_base")},
    **{name: f"model.{name}" for name in ("rnn_dropout_embedding", "rnn_dropout_hidden", "rnn_use_dropout")},
    **{name: f"model.{name}" for name in ("rnn_layer_normalisation", "tie_decoder_embeddings")},
    "tie_encoder_decoder_embeddings": "model.tie_encoder_decoder_embeddings",
}
DEFAULTS = {"model.state_size": 1000, "data.maxlen": 100}
"""Nematus's defaults, where they differ from ours."""

FILES = {
    "data.train": ("datasets", "source_dataset", "target_dataset"),
    "data.valid": ("valid_datasets", "valid_source_dataset", "valid_target_dataset"),
    "data.dictionaries": ("dictionaries",),
    "train.valid_script": ("valid_script",),
}
"""The option that gives all of a key's files, then those that give one each."""

FIXED: dict[str, tuple[Any, str]] = {
    "rnn_enc_depth": (1, "the encoder has one layer"),
    "rnn_dec_depth": (1, "the decoder has one layer"),
    "encoder": ("gru", "the cells are GRUs"),
    "decoder": ("gru_cond", "the cells are GRUs"),
    "factors": (1, "a source word has one factor"),
    "output_hidden_activation": ("tanh", "the read-out uses tanh"),
    "softmax_mixture_size": (1, "there is one softmax"),
    "rnn_lexical_model": (False, "there is no lexical model"),
    "weight_normalisation": (False, "weights are not normalised"),
    "layer_normalization_type": ("layernorm", "there is no other kind of normalisation"),
    "rnn_dropout_source": (0, "whole words are not dropped"),
    "rnn_dropout_target": (0, "whole words are not dropped"),
    "loss_function": ("cross-entropy", "the loss is cross-entropy, averaged over sentences"),
    "objective": ("CE", "the loss is cross-entropy, averaged over sentences"),
    "decay_c": (0, "there is no L2 penalty"),
    "map_decay_c": (0, "there is no L2 penalty"),
    "prior_model": (None, "Nematus's weights cannot be read"),
    "reload": ("latest_checkpoint", "Nematus's weights cannot be read"),
    "exponential_smoothing": (0, "weights are not averaged"),
    "adam_beta1": (0.9, "it is 0.9"),
    "adam_beta2": (0.999, "it is 0.999"),
    "adam_epsilon": (1e-8, "it is 1e-8"),
    "learning_schedule": ("constant", "see train.schedule"),
    "plateau_steps": (0, "the rate falls straight after the warm-up"),
    "anneal_restarts": (0, "training ends when patience runs out"),
    "encoder_truncate_gradient": (-1, "gradients are not truncated"),
    "decoder_truncate_gradient": (-1, "gradients are not truncated"),
    "token_batch_size": (0, "train.batch_size counts sentences"),
    "shuffle_each_epoch": (True, "every epoch is shuffled"),
    "use_domain_interpolation": (False, "there is one training corpus"),
    "preprocess_script": (None, "the data is prepared once"),
    "deep_fusion_lm": (None, "there is no language model"),
}
"""The one value that mgpu trains with, and why another is lost."""

NO_EFFECT = {
    "model|saveto|overwrite|summary_dir|(no_)?reload_training_progress|reload_?": (
        "`mgpu launch --out` names the run folder, and resumes it"
    ),
    "(disp|sample|beam|summary)(Freq|_freq)|print_per_token_pro": "progress is shown and logged as it comes",
    "valid_(token_)?batch_size|max_.*_per_device|gradient_aggregation_steps|keep_train_set_in_memory": (
        "mgpu plans the use of memory itself"
    ),
    "beam_size|n_best|(no_)?normalize|normalization_alpha|translation_.*|sampling_temperature": (
        "decoding is set in `mgpu generate`"
    ),
    "external_validation_script": "train.valid_script needs one that scores the translations it is given",
    "valid_bleu_source_dataset": "the source of data.valid is translated",
    "(transformer|mrt|raml|domain_interpolation)_.*|samplesN|sample_way|max_len_[ab]|anneal_decay"
    "|max_sentences_of_sampling|(rnn_)?dec_(high_.*|deep_context)|decoder_deep|enc_depth_bidirectional"
    "|concatenate_lm_decoder|warmup_steps": "details of features that are not in use here",
    "model_version|theano_compat|source_dicts|target_dict|target_embedding_size|dim_per_factor": (
        "these follow from other settings"
    ),
}
"""Patterns of names as they are written."""
