"""From a prompt to tokens, and from tokens to text as they come."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ...errors import InputError

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[Message]
# What a tokenizer gives for the first bytes of a character.
_INCOMPLETE = "\ufffd"
# A token's text can depend on those before it, as for a leading space.
_CONTEXT = 4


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
    """Without a chat template, the messages are one text to go on with."""
    if is_chat:
        try:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise InputError(
                f"The model's chat template refuses these messages: {error}"
            ) from error
    else:
        text = "".join(message["content"] for message in messages)
    tokens = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
    if not tokens and tokenizer.bos_token_id is None:
        raise InputError("The prompt is empty, and the model has no token to begin with. Give one.")
    return tokens or [tokenizer.bos_token_id]


def pieces_of(tokenizer: Any, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add, each piece as soon as its characters are whole."""

    def decode(some: Sequence[int]) -> str:
        return tokenizer.decode(some, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    shown, waiting, piece = list(before[-_CONTEXT:]), list[int](), ""
    for token in tokens:
        waiting.append(token)
        piece = decode(shown + waiting)[len(decode(shown)) :]
        if piece and not piece.endswith(_INCOMPLETE):
            yield piece
            shown, waiting, piece = waiting, [], ""
    if piece:
        yield piece
