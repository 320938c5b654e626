"""Selects the utterances of a conversation that form a row's context, for both tables and timelines."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self, TypedDict

from .schema import Modality

# The modalities of the kind `context`: all neighbours, the neighbours with the same speaker, and the speaker's name.
CONTEXT = "context"
OWN_CONTEXT = "own_context"
SPEAKER = "speaker"
CONVERSATION_MODALITIES = (CONTEXT, OWN_CONTEXT, SPEAKER)
# The column that a fine-tuned encoder reads instead of `context`. It is no modality, so other models ignore it.
CONTEXT_WINDOW = "context_window"
BLOCK_TURNS = 32  # This many consecutive turns have the same conversation around them, and so share encoder passes.


class ContextWindow(TypedDict):
    """The other turns around a row, and the number of them that precede it."""

    texts: list[str | None]
    speakers: list[str | None]
    index: int


class ContextRule(NamedTuple):
    """How the rows of a table got their context. A checkpoint stores it as the modality's `columns`.

    Attributes:
        text_columns: The columns that hold an utterance's text.
        conversation_columns: The columns that identify a conversation, joined by commas.
        order_column: The column that orders a conversation, or "" for the row order.
        window: The number of neighbours on each side. A negative value selects only preceding neighbours.
        speaker_column: If not empty, only neighbours with the same speaker are selected.
    """

    text_columns: list[str]
    conversation_columns: str
    order_column: str
    window: int
    speaker_column: str = ""

    def to_modality(self) -> Modality:
        """Serialize the rule as a modality of the kind `context`."""
        speaker_columns = [self.speaker_column] if self.speaker_column else []
        columns = [*self.text_columns, *speaker_columns, self.conversation_columns, self.order_column, str(self.window)]
        return Modality(OWN_CONTEXT if self.speaker_column else CONTEXT, "context", None, columns)

    @classmethod
    def from_columns(cls, name: str, columns: Sequence[str]) -> Self:
        """Deserialize the `name` and `columns` of a modality that `to_modality` returned."""
        *text_columns, conversation_columns, order_column, window = columns
        speaker_column = text_columns.pop() if name == OWN_CONTEXT else ""
        return cls(text_columns, conversation_columns, order_column, int(window), speaker_column)


def get_context_texts(
    texts: Sequence[str | None], window: int, speakers: Sequence[Hashable] | None = None
) -> list[list[str] | None]:
    """Return the context of each utterance of one conversation.

    >>> get_context_texts(["Hi.", "Hello.", "Well?"], window=-2, speakers="aba")
    [None, None, ['Hi.']]

    Args:
        texts: The utterances, in order.
        window: See `ContextRule.window`.
        speakers: If given, only neighbours with the same non-empty speaker are selected.

    Returns:
        For each utterance, its neighbours' texts, or None if there are none.
    """
    contexts = []
    for index in range(len(texts)):
        start = max(0, index - abs(window))
        end = min(len(texts), index + 1 + max(0, window))
        neighbours = [neighbour for neighbour in range(start, end) if neighbour != index]
        if speakers is not None:
            speaker = speakers[index]
            neighbours = [neighbour for neighbour in neighbours if speaker and speakers[neighbour] == speaker]
        context = list(filter(None, (texts[neighbour] for neighbour in neighbours)))
        contexts.append(context or None)
    return contexts


def get_context_windows(
    texts: Sequence[str | None], window: int, speakers: Sequence[str | None] | None = None
) -> list[ContextWindow | None]:
    """Return the context window of each utterance of one conversation: its block of turns, and `window` more a side.

    >>> get_context_windows(["Hi.", "Hello."], window=-2, speakers=["Ann", "Bob"])
    [None, {'texts': ['Hi.'], 'speakers': ['Ann'], 'index': 1}]

    Args:
        texts: The utterances, in order.
        window: See `ContextRule.window`. If it is negative, a window has no later turn.
        speakers: The name of each utterance's speaker, where it is known.

    Returns:
        For each utterance, its window, or None if there is no other text in it.
    """
    windows: list[ContextWindow | None] = []
    for index in range(len(texts)):
        block_start = index - index % BLOCK_TURNS
        stop = index if window < 0 else min(len(texts), block_start + BLOCK_TURNS + window)
        turns = [turn for turn in range(max(0, block_start - abs(window)), stop) if turn != index and texts[turn]]
        context_window = ContextWindow(
            texts=[texts[turn] for turn in turns],
            speakers=[speakers[turn] if speakers else None for turn in turns],
            index=sum(turn < index for turn in turns),
        )
        windows.append(context_window if turns else None)
    return windows
