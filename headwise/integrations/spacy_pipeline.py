"""A Parser as the only component of a spaCy pipeline."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from headwise.parser import Parser
from headwise.system.errors import HeadwiseError
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import Sentence

try:
    import spacy
    from spacy.language import Language
    from spacy.parts_of_speech import IDS as PARTS_OF_SPEECH
    from spacy.tokenizer import Tokenizer
    from spacy.tokens import Doc
except ImportError:
    raise HeadwiseError("load_spacy_pipeline needs spaCy: pip install spacy") from None


def load_spacy_pipeline(run: str | Path, language: str | None = None, **options: Any) -> Language:
    """Return a spaCy Language that segments, tags and parses with `run`.

    `language` is as in `Parser.parse_text`, and `options` are passed to `Parser.load`.
    """
    nlp = spacy.blank("xx")
    nlp.tokenizer = Tokenizer(nlp.vocab)  # it only has to preserve the text
    nlp.add_pipe("headwise", config={"run": str(run), "language": language, "options": options})
    return nlp


@Language.factory("headwise")
class ParserComponent:
    """Replaces each Doc by a new one, whose tokens are the parser's words."""

    def __init__(
        self, nlp: Language, name: str, run: str, language: str | None, options: dict[str, Any]
    ) -> None:
        self.parser = Parser.load(run, **options)
        self.parser.load_segmenter()
        self.language = language

    def __call__(self, doc: Doc) -> Doc:
        return next(self.pipe([doc]))

    def pipe(self, docs: Iterable[Doc], batch_size: int = 1000) -> Iterator[Doc]:
        for batch in spacy.util.minibatch(docs, batch_size):
            documents = self.parser.parse_texts([doc.text for doc in batch], self.language)
            yield from map(_build_doc, batch, documents)


class _Token(NamedTuple):
    """The fields are named as Doc's arguments."""

    words: str
    heads: int  # an index into the Doc
    deps: str
    pos: str
    tags: str
    morphs: str
    lemmas: str
    spaces: bool = False


def _build_doc(original: Doc, sentences: list[Sentence]) -> Doc:
    text = original.text
    tokens: list[_Token] = []
    offset = 0
    for sentence in sentences:
        indices = []  # of each word's token
        for word in sentence:
            assert word.start is not None and word.end is not None
            _add_whitespace(tokens, text[offset : word.start])
            offset = word.end
            is_whole_token = sentence.spans.count((word.start, word.end)) == 1
            indices.append(len(tokens))
            token = _Token(
                words=text[word.start : word.end] if is_whole_token else word.form,
                heads=0,
                deps=word.deprel if word.deprel != UNKNOWN else "dep",
                pos=word.upos if word.upos in PARTS_OF_SPEECH else "",
                tags=word.xpos if word.xpos != UNKNOWN else "",
                morphs=word.feats or "",
                lemmas=word.lemma if word.lemma != UNKNOWN or word.form == UNKNOWN else "",
            )
            tokens.append(token)
        for index, head in zip(indices, sentence.heads, strict=True):
            tokens[index] = tokens[index]._replace(heads=indices[head - 1] if head else index)
    _add_whitespace(tokens, text[offset:])
    if len(tokens) == 1:  # it may be whitespace, with no word to attach to
        tokens[0] = tokens[0]._replace(heads=0)

    columns: dict[str, Any] = {name: [getattr(t, name) for t in tokens] for name in _Token._fields}
    doc = Doc(original.vocab, user_data=original.user_data, **columns)
    doc._context = original._context  # type: ignore[attr-defined]  # for as_tuples=True
    return doc


def _add_whitespace(tokens: list[_Token], whitespace: str) -> None:
    """As in spaCy, one space belongs to the previous token, and the rest is a token of its own."""
    if tokens and whitespace.startswith(" "):
        tokens[-1] = tokens[-1]._replace(spaces=True)
        whitespace = whitespace[1:]
    if whitespace:
        head = len(tokens) - 1 if tokens else 1
        tokens.append(_Token(whitespace, head, "dep", "SPACE", "_SP", "", whitespace))
