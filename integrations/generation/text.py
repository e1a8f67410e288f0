"""Tokenizes a prompt, and decodes tokens to text as they stream."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ...errors import InputError
from .decoder import shared_length

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Message]
# What a tokenizer gives for the first bytes of a character.
_INCOMPLETE = "\ufffd"
# The clean-up of spaces looks so many characters past one, as in " n't".
_CLEAN_UP_REACH = 3


def messages_of(prompt: object) -> list[Message]:
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    is_listed = isinstance(messages, list | tuple) and len(messages) > 0
    if not is_listed or not all(map(_is_message, messages)):
        raise InputError(
            'A prompt is a string, or a list of messages like {"role": "user", "content": "Hi"}, '
            f"but this is {prompt!r:.60}."
        )
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is no valid text: {error.reason}. Use UTF-8.") from None
    return [dict(message) for message in messages]


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def tokens_of(tokenizer: Any, messages: Sequence[Message], is_chat: bool) -> list[int]:
    """Tokenize `messages` with the chat template, or without one as a single text to continue."""
    if is_chat:
        try:
            tokens = tokenizer.apply_chat_template(
                messages,
                add_generation_prompt=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:
            raise InputError(
                f"The model's chat template refuses these messages: {error}"
            ) from error
    else:
        text = "".join(message["content"] for message in messages)
        tokens = tokenizer(text, verbose=False)["input_ids"]
    if not tokens and tokenizer.bos_token_id is None:
        raise InputError("The prompt is empty, and the model has no token to begin with. Give one.")
    return tokens or [tokenizer.bos_token_id]


def pieces_of(tokenizer: Any, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to that of `before`, each piece once no later token can alter it.

    Together the pieces are what the tokenizer decodes from all tokens at once.
    """

    def decode(some: Sequence[int], **options: bool) -> str:
        return tokenizer.decode(some, skip_special_tokens=True, **options)

    def may_lose_a_space(some: Sequence[int]) -> bool:
        if not tokenizer.clean_up_tokenization_spaces:
            return False
        return " " in decode(some, clean_up_tokenization_spaces=False)[-_CLEAN_UP_REACH:]

    sequels, recent = _telling_sequels(tokenizer), list(before)
    shown, last_cut = len(decode(recent)), 0
    for token in tokens:
        recent.append(token)
        if may_lose_a_space(recent):
            continue
        text = decode(recent)
        unaltered = min(shared_length(text, decode(recent + x)) for x in sequels)
        final = text[:unaltered].rstrip(_INCOMPLETE)
        if len(final) > shown:
            yield final[shown:]
            shown = len(final)
        # Decoding all tokens each time would take ever longer. Some text has to stay, though,
        # since a tokenizer treats the start of a text differently, as for a leading space.
        if len(text) == len(final) == shown and (kept := decode(recent[last_cut:])).strip():
            del recent[:last_cut]
            shown, last_cut = len(kept), len(recent)
    if rest := decode(recent)[shown:]:
        yield rest


def _telling_sequels(tokenizer: Any) -> list[list[int]]:
    """Probe tokens that, when appended, alter the decoded text before them if any token can.

    A word completes the one before it, where those are marked as in "un@@ do". A byte that is no
    UTF-8 turns the whole run of byte tokens that it ends into replacement characters.
    """
    word = tokenizer("a", add_special_tokens=False)["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte = None if backend is None else backend.token_to_id("<0xFF>")
    return [word] if byte is None else [word, [byte]]


def up_to_a_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the stop string that is complete first. What may begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [(held.index(x) + len(x), held.index(x)) for x in stops if x in held]:
            held = held[: min(found)[1]]
            break
        starts = (n for n in range(len(held)) if any(x.startswith(held[n:]) for x in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
