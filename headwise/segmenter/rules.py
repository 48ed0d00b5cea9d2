"""Find boundaries without training: at whitespace, or by spaCy's rules for a language."""

import re
from typing import Any

import numpy as np

from headwise.segmenter.boundaries import NO_BOUNDARY, SENTENCE, TOKEN, Boundaries
from headwise.segmenter.characters import Characters
from headwise.system.errors import HeadwiseError

# In these, spaces and punctuation do not delimit words, or spaCy needs a dictionary.
UNSUPPORTED_LANGUAGES = {
    *("zh", "ja", "th", "vi", "ko", "lo", "km", "my", "bo"),
    *("zho", "chi", "jpn", "tha", "vie", "kor", "lao", "khm", "mya", "bod", "tib"),
}
VERY_LONG_WORD = re.compile(r"\S{500,}")  # spaCy's time is quadratic in the word length


def split_at_spaces(texts: list[Characters]) -> list[Boundaries]:
    return [Boundaries(np.where(text.space_after, TOKEN, NO_BOUNDARY), {}) for text in texts]


class RuleSegmenter:
    """Uses spaCy's tokens. A sentence ends after terminal punctuation and any closing quotes."""

    def __init__(self, language: str) -> None:
        if re.split("[-_]", language.lower())[0] in UNSUPPORTED_LANGUAGES:
            raise HeadwiseError(
                f"rules cannot find the words of the language {language!r}. Use --raw, with a run "
                "that was trained on it with --tasks all, and so has a segmenter."
            )
        try:
            import spacy
        except ImportError:
            raise HeadwiseError("--text needs spaCy: pip install spacy") from None
        try:
            self.tokenizer = spacy.blank(language).tokenizer
        except ImportError:
            raise HeadwiseError(
                f"spaCy cannot tokenize the language {language!r}. Name one such as en, or xx for "
                "rules that suit many. Or use --raw, with a run that has a segmenter."
            ) from None
        # Not spaCy's Sentencizer itself, which attaches an opening quote to the preceding sentence.
        self.terminators = set(spacy.pipeline.Sentencizer.default_punct_chars)

    def find_boundaries(self, texts: list[Characters]) -> list[Boundaries]:
        return [self._find_text_boundaries(text) for text in texts]

    def _find_text_boundaries(self, characters: Characters) -> Boundaries:
        types = np.where(characters.space_after, TOKEN, NO_BOUNDARY)
        text, ends = characters.join_text()
        text = VERY_LONG_WORD.sub(lambda word: " " * len(word[0]), text)
        index_by_end = {end: i for i, end in enumerate(ends.tolist())}

        after_terminator = False
        last = None  # the previous token's last character
        for token in self.tokenizer(text):
            if token.is_space:
                continue
            if after_terminator and last is not None and not _is_trailing_punctuation(token, text):
                types[last] = SENTENCE
                after_terminator = False
            if set(token.text) <= self.terminators:
                after_terminator = True
            elif token.text in (",", ";"):  # as in: « Il pleut ! », dit-il.
                after_terminator = False
            last = index_by_end.get(token.idx + len(token))  # None inside a character
            if last is not None:
                types[last] = TOKEN
        return Boundaries(types, {})


def _is_trailing_punctuation(token: Any, text: str) -> bool:
    """Whether a token after a full stop belongs to that sentence, as a closing quote does."""
    end = token.idx + len(token)
    after_space = text[token.idx - 1] == " "
    before_word = text[end : end + 1].isalnum()
    if token.text in ("»", "›"):  # French puts a space before them, and German opens with them
        return not before_word
    is_opening = token.is_left_punct and before_word
    return token.is_punct and not after_space and not is_opening
