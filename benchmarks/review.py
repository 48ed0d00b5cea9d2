"""Plant wrong heads in a treebank, and count how many `headwise review` lists early.

python -m benchmarks.review multilingual path/to/en_ewt-ud-dev.conllu
"""

import random
import sys

from headwise import Parser, Sentence
from headwise.conllu import read_conllu
from headwise.review import rank_items, review_sentences

SENTENCE_COUNT = 200
ERROR_COUNT = 30
ITEM_COUNT = 90
SEEDS = range(3)


def plant_wrong_head(tree: Sentence, rng: random.Random) -> int | None:
    """Reattach a random word so that the result is still a tree. Return its id, if one can be."""
    moves = []
    for word in tree:
        excluded = {word.head, *(descendant.id for descendant in tree.get_subtree(word))}
        moves += [(word.id, head.id) for head in tree if head.id not in excluded]
    if not moves:
        return None
    word_id, head = rng.choice(moves)
    tree.heads[word_id - 1] = head
    return word_id


def main(run: str, path: str) -> None:
    parser = Parser.load(run)
    for seed in SEEDS:
        rng = random.Random(seed)
        trees = rng.sample(read_conllu(path), SENTENCE_COUNT)
        planted = set()
        for tree in trees:
            if len(planted) < ERROR_COUNT and (word_id := plant_wrong_head(tree, rng)):
                planted.add((tree.get_comment("sent_id"), word_id))
        items = [item for _, item in rank_items(review_sentences(parser, trees))[:ITEM_COUNT]]
        found = planted & {(item.sent_id, item.id) for item in items if item.column == "heads"}
        print(f"seed {seed}: {len(found)} of {len(planted)} among the first {ITEM_COUNT} items")


if __name__ == "__main__":
    main(*sys.argv[1:])
