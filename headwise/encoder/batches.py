"""Convert sentences of words to padded batches of subword ids."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise.encoder.tokenizer import Ids, SubwordTokenizer
from headwise.system.device import copy_to_device, round_shape, scale_batch_limit
from headwise.system.errors import HeadwiseError
from headwise.trees.sentence import Sentence

IGNORE = -1  # in `heads`: unknown, the root or padding. In `word_of`: </s> or padding
MAX_SUBWORDS = 4000  # per sentence
MAX_PAIRS = 2**22  # bs * seqlen² per batch, unless it is a single sentence
MAX_BATCH_SUBWORDS = 2**14  # bs * seqlen
MAX_PADDING = 200  # subwords per batch; on a CPU, more would cost more time than a second batch


class Example(NamedTuple):
    sentence: Sentence
    ids: Ids  # <s>, which represents the root, then the words' subwords, then </s>
    word_of: list[int]  # each subword's word, where 0 is the root


class Batch(NamedTuple):
    sentences: list[Sentence]
    x: Tensor  # (bs, seqlen)
    attention_mask: Tensor  # (bs, seqlen)
    word_of: Tensor  # (bs, seqlen)
    heads: Tensor  # (bs, n), where n counts the root and the words
    lengths: list[int]  # including the root
    word_indices: Tensor  # (words,): each word's index into a flattened (bs, n) tensor
    gold_rows: Tensor | None = None  # (words,): each word's row in the training set's targets


def tokenize_sentences(sentences: list[Sentence], tokenizer: SubwordTokenizer) -> list[Example]:
    distinct_words = list({word for sentence in sentences for word in sentence.words})
    ids_by_word = dict(zip(distinct_words, tokenizer.encode_words(distinct_words), strict=True))
    examples = []
    for sentence in sentences:
        word_ids = _limit_subwords([ids_by_word[word] for word in sentence.words], sentence)
        ids = [tokenizer.special_ids.start]
        word_of = [0]
        for k, subword_ids in enumerate(word_ids, start=1):
            ids += subword_ids
            word_of += [k] * len(subword_ids)
        examples.append(Example(sentence, (*ids, tokenizer.special_ids.end), [*word_of, IGNORE]))
    return examples


def _limit_subwords(word_ids: list[list[int]], sentence: Sentence) -> list[list[int]]:
    """Enforce MAX_SUBWORDS. In a sentence of raw text, truncate the longest words to fit."""
    while sum(map(len, word_ids)) > MAX_SUBWORDS:
        if not sentence.spans:
            raise HeadwiseError(
                f"{sentence.source_location}: the sentence exceeds the limit of {MAX_SUBWORDS:,} "
                "subwords. Split it, or shorten its longest word."
            )
        max_length = max(map(len, word_ids)) // 2
        word_ids = [ids[:max_length] for ids in word_ids]
    return word_ids


def group_by_length(lengths: Sequence[int], max_size: int, device: torch.device) -> list[list[int]]:
    """Group the indices of similar lengths, because a random batch is mostly padding."""
    groups: list[list[int]] = []
    group: list[int] = []
    total_length = 0
    max_padding = scale_batch_limit(MAX_PADDING, device)
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        capacity = min(max_size, MAX_BATCH_SUBWORDS // lengths[i], MAX_PAIRS // lengths[i] ** 2)
        padding = len(group) * lengths[i] - total_length
        if not group or len(group) >= capacity or padding > max_padding:
            group = []
            groups.append(group)
            total_length = 0
        group.append(i)
        total_length += lengths[i]
    return groups


def shuffle_by_length(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Group the indices of similar lengths, with random groups in random order on each call."""
    noisy_lengths = torch.tensor(lengths, dtype=torch.float) + 2 * torch.rand(len(lengths))
    groups = noisy_lengths.argsort(stable=True).split(size)
    return [groups[i].tolist() for i in torch.randperm(len(groups)).tolist()]


def split_by_subwords(sequences: list[Ids], max_subwords: int) -> Iterator[list[Ids]]:
    """Yield consecutive chunks of at most `max_subwords` subwords, or of a single sequence."""
    chunk: list[Ids] = []
    subword_count = 0
    for ids in sequences:
        if chunk and subword_count + len(ids) > max_subwords:
            yield chunk
            chunk = []
            subword_count = 0
        chunk.append(ids)
        subword_count += len(ids)
    if chunk:
        yield chunk


def collate_examples(
    examples: list[Example], padding_id: int, dtype: torch.dtype, device: torch.device
) -> Batch:
    sentences = [example.sentence for example in examples]
    lengths = [len(sentence) + 1 for sentence in sentences]
    seqlen = round_shape(max(len(example.ids) for example in examples), dtype, device)
    n = round_shape(max(lengths), dtype, device)
    word_count = round_shape(sum(map(len, sentences)), dtype, device)
    if device.type != "cpu":  # padding is cheap there, so all shapes follow from that of x
        n = seqlen
        word_count = len(examples) * seqlen
    x, attention_mask = pad_ids([example.ids for example in examples], padding_id, device, seqlen)
    heads = [[IGNORE if head is None else head for head in (None, *s.heads)] for s in sentences]
    indices = np.concatenate([b * n + np.arange(1, length) for b, length in enumerate(lengths)])
    return Batch(
        sentences=sentences,
        x=x,
        attention_mask=attention_mask,
        word_of=pad_rows([example.word_of for example in examples], IGNORE, device, seqlen),
        heads=pad_rows(heads, IGNORE, device, n),
        lengths=lengths,
        word_indices=pad_rows([indices], 0, device, word_count)[0],
    )


def pad_ids(
    sequences: list[Ids], padding_id: int, device: torch.device, seqlen: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (bs, seqlen) ids and their attention mask."""
    ones = [np.ones(len(ids), np.int64) for ids in sequences]
    x = pad_rows(sequences, padding_id, device, seqlen)
    mask = pad_rows(ones, 0, device, seqlen)
    if device.type != "cpu" and not x.is_inference():
        x.pad_arguments = (sequences, mask)  # type: ignore[attr-defined]  # for unpad_ids
    return x, mask


def unpad_ids(x: Tensor, mask: Tensor) -> list[Ids]:
    """Invert `pad_ids`. Its own results, if unmodified, need no copy from the GPU."""
    sequences, original_mask = getattr(x, "pad_arguments", ([], None))
    if mask is original_mask and x._version == 0 and mask._version == 0:
        return sequences
    rows = zip(x.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
    return [tuple(ids[row_mask].tolist()) for ids, row_mask in rows]


def pad_rows(
    rows: Sequence[Sequence[int] | np.ndarray],
    value: int,
    device: torch.device,
    length: int | None = None,
) -> Tensor:
    """Pad with `value` to `length`, which defaults to that of the longest row."""
    padded = np.full((len(rows), length or max(map(len, rows))), value, dtype=np.int64)
    for i, row in enumerate(rows):
        padded[i, : len(row)] = row
    return copy_to_device(torch.from_numpy(padded), device)
