"""Loads Hugging Face models and their files, by name or from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ...compiler.frontend.fx.locations import list_places
from ...errors import CompileError

_TEMPLATE_FILES = "chat_template.jinja", "chat_template.json"


def causal_model(name: str) -> Any:
    """Load a decoder-only model, which predicts the next token from text alone."""
    kind = "a Hugging Face causal language model"
    with loading(name, kind) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder:  # transformers would load its decoder, and drop the rest
        raise CompileError(
            f"Cannot generate with {name}: it is an encoder-decoder model ({config.model_type}), "
            "whose text follows from what its encoder reads.\n"
            "Choose a decoder-only model, or use this one's own generate with stepwell.accelerate."
        )
    with loading(name, kind) as transformers:
        model, missing = with_weights(transformers.AutoModelForCausalLM, name)
    if missing:
        raise CompileError(
            f"Cannot generate with {name}: it lacks weights that a {type(model).__name__} needs "
            f"({list_places(missing, 3)}).\n"
            "Choose a model that was saved as a causal language model."
        )
    return model


def context_length(config: Any) -> int | None:
    text, names = config.get_text_config(), ("max_position_embeddings", "max_seq_len")
    return next((n for name in names if (n := getattr(text, name, None)) and n > 0), None)


def tokenizer_of(name: str) -> tuple[Any, bool]:
    """The model's tokenizer, and whether it has a format for chats."""
    with loading(name, "a tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.decode([0])  # it may warn of its own settings, once
        usual = transformers.PreTrainedTokenizerBase.apply_chat_template
        if tokenizer.chat_template or type(tokenizer).apply_chat_template is usual:
            return tokenizer, bool(tokenizer.chat_template)
    # A tokenizer that formats chats in code, as mistral-common's does, would do so for a base
    # model too. Only the files for the usual tokenizer tell them apart, if there are any.
    settings = json_of(name, "tokenizer_config.json")
    has_template = any(file_of(name, file) for file in _TEMPLATE_FILES)
    return tokenizer, has_template or settings is None or bool(settings.get("chat_template"))


def file_of(name: str, file: str) -> Path | None:
    """The local path of one of the model's files, or None if it has no such file."""
    with loading(name, "a Hugging Face model") as transformers:
        found = transformers.utils.hub.cached_file(
            name, file, _raise_exceptions_for_missing_entries=False
        )
    return found and Path(found)


def json_of(name: str, file: str) -> Any:
    """The parsed contents of one of the model's JSON files, or None if it has no such file."""
    with loading(name, f"a model with a valid {file}"):
        return (path := file_of(name, file)) and json.loads(path.read_bytes())


@contextmanager
def loading(name: str, kind: str, library: str = "transformers") -> Iterator[Any]:
    """Yield the imported library, silenced, and turn loading errors into `CompileError`.

    Callers never run code from a model's repository.
    """
    try:
        module = import_module(library)
    except ImportError:
        package = library.replace("_", "-")
        raise CompileError(
            f"{name} is no model file, and {kind} needs {package}. "
            f"Check the path, or run `pip install {package}`."
        ) from None
    try:
        with quiet():
            yield module
    except CompileError:
        raise
    except Exception as error:
        what = "is a folder" if Path(name).is_dir() else "is no folder"
        what = what if Path(name).exists() else "is no file or folder"
        why = [*str(error).strip().splitlines(), type(error).__name__][0]
        raise CompileError(f"{name} {what}, and cannot be loaded as {kind}: {why}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Holds back the advice and the progress bars of transformers."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def with_weights(kind: Any, name: str, **options: Any) -> tuple[Any, list[str]]:
    """Load a model of class `kind`. Returns it, and the names of weights its checkpoint lacks."""
    model, facts = kind.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
    )
    return model.eval(), sorted(facts["missing_keys"])
