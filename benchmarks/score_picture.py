"""Draw the score matrices of docs/one-sentence.md.

python -m benchmarks.score_picture runs/cpu docs/scores.png
"""

import sys
from itertools import pairwise

import torch
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from headwise import Parser, Sentence

WORDS = ["She", "photographed", "the", "comets", "."]


@torch.no_grad()
def main(run: str, output_path: str) -> None:
    model = Parser.load(run, cuda_device="cpu").models[0]
    batch = model.batch(model.examples([Sentence(WORDS)]))
    subwords = [model.tokenizer.backend.id_to_token(i) for i in batch.x[0].tolist()]
    word_of = batch.word_of[0].tolist()
    print(*zip(subwords, word_of, strict=True))
    S = model.scorer(batch.x, batch.attention_mask)[0]
    edges = model(batch).edges[0]
    edges[:, 0] = torch.nan  # the root has no head
    names = ["root", *WORDS]

    figure = Figure(figsize=(11.5, 4.2), layout="constrained")
    all_axes = figure.subplots(1, 3)
    panels = [("S", S, subwords), ("P S Pᵀ", edges, names), ("softmax", edges.softmax(0), names)]
    for axes, (title, matrix, labels) in zip(all_axes, panels, strict=True):
        axes.imshow(matrix, cmap="Blues", norm=PowerNorm(2))
        axes.set(title=title, xlabel="dependent", ylabel="head")
        axes.set_xticks(range(len(labels)), labels, rotation=90)
        axes.set_yticks(range(len(labels)), labels)
    for i, (word, next_word) in enumerate(pairwise(word_of)):
        if word != next_word:
            all_axes[0].axhline(i + 0.5, color="black", linewidth=0.8)
            all_axes[0].axvline(i + 0.5, color="black", linewidth=0.8)
    for head, word in edges.isfinite().nonzero().tolist():
        color = "white" if head == edges[:, word].argmax() else "black"
        style = {"ha": "center", "va": "center", "color": color}
        all_axes[1].text(word, head, f"{edges[head, word]:.0f}", **style)
        all_axes[2].text(word, head, f"{edges[:, word].softmax(0)[head]:.2f}", **style)
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
