"""The classes of the column heads, and which of them occur together in the training set."""

from collections import Counter, defaultdict
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from headwise.model import lemmas
from headwise.model.lemmas import EditTree, Orthography
from headwise.trees.relations import UNKNOWN
from headwise.trees.sentence import COLUMNS, UNDETERMINED_LANGUAGE, Sentence

DEPENDENT_TASKS = ("xpos", "feats", "lemmas")  # whose classes depend on the word's UPOS
MAX_PARTS = 6000  # per task; rarer ones are not scored
SPELLING_BUCKETS = 2**14
LARGE_SPELLING_BUCKETS = 2**16
LARGE_FORM_COUNT = 100_000  # distinct forms; with more, most suffixes would share a bucket


class LabelVocabulary(BaseModel):
    """A FEATS class is a whole bundle, and a lemma class is an edit tree.

    A context is a language, a UPOS and an XPOS, joined by tabs, with _ for any.
    """

    version: Literal[1, 2] = 1  # 1 has only the next three fields, and is for LegacyColumnHeads
    width: Annotated[int, Field(ge=1, le=100_000)]  # of the input states
    classes: dict[str, list[str]]
    lexicon: dict[str, str]  # from a context and a form to its lemmas, most frequent first
    languages: dict[str, Orthography] = {}
    parts: dict[str, list[str]] = {}  # the outputs of each dependent task's classifier
    contexts: dict[str, dict[str, str]] = {}  # per task and context, space-separated class indices
    spelling_buckets: Annotated[int, Field(ge=1, le=2**20)] = SPELLING_BUCKETS

    @classmethod
    def from_trees(cls, trees: list[Sentence], tasks: list, width: int) -> Self:
        """A task whose column is absent from `trees` is omitted."""
        vocabulary = cls(version=2, width=width, classes={}, lexicon={})
        if len({form for tree in trees for form in tree.words}) > LARGE_FORM_COUNT:
            vocabulary.spelling_buckets = LARGE_SPELLING_BUCKETS
        lemmas_by_language: dict[str, list[str]] = defaultdict(list)
        for tree in trees:
            lemmas_by_language[tree.language or UNDETERMINED_LANGUAGE] += tree.lemmas
        for language in sorted(lemmas_by_language):
            vocabulary.languages[language] = Orthography.from_lemmas(lemmas_by_language[language])
        for task in COLUMNS:  # in this order, because a context has the earlier tasks
            if task in tasks and any(tree.has_column(task) for tree in trees):
                vocabulary._add_task(task, trees)
        return vocabulary

    def is_compatible(self, other: Self, task: str) -> bool:
        """Whether the two give each word the same candidates for `task`."""
        if task not in DEPENDENT_TASKS or self is other:
            return self.classes.get(task) == other.classes.get(task)
        fields = [(v.version, v.classes.get(task), v.contexts.get(task)) for v in (self, other)]
        return fields[0] == fields[1]

    def resolve_language(self, sentence: Sentence) -> str | None:
        """Return the sentence's key in `languages`, or None if it is in another language."""
        if len(self.languages) == 1:
            return next(iter(self.languages))
        return sentence.language if sentence.language in self.languages else None

    def get_context_tags(self, task: str, sentence: Sentence) -> tuple[list[str], list[str]]:
        """Return the UPOS and XPOS columns, as far as they precede `task`."""
        unknown = [UNKNOWN] * len(sentence)
        tags = sentence.tags if task in DEPENDENT_TASKS and "upos" in self.classes else unknown
        xpos = sentence.xpos if task == "feats" and "xpos" in self.classes else unknown
        return tags, xpos

    def get_contexts(self, task: str, sentence: Sentence) -> list[str]:
        language = self.resolve_language(sentence)
        pairs = zip(*self.get_context_tags(task, sentence), strict=True)
        return [f"{language}\t{tag}\t{xpos}" for tag, xpos in pairs]

    def list_lexicon_keys(self, context: str, form: str) -> tuple[str, ...]:
        """Return the form's own key, and then its key in lower case, except for a name."""
        orthography = self.languages[context.partition("\t")[0]]
        lower = form if "PROPN" in context else orthography.apply_casing(form, "lower")
        forms = [form] if lower == form else [form, lower]
        return tuple(f"{context}\t{orthography.normalize_word(item)}" for item in forms)

    def get_gold_values(self, task: str, sentence: Sentence) -> list[str | None]:
        if task != "lemmas":
            return sentence.get_known_values(task)
        orthography = self.languages[self.resolve_language(sentence) or ""]
        values = lemmas.get_regular_lemmas(sentence)
        return [value and orthography.normalize_word(value) for value in values]

    def _add_task(self, task: str, trees: list[Sentence]) -> None:
        counts: Counter[tuple[str, str, str]] = Counter()
        for tree in trees:
            contexts = self.get_contexts(task, tree)
            words = zip(contexts, tree.words, self.get_gold_values(task, tree), strict=True)
            counts.update((context, form, value) for context, form, value in words if value)
        if task == "lemmas":
            class_counts = self._add_lemmas(counts)
        else:
            class_counts = Counter((context, value) for context, _, value in counts)

        names = sorted({name for _, name in class_counts})
        if task == "labels" and [name.lower() for name in names] == ["root"]:
            names.append("dep")  # the other words need a label
        if task == "lemmas":
            names = list(dict.fromkeys([*map(str, lemmas.COPY_TREES), *names]))
        self.classes[task] = names

        index_by_name = {name: i for i, name in enumerate(names)}
        indices_by_context = defaultdict(list)
        for context, name in sorted(class_counts):
            indices_by_context[context].append(str(index_by_name[name]))
        self.contexts[task] = {key: " ".join(value) for key, value in indices_by_context.items()}
        if task in DEPENDENT_TASKS:
            part_counts: Counter[str] = Counter()
            for (_, name), count in class_counts.items():
                part_counts.update(dict.fromkeys(split_class(task, name), count))
            self.parts[task] = [part for part, _ in part_counts.most_common(MAX_PARTS)] or [UNKNOWN]

    def _add_lemmas(self, counts: Counter[tuple[str, str, str]]) -> Counter[tuple[str, str]]:
        """Fill the lexicon. Return the counts of the trees that several distinct words follow."""
        lexicon: dict[str, list[str]] = defaultdict(list)
        tree_counts: Counter[tuple[str, str]] = Counter()
        forms_by_tree = defaultdict(set)
        # In a tie the form itself comes first, since the other lemma is often an annotation error.
        for context, form, lemma in sorted(counts, key=lambda k: (-counts[k], k[1] != k[2])):
            key = self.list_lexicon_keys(context, form)[0]
            if lemma not in lexicon[key]:
                lexicon[key].append(lemma)
            orthography = self.languages[context.partition("\t")[0]]
            tree = str(lemmas.find_edit_tree(form, lemma, orthography))
            tree_counts[context, tree] += 1
            forms_by_tree[tree].add(form.lower())
        self.lexicon = {key: "\t".join(values) for key, values in lexicon.items()}
        return Counter({k: n for k, n in tree_counts.items() if len(forms_by_tree[k[1]]) > 1})


def split_class(task: str, name: str) -> list[str]:
    """Return the parts whose scores sum to the score of this class."""
    if task == "feats":
        return name.split("|")
    if task == "lemmas":
        return EditTree(*name.split("\t")).parts
    return [name]
