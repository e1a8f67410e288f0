"""Loads a published model with its inputs, and checks the compiled function against the library."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch

from ...compiler.compiled import CompiledFunction
from ...compiler.frontend.fx.locations import list_places
from ...compiler.frontend.recipes import Recipe
from ...compiler.frontend.torch_compat import pytree
from ...errors import CompileError, InputError
from ...runtime.call.arrays import as_numpy
from ..huggingface.pretrained import json_of, loading, quiet, with_weights
from ..huggingface.rotary import make_scaling_traceable
from .inputs import Inputs, processed_inputs
from .tokenizer import LONG_TEXTS, Tokenization

# The norm of the difference over that of the library's result.
_TOLERANCES = {"f32": 1e-3, "bf16": 0.1, "int8": 0.3, "int4": 0.8}


@dataclass(frozen=True)
class Published:
    recipe: Recipe
    tokenization: Tokenization | None = None
    checks: Sequence[tuple[Inputs, Callable[[], Any]]] = field(default_factory=list)
    """Realistic inputs, each with a function that gives the library's result for them."""

    def check(self, function: CompiledFunction, precision: str) -> None:
        for inputs, library in self.checks:
            with torch.no_grad(), quiet():
                expected = library()
            try:
                actual = function(**inputs)
            except InputError as error:
                raise CompileError(f"What was compiled refuses a real input: {error}") from error
            for name in expected:
                pairs = map(pytree.tree_leaves, (actual[name], expected[name]))
                error = max(map(_difference, *pairs), default=0)
                if not error <= _TOLERANCES[precision]:
                    raise CompileError(
                        f"On a real input, {name} differs from the library's by {error:.2g} of its "
                        "size, so nothing was written.\nUse --precision f32 if you have not, or "
                        "give a file.py:function that builds the model as you run it."
                    )


def from_pretrained(name: str, needs_examples: bool) -> Published:
    if _is_for_sentences(name):
        return _for_sentences(name, needs_examples)
    with loading(name, "a Hugging Face model") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, kind, None) for kind in config.architectures or ())
        kinds = [*filter(None, named)]
        if not kinds or type(config) in transformers.MODEL_MAPPING:
            kinds.append(transformers.AutoModel)  # which has no head
    model = _whole_model(kinds, name)
    tokenization = Tokenization.of(name, model)
    if not needs_examples:
        return Published(Recipe(model), tokenization)
    calls, axes = processed_inputs(name, model, tokenization)
    checks = [(inputs, lambda inputs=inputs: model(**inputs)) for inputs in calls]
    return Published(Recipe(model, (), calls[0], axes), tokenization, checks)


def _is_for_sentences(name: str) -> bool:
    """Whether `name` is an embedding model of sentence-transformers.

    A cross-encoder has the same files, but is complete without them.
    """
    settings = json_of(name, "config_sentence_transformers.json") or {}
    is_embedder = settings.get("model_type", "SentenceTransformer") == "SentenceTransformer"
    return is_embedder and json_of(name, "modules.json") is not None


def _for_sentences(name: str, needs_examples: bool) -> Published:
    with loading(name, "a model of sentence-transformers", "sentence_transformers") as library:
        whole = library.SentenceTransformer(name, device="cpu").float().eval()
    from .sentences import SentenceEmbedder  # it needs transformers, as loading did

    encoder, folder = SentenceEmbedder.encoder_of(whole, name)
    model = _whole_model([type(encoder)], name, subfolder=folder, config=encoder.config)
    embedder = SentenceEmbedder(model, list(whole)[1:])
    tokenization = Tokenization(whole.tokenizer, whole.max_seq_length)
    if not needs_examples:
        return Published(Recipe(embedder), tokenization)
    (short, *_), axes = processed_inputs(name, model, tokenization)
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    if prompt:
        print(f"Put {prompt!r} before each text, as {name} does.", file=sys.stderr)

    def encoded() -> Mapping[str, Any]:
        return {"sentence_embedding": whole.encode(LONG_TEXTS, show_progress_bar=False)}

    real = tokenization.as_served([prompt + text for text in LONG_TEXTS])
    checks = [(short, lambda: model(**short)), ({x: real[x] for x in short}, encoded)]
    return Published(Recipe(embedder, (), short, axes), tokenization, checks)


def _whole_model(kinds: Sequence[Any], name: str, **options: Any) -> Any:
    """Load the first of `kinds` whose weights are all in the checkpoint, optional poolers aside."""
    lacking: list[str] = []
    for kind in kinds:
        with loading(name, "a Hugging Face model"):
            model, missing = with_weights(kind, name, **options)
        missing = _without_random_poolers(model, missing)
        if not missing:
            if lacking:
                print(f"{lacking[0]}, so this is its {type(model).__name__}.", file=sys.stderr)
            return _prepared(model)
        lacking.append(
            f"{name} lacks weights of a {type(model).__name__} ({list_places(missing, 3)})"
        )
    raise CompileError(f"{lacking[-1]}, which would be random.\nChoose a checkpoint that has them.")


def _without_random_poolers(model: Any, missing: Sequence[str]) -> list[str]:
    """Removes each optional pooler that lacks its weights. Returns what is still missing."""
    removed = []
    for path, module in list(model.named_modules()):
        prefix = f"{path}.pooler.".lstrip(".")
        is_lacking = any(name.startswith(prefix) for name in missing)
        if is_lacking and "add_pooling_layer" in signature(type(module).__init__).parameters:
            module.pooler = None
            removed.append(prefix)
    return [name for name in missing if not name.startswith(tuple(removed))]


def _prepared(model: Any) -> Any:
    make_scaling_traceable(model.modules())
    for config in (x.config for x in model.modules() if hasattr(x, "config")):
        config.return_dict = True  # which names the outputs
        if hasattr(config, "use_cache"):
            config.use_cache = False
    return model


def _difference(ours: Any, theirs: Any) -> float:
    actual, expected = (torch.from_numpy(as_numpy(x)).double() for x in (ours, theirs))
    if actual.shape != expected.shape:
        return torch.inf
    differences = torch.where(actual == expected, 0, actual - expected)
    return float(differences.norm() / expected.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))
