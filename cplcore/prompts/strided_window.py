"""A context whose start moves in strides, so that neighbouring sentences' prompts begin alike."""

from bisect import bisect_left
from itertools import islice
from weakref import WeakKeyDictionary

from cplcore.corpus.corpus import Document, Sentence
from cplcore.prompts.tokens import ModelTokenizer
from cplcore.settings import PromptSettings


class StridedWindow:
    """Strides are counted from a document's first token, so a sentence has one context, whichever are asked for."""

    def __init__(self, settings: PromptSettings, tokenizer: ModelTokenizer, separator: str) -> None:
        self.settings, self.tokenizer, self.separator = settings, tokenizer, separator
        # Not only the last document's: with --target-before, documents are translated side by side.
        self._lengths = WeakKeyDictionary[Document, list[int]]()

    def _context_lengths(self, document: Document) -> list[int]:
        """The characters in each segment's context."""
        least, stride = self.settings.context_tokens, self.settings.context_stride
        spans = self.tokenizer.spans(self.separator.join(segment.src for segment in document if segment.src.strip()))
        token_starts, lengths, end = [start for start, _ in spans], [], 0
        for segment in document:
            left_out = max(0, bisect_left(token_starts, end) - least) // stride * stride
            # A character split over two tokens counts as the earlier one's, and so is left out.
            lengths.append(max(0, end - spans[left_out - 1][1]) if left_out else end)
            if segment.src.strip():
                end += len(self.separator) * bool(end) + len(segment.src)
        return lengths

    def context(self, sentence: Sentence) -> str:
        if sentence.doc is None:
            return ""
        if sentence.document not in self._lengths:
            self._lengths[sentence.document] = self._context_lengths(sentence.document)
        length = self._lengths[sentence.document][sentence.index]
        parts, characters = [], -len(self.separator)
        for segment in islice(sentence.preceding(), self.settings.source_before):
            parts.append(segment.src)
            if (characters := characters + len(self.separator) + len(segment.src)) >= length:
                break
        return self.separator.join(reversed(parts))[max(0, characters - length) :]
