"""`stepwell.generate` and `stepwell.LanguageModel`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...compiler.compiled import CompiledFunction
from ...compiler.driver import Options
from ...compiler.frontend.layers import layers_of
from ...errors import CompileError, InputError
from ..huggingface.pretrained import causal_model, context_length, tokenizer_of
from .decoder import CacheRules, Decoder, TakeTokens
from .sampling import Sampling
from .text import Message, Prompt, messages_of, pieces_of, tokens_of, up_to_a_stop

# Room for a longer answer is made when it gets there.
_MOST_TOKENS_RESERVED = 4096


def generate(
    model: str | os.PathLike[str],
    prompt: Prompt,
    *,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    stop: str | Sequence[str] | None = None,
    seed: int | None = None,
    raw: bool = False,
    precision: str = "f32",
    threads: int | None = None,
    cache: bool = True,
    keep_float: str | Iterable[str] = (),
) -> Iterator[str]:
    """Compile a Hugging Face causal model, and stream its text. See `LanguageModel.generate`."""
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, top_k, repetition_penalty, stop)
    messages_of(prompt)
    loaded = _Loaded(model, Options(precision, threads, cache=cache), keep_float)
    loaded.tokens_of(prompt, [], raw)  # a mistake shows before the compilation
    return Conversation(loaded.compiled(), raw)._answer(prompt, sampling)


def compiled_step(model: Any, options: Options) -> tuple[CompiledFunction, TakeTokens, CacheRules]:
    """Compile a causal model's step. Returns it, its wrapper for `Decoder`, and the cache rules."""
    from .agreement import checked_rules  # these need transformers
    from .causal import step_compiler_for, taking_tokens

    rules = checked_rules(compiler := step_compiler_for(model))
    compiler.follow(options)  # only now: the check is for exact logits
    function, rules = compiler.compiled(options), replace(rules, layouts=compiler.layouts)
    return function, taking_tokens(function, compiler.step.input_names), rules


class _Loaded:
    """A loaded model with its tokenizer and settings. Compiling it releases the PyTorch weights."""

    def __init__(self, name: object, options: Options, keep_float: object) -> None:
        if not isinstance(name, str | os.PathLike):
            kind = type(name).__name__
            raise CompileError(f"Give a model's name or folder, and not a {kind}.")
        self._model = causal_model(os.fsdecode(name))
        self._options = replace(options, layers=layers_of([self._model], keep_float))
        self.tokenizer, self._has_chat_format = tokenizer_of(os.fsdecode(name))
        self.context_length = context_length(self._model.config)
        from .generation_config import Settings  # it needs transformers, as loading did

        self.settings = Settings(self._model, self.tokenizer)

    def compiled(self) -> "_Loaded":
        model, self._model = self._model, None
        self.function, self._step, self._rules = compiled_step(model, self._options)
        return self

    def decoder(self) -> Decoder:
        return Decoder(self._step, self._rules)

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

    The options are those of `stepwell.compile`. Threads may share it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = "f32",
        threads: int | None = None,
        cache: bool = True,
        keep_float: str | Iterable[str] = (),
    ) -> None:
        options = Options(precision, threads, cache=cache)
        self._loaded = _Loaded(model, options, keep_float).compiled()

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
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """Stream the answer, until the model ends it or its context is full.

        Args:
            prompt: A string, or a list of messages with a "role" and a "content".
            max_new_tokens: The most tokens that the answer may have.
            temperature, top_p, top_k: With any, tokens are sampled. Otherwise the likeliest is
                taken. The model's own `generation_config` gives the other settings.
            repetition_penalty: Above 1, tokens that have occurred become less likely.
            stop: One or several strings. The answer ends before the first that occurs in it.
            seed: Makes sampling repeatable.
            raw: Go on with the text as it is, without the model's chat template.

        Raises:
            InputError: If the prompt is longer than the model's context, or an option is wrong.
        """
        sampling = Sampling(
            max_new_tokens, temperature, top_p, seed, top_k, repetition_penalty, stop
        )
        return self.conversation(raw=raw)._answer(prompt, sampling)

    def conversation(self, *, raw: bool = False) -> "Conversation":
        """Start a conversation, which remembers its turns in a key-value cache of its own."""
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
        top_k: int | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Stream the next turn's answer. An earlier answer that is still streaming ends there."""
        return self._answer(
            prompt,
            Sampling(max_new_tokens, temperature, top_p, seed, top_k, repetition_penalty, stop),
        )

    def _answer(self, prompt: Prompt, sampling: Sampling) -> Iterator[str]:
        loaded, answer = self._loaded, {"role": "assistant", "content": ""}
        tokens = loaded.tokens_of(prompt, self._messages, self._raw)
        turns = self._messages = [*self._messages, *messages_of(prompt), answer]

        def stream() -> Iterator[str]:
            before = [] if loaded.is_chat(self._raw) else tokens
            pieces = pieces_of(loaded.tokenizer, before, self._tokens(tokens, sampling, turns))
            for piece in up_to_a_stop(pieces, sampling.stops):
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
        answer = loaded.settings.begin(prompt, int(count), sampling, loaded.decoder().go_to)
        random, token = np.random.default_rng(sampling.seed), None
        while self._messages is turns:
            logits = decoder.go_to(prompt) if token is None else decoder.append(token)
            yield (token := sampling.choose(answer.scores(logits), random))
            if answer.ends_with(token):
                return
