"""`stepwell.generate` and `stepwell.LanguageModel`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import CompileError, InputError
from ..compiled import CompiledFunction
from ..driver import check_options, compile_known
from ..frontend.capture.whole_slices import whole_slices_allowed
from ..frontend.huggingface.pretrained import causal_model, context_length, tokenizer_of
from .agreement import checked_rules
from .decoder import CacheRules, Decoder
from .sampling import Sampling
from .text import Message, Prompt, messages_of, pieces_of, tokens_of

# Room for a longer answer is made when it gets there.
_MOST_TOKENS_RESERVED = 4096


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt,
    *,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    raw: bool = False,
    precision: str = "f32",
    threads: int | None = None,
    cache: bool = True,
) -> Iterator[str]:
    """Compile a Hugging Face causal model, and stream its text. See `LanguageModel.generate`."""
    sampling = Sampling(max_new_tokens, temperature, top_p, seed)
    messages_of(prompt)
    loaded = _Loaded(model, precision, threads)
    loaded.tokens_of(prompt, [], raw)  # a mistake shows before the compilation
    return Conversation(loaded.compiled(cache), raw)._answer(prompt, sampling)


def compiled_step(
    model: Any, precision: str, threads: int | None, cache: bool
) -> tuple[CompiledFunction, CacheRules]:
    """One step of a causal model, and how a decoder has to call it."""
    from ..frontend.huggingface.causal import Step  # it needs transformers

    rules = checked_rules(step := Step(model))
    identity = step.identity() if cache else None
    with whole_slices_allowed():
        return compile_known(step.recipe(), identity, threads, precision, _leaves_room), rules


def _leaves_room(sizes: Mapping[str, int]) -> bool:
    """A decoder's step never fills the whole cache."""
    return sizes["room"] >= sizes["marker"] + sizes["seq"]


class _Loaded:
    """What generation needs of a model. Its weights are let go once it is compiled."""

    def __init__(self, name: object, precision: str, threads: int | None) -> None:
        check_options(threads, precision, None)
        if not isinstance(name, str | os.PathLike):
            kind = type(name).__name__
            raise CompileError(f"Give a model's name or folder, and not a {kind}.")
        self._precision, self._threads = precision, threads
        self._model = causal_model(os.fsdecode(name))
        self.tokenizer, self._has_chat_format = tokenizer_of(os.fsdecode(name))
        self.context_length = context_length(self._model.config)
        from ..frontend.huggingface.generation_config import (
            Settings,  # it needs transformers, as loading did
        )

        self.settings = Settings(self._model, self.tokenizer)

    def compiled(self, cache: bool) -> "_Loaded":
        model, self._model = self._model, None
        self.function, self._rules = compiled_step(model, self._precision, self._threads, cache)
        return self

    def decoder(self) -> Decoder:
        return Decoder(self.function, self._rules)

    def is_chat(self, raw: bool) -> bool:
        return self._has_chat_format and not raw

    def tokens_of(self, prompt: Prompt, earlier: Sequence[Message], raw: bool) -> list[int]:
        if not isinstance(prompt, str) and not self.is_chat(raw):
            why = "raw is set" if raw else "this model has none"
            raise InputError(f"Messages need a chat template, and {why}. Give a string.")
        tokens = tokens_of(self.tokenizer, [*earlier, *messages_of(prompt)], self.is_chat(raw))
        if self.context_length is not None and len(tokens) > self.context_length:
            raise InputError(
                f"The {'conversation' if earlier else 'prompt'} has {len(tokens):,} tokens, "
                f"but the model's context holds {self.context_length:,}.\n"
                f"Shorten it{', or reset the conversation' * bool(earlier)}."
            )
        return tokens


class LanguageModel:
    """A Hugging Face causal model, by name or folder, compiled once for any number of prompts.

    `precision`, `threads` and `cache` are those of `stepwell.compile`. Threads may share it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = "f32",
        threads: int | None = None,
        cache: bool = True,
    ) -> None:
        self._loaded = _Loaded(model, precision, threads).compiled(cache)

    @property
    def function(self) -> Any:
        """The compiled step, for its stages, its remarks and its report."""
        return self._loaded.function

    def generate(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 128,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Stream the answer, until the model ends it or its context is full.

        Args:
            prompt: A string, or a list of messages with a "role" and a "content".
            max_new_tokens: The most tokens that the answer may have.
            temperature, top_p: With either, tokens are sampled. Otherwise the likeliest is taken.
                The model's own `generation_config` gives the other settings.
            seed: Makes sampling repeatable.
            raw: Go on with the text as it is, without the model's chat template.

        Raises:
            InputError: If the prompt is longer than the model's context, or an option is wrong.
        """
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        return self.conversation(raw=raw)._answer(prompt, sampling)

    def conversation(self, *, raw: bool = False) -> "Conversation":
        """One that remembers its turns, in a key-value cache of its own."""
        return Conversation(self._loaded, raw)


class Conversation:
    def __init__(self, loaded: _Loaded, raw: bool) -> None:
        self._loaded, self._raw = loaded, raw
        self.reset()

    def reset(self) -> None:
        """Forget all turns, and free their memory."""
        self._messages: list[Message] = []
        self._decoder = self._loaded.decoder()

    def generate(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 128,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The next turn. An earlier answer that is still streaming ends where it is."""
        return self._answer(prompt, Sampling(max_new_tokens, temperature, top_p, seed))

    def _answer(self, prompt: Prompt, sampling: Sampling) -> Iterator[str]:
        loaded, answer = self._loaded, {"role": "assistant", "content": ""}
        tokens = loaded.tokens_of(prompt, self._messages, self._raw)
        turns = self._messages = [*self._messages, *messages_of(prompt), answer]

        def stream() -> Iterator[str]:
            before = [] if loaded.is_chat(self._raw) else tokens
            for piece in pieces_of(loaded.tokenizer, before, self._tokens(tokens, sampling, turns)):
                answer["content"] += piece
                yield piece

        return stream()

    def _tokens(self, prompt: list[int], sampling: Sampling, turns: object) -> Iterator[int]:
        loaded, decoder, count = self._loaded, self._decoder, sampling.max_new_tokens
        if loaded.context_length is not None:
            count = min(count, loaded.context_length - len(prompt) + 1)
        if count == 0:
            return
        decoder.reserve(len(prompt) + min(count, _MOST_TOKENS_RESERVED))
        warping = None if sampling.is_greedy else (sampling.temperature, sampling.top_p)
        answer = loaded.settings.begin(prompt, int(count), warping, loaded.decoder().go_to)
        random, token = np.random.default_rng(sampling.seed), None
        while self._messages is turns:
            logits = decoder.go_to(prompt) if token is None else decoder.append(token)
            yield (token := sampling.choose(answer.scores(logits), random))
            if answer.ends_with(token):
                return
