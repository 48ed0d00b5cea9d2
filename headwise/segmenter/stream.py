"""Convert a stream of passages to a stream of sentences, with any boundary finder."""

from collections.abc import Callable, Iterable, Iterator

from headwise.data.text import Passage
from headwise.segmenter.boundaries import Boundaries, build_sentences
from headwise.segmenter.characters import Characters
from headwise.system.reading import MAX_LINE_LENGTH
from headwise.trees.sentence import Sentence

Segmented = tuple[Passage, list[Sentence]]
PassageBatch = list[tuple[Passage, list[Sentence] | None]]  # None if it is not segmented yet
BoundaryFinder = Callable[[list[Characters]], list[Boundaries]]
BATCH_LENGTH = 50_000  # characters
SEGMENT_LENGTH = 20_000  # characters of a long paragraph that are segmented at once
LOOKAHEAD = 100  # characters that must follow a boundary for it to be final


def segment_passages(
    passages: Iterable[Passage], find_boundaries: BoundaryFinder, normalize: bool = False
) -> Iterator[Segmented]:
    """Yield passages with their sentences, which have no trees yet."""
    for batch in batch_passages(passages, find_boundaries, normalize):
        yield from segment_batch(batch, find_boundaries, normalize)


def batch_passages(
    passages: Iterable[Passage], find_boundaries: BoundaryFinder, normalize: bool
) -> Iterator[PassageBatch]:
    """Yield batches that do not depend on each other."""
    batch = []
    length = 0
    for passage, sentences in _split_long_paragraphs(passages, find_boundaries, normalize):
        batch.append((passage, sentences))
        length += len(passage.text)
        if length >= BATCH_LENGTH:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


def segment_batch(
    batch: PassageBatch, find_boundaries: BoundaryFinder, normalize: bool
) -> list[Segmented]:
    texts = [Characters.from_text(passage.text) for passage, known in batch if known is None]
    results = zip(texts, find_boundaries(texts), strict=True)
    segmented = []
    for passage, sentences in batch:
        if sentences is None:
            characters, boundaries = next(results)
            sentences = build_sentences(passage, characters, boundaries, normalize)
        segmented.append((passage, sentences))
    return segmented


def add_sentence_ids(sentences: Iterable[Sentence], ids: Iterator[int]) -> Iterator[Sentence]:
    """Insert `# sent_id` before each sentence's last comment, which is `# text`."""
    for sentence in sentences:
        sentence.comments.insert(-1, f"# sent_id = {next(ids)}")
        yield sentence


def _split_long_paragraphs(
    passages: Iterable[Passage], find_boundaries: BoundaryFinder, normalize: bool
) -> Iterator[tuple[Passage, list[Sentence] | None]]:
    """Segment the parts of a long paragraph here, since each starts where the previous ended."""
    remainder = None  # the unsegmented end of a paragraph that the next passage continues
    for passage in passages:
        if remainder:
            text = remainder.text + passage.text
            passage = remainder._replace(text=text, is_continued=passage.is_continued)
            remainder = None
        while len(passage.text) > SEGMENT_LENGTH and not passage.is_single_sentence:
            characters = Characters.from_text(passage.text)
            if len(characters.normalized) <= SEGMENT_LENGTH:
                break
            sentences = _segment_prefix(passage, characters, find_boundaries, normalize)
            length = sentences[-1].spans[-1][1] - passage.offset
            yield passage._replace(text=passage.text[:length]), sentences
            passage = passage.slice_from(length)
        if passage.is_continued and len(passage.text) < MAX_LINE_LENGTH:
            remainder = passage
        else:
            yield passage, None


def _segment_prefix(
    passage: Passage, characters: Characters, find_boundaries: BoundaryFinder, normalize: bool
) -> list[Sentence]:
    """Return the final sentences of the first SEGMENT_LENGTH characters.

    Characters exclude whitespace, so the result does not depend on line wrapping.
    """
    prefix = characters.select_span(slice(SEGMENT_LENGTH))
    (boundaries,) = find_boundaries([prefix])
    sentences = build_sentences(passage, prefix, boundaries, normalize)
    max_end = passage.offset + prefix.ends[-LOOKAHEAD]
    return [sentence for sentence in sentences if sentence.spans[-1][1] <= max_end] or sentences
