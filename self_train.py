"""Learn from few trees and many unlabelled sentences, after PET (Schick and Schütze, 2021).

headwise self-train sentences.txt --treebank path/to/few-trees --config configs/few.yml
"""

from pathlib import Path

from headwise import Config, Parser, Sentence
from headwise.conllu import read_conllu, write_conllu
from headwise.serialization.lookup import read_models
from headwise.system.errors import RunFailed
from headwise.system.reading import read_text
from headwise.training.add_segmenter import add_segmenter
from headwise.training.self_training import (
    SENTENCES_FILE,
    TEXT_FILE,
    open_self_training_directory,
    read_gold,
    remove_gold_sentences,
)
from headwise.training.tracking import track_group
from train_ensemble import train_or_resume


def self_train(config: Config, unlabelled: str | Path | None) -> Path:
    """Label the file `unlabelled` with an ensemble, train a student on that, and return its run."""
    with (
        open_self_training_directory(config, unlabelled) as directory,
        track_group(config, directory, "self-train") as tracker,
    ):
        gold = str(directory / "gold")  # already limited and split
        needs_segmenter = "segmentation" in config.tasks
        tasks = [task for task in config.tasks if task != "segmentation"]
        config = config.copy_with(treebank=[gold], dev_treebank=None, tasks=tasks)
        config = config.copy_with(limit_train=None, limit_per_treebank=None)
        seeds = range(config.seed * config.teachers, (config.seed + 1) * config.teachers)

        for generation in range(1, config.generations + 1):
            labelled_path = directory / f"model-labelled-{generation}.conllu"
            if not labelled_path.exists():  # it may exist after a resume
                teachers = []
                for seed in seeds:
                    run = directory / f"teacher-{generation}-{seed}"
                    teachers.append(train_or_resume(config.copy_with(seed=seed), run))
                if not (directory / SENTENCES_FILE).exists():
                    segment_text(directory, teachers[0], config)
                write_conllu(labelled_path, label_sentences(directory, teachers, config))
            treebanks = [gold, str(labelled_path)]
            config = config.copy_with(treebank=treebanks, epochs=config.student_epochs)

        student = train_or_resume(config, directory / "student")
        if needs_segmenter:
            ensure_segmenter(student, gold, config)
        tracker.log_values(load_parser([student], config).evaluate(read_gold(directory).dev))
    return student


def label_sentences(directory: Path, teachers: list[Path], config: Config) -> list[Sentence]:
    """Return the teachers' trees, without the values that are below `config.min_confidence`."""
    sentences = read_conllu(directory / SENTENCES_FILE)
    parser = load_parser(teachers, config)
    for model in parser.models:  # the student needs the same features
        for store in model.feature_stores:
            store.cache_features([e.ids for e in model.examples(sentences)], model.device)
    trees = list(parser.predict_trees(sentences, config.min_confidence, calibrate=False))
    if not any(tree.has_heads() for tree in trees):
        raise RunFailed(
            f"the teachers predict no head with min_confidence={config.min_confidence}. "
            "Resume with a lower value, such as --min_confidence 0.3.",
            directory,
        )
    return trees


def segment_text(directory: Path, teacher: Path, config: Config) -> None:
    """Split each line of the text into sentences and words."""
    ensure_segmenter(teacher, str(directory / "gold"), config)
    lines = read_text(directory / TEXT_FILE).splitlines()
    documents = load_parser([teacher], config).segment_texts(lines)
    sentences = [sentence for document in documents for sentence in document]
    sentences = remove_gold_sentences(sentences, read_gold(directory), directory / TEXT_FILE)
    write_conllu(directory / SENTENCES_FILE, sentences)


def ensure_segmenter(run: Path, gold: str, config: Config) -> None:
    """Train it on the gold trees alone, since the model-labelled ones have no spacing."""
    settings = read_models(run)[0].metadata.segmenter
    if not settings or settings.is_inherited:
        overrides = Config(treebank=gold, cuda_device=config.cuda_device)
        add_segmenter(run, overrides, encoders=[], replace=False)


def load_parser(runs: list[Path], config: Config) -> Parser:
    return Parser.load(*runs, cuda_device=config.cuda_device, trust_code=True)
