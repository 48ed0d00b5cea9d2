"""Download a UD treebank from the Hugging Face Hub, and cache it as CoNLL-U files."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi

from headwise.system.errors import HeadwiseError, suggest_match, summarize_error
from headwise.system.files import get_cache_directory, translate_write_errors, update_directory
from headwise.system.rate_limits import retry_when_rate_limited
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import Row, Sentence

logger = logging.getLogger(__name__)

REPOSITORY = "universal-dependencies/universal_dependencies"
RELEASE = "2.18"
TEXT_MARKER = "has-text"  # this file marks a download that has the text, multiword tokens and MISC
FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def fetch_treebank(name: str, with_text: bool) -> tuple[Path, str]:
    """Return the treebank's directory and a description. Only the first call uses the network."""
    directory = get_cache_directory() / "treebanks" / RELEASE / name
    marker = directory / (TEXT_MARKER if with_text else "commit")
    if not marker.exists():
        commit, splits = _download_dataset(name)
        files = {f"{split}.conllu": _format_split(rows).encode() for split, rows in splits.items()}
        files |= {"commit": commit.encode(), TEXT_MARKER: b""}
        with translate_write_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_suffix(".lock")):
                if not marker.exists():  # another process may have written it meanwhile
                    update_directory(directory, files)
    return directory, f"{name}, UD {RELEASE}, commit {(directory / 'commit').read_text()}"


def _download_dataset(name: str) -> tuple[str, Any]:
    """Return the commit that RELEASE resolves to, and the DatasetDict."""
    import datasets  # slow to import, and not needed once the treebank is cached

    bars_were_disabled = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        # Without a network, this fails within seconds, whereas load_dataset retries.
        get_info = partial(HfApi().dataset_info, REPOSITORY, revision=RELEASE, timeout=5)
        info = retry_when_rate_limited(get_info)
        names = [config["config_name"] for config in getattr(info.card_data, "configs", [])]
        if names and name not in names:
            raise HeadwiseError(
                f"treebank {name!r} is neither a directory nor in UD {RELEASE}."
                + suggest_match(name, names)
            )
        logger.info(f"Downloading {name} from the Hugging Face Hub.")
        load_dataset = partial(datasets.load_dataset, REPOSITORY, name, revision=info.sha)
        return str(info.sha), retry_when_rate_limited(load_dataset)
    except HeadwiseError:
        raise
    except Exception as error:  # the HTTP library and its exceptions differ between versions
        raise HeadwiseError(
            f"cannot download {name} from the Hugging Face Hub ({summarize_error(error)}).\n"
            "To work offline, pass a local UD directory (--treebank path/to/UD_English-EWT) "
            "or the built-in sample (--treebank sample)."
        ) from None
    finally:
        if not bars_were_disabled:
            datasets.enable_progress_bars()


def _format_split(rows: Any) -> str:
    tag_names = getattr(rows.features["upos"].feature, "names", None)
    sentences = []
    for row in rows.to_list():
        if tag_names:  # some revisions store UPOS as a ClassLabel
            row["upos"] = [tag_names[i] for i in row["upos"]]
        sentences.append(_convert_sentence(row))
    return "".join(f"{sentence}\n" for sentence in sentences)


def _convert_sentence(row: dict[str, Any]) -> Sentence:
    """The dataset has null for _, and placeholders in the comments for sent_id and text."""

    def get_column(name: str) -> list[str]:
        return [_format_value(value) for value in row[name]]

    placeholders = {
        "__SENT_ID__": f"sent_id = {row['sent_id']}",
        "__TEXT__": f"text = {row['text']}",
    }
    return Sentence(
        words=get_column("tokens"),
        heads=[None if head == UNKNOWN else int(head) for head in get_column("head")],
        labels=get_column("deprel"),
        tags=get_column("upos"),
        lemmas=get_column("lemmas"),
        xpos=get_column("xpos"),
        feats=row["feats"],
        deps=get_column("deps"),
        misc=get_column("misc"),
        comments=[f"# {placeholders.get(comment, comment)}" for comment in row["comments"]],
        multiword_tokens=[_convert_row(token) for token in row["mwt"]],
        empty_nodes=[_convert_row(node | {"head": None}) for node in row["empty_nodes"]],
    )


def _convert_row(fields: dict[str, Any]) -> Row:
    return [_format_value(fields.get(name)) for name in FIELDS]


def _format_value(value: Any) -> str:
    return UNKNOWN if value is None else str(value)
