"""Other encoders, and cutting an encoder into frozen and fine-tuned layers."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from conftest import SAMPLE, read_metrics, train_run
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding, AutoTokenizer

from headwise import Config, Encoder, HeadwiseError
from headwise.conllu import read_conllu
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.encoder.transformers_engine import T5_FAMILIES
from headwise.encoder.tuned import TUNABLE_FAMILIES

X = torch.tensor([[5, 58, 102, 7, 9, 2], [5, 26, 38, 2, 0, 0]])
MASK = (X != 0).long()


def save_tiny_model(family, layers=3, **options):
    """Save a random model of this family, and give its directory."""
    torch.manual_seed(0)
    options |= {"vocab_size": 300, "num_hidden_layers": layers, "num_attention_heads": 2}
    options |= {"hidden_size": 16, "intermediate_size": 32, "hidden_dim": 32, "d_ff": 32}
    if family == "deberta-v2":  # as in v3, and with the convolution of v2's largest models
        options |= {"relative_attention": True, "position_buckets": 8, "conv_kernel_size": 3}
        options |= {"pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
    shape = AutoConfig.for_model(family, initializer_range=0.3, **options)
    AutoModel.from_config(shape).save_pretrained(family)
    return family


@pytest.mark.parametrize("family", [*TUNABLE_FAMILIES, "albert", "mpnet"])
def test_split_model_equals_whole(family):
    directory = save_tiny_model(family)
    whole = (AutoModelForTextEncoding if family in T5_FAMILIES else AutoModel).from_pretrained(
        directory
    )
    expected = whole(X, MASK).last_hidden_state * MASK[..., None]
    for tuned in range(4 if family in TUNABLE_FAMILIES else 1):
        config = Config(
            encoder=directory, encoder_layers=3, finetune_layers=tuned, precision="fp32"
        )
        encoder = Encoder(config).eval()
        states = encoder(X, MASK)
        torch.testing.assert_close(states, expected, atol=1e-2, rtol=0)
        if tuned:
            states[..., 0].sum().backward()
            assert all(p.grad is not None for p in encoder.parameters())
            assert list(encoder.tuned) == [str(i) for i in range(3 - tuned, 3)]


@pytest.mark.parametrize(("depth", "layers"), [(1, 1), (6, 4), (12, 8), (24, 16)])
def test_default_layer_count(depth, layers):
    assert Encoder(Config(encoder=save_tiny_model("bert", depth))).layers == layers


@pytest.mark.parametrize("tuned", [1, 2])
def test_tuned_layers_with_long_sentence(config, tuned):
    x = torch.randint(5, 999, (2, 200), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(200) < torch.tensor([[200], [60]])).long()
    frozen = Encoder(config)(x, mask)
    config.finetune_layers = tuned
    encoder = Encoder(config).eval()
    states = encoder(x, mask)
    torch.testing.assert_close(states, frozen, atol=2e-2, rtol=0)
    torch.testing.assert_close(states[1, :60], encoder(x[1:, :60], mask[1:, :60])[0])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("t5", {"precision": "fp16"}, "T5 overflows"),
        ("mt5", {"precision": "fp16"}, "T5 overflows"),
        ("bert", {"finetune_layers": 3}, "finetune_layers is 3, but encoder_layers is 2"),
        ("mpnet", {"finetune_layers": 1}, "must be 0 for mpnet"),
    ],
)
def test_unsupported_settings(family, settings, message):
    with pytest.raises(HeadwiseError, match=message):
        Encoder(Config(encoder=save_tiny_model(family), **settings))


def test_t5_states_beyond_fp16():
    model = AutoModel.from_pretrained(save_tiny_model("t5"))
    model.shared.weight.data *= 1e5
    model.save_pretrained("loud")
    assert Encoder(Config(encoder="loud", finetune_layers=1))(X, MASK).isfinite().all()


REAL_ENCODERS = [
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-multilingual-cased",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
    "answerdotai/ModernBERT-base",
]


@pytest.mark.parametrize("name", REAL_ENCODERS)
def test_words_tokenize_as_running_text(name):
    pretrained = PretrainedCheckpoint(name)
    words = ["She", "saw", "Unbelievably", "loud", "parrots", "naïvely"]
    actual = [i for ids in SubwordTokenizer(pretrained).encode_words(words) for i in ids]
    tokenizer = AutoTokenizer.from_pretrained(pretrained.directory)
    assert actual == tokenizer(" " + " ".join(words), add_special_tokens=False).input_ids


@pytest.mark.parametrize("name", REAL_ENCODERS)
def test_real_encoder_learns(name):
    settings = {"epochs": 3, "batchsize": 4, "limit_train": 100, "limit_dev": 30, "mlp_dim": 128}
    directory = train_run(Config(encoder=name, treebank="sample", **settings))
    assert read_metrics(directory)[-1]["uas"] > 0.6


def test_cased_bert_without_tokenizer_config():
    pretrained = PretrainedCheckpoint("google-bert/bert-base-multilingual-cased")
    expected = SubwordTokenizer(pretrained).encode_words(["Müller"])
    Path("partial").mkdir()
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(pretrained.directory / name, "partial")
    assert SubwordTokenizer(PretrainedCheckpoint("partial")).encode_words(["Müller"]) == expected


def test_relative_positions_are_rejected():
    directory = save_tiny_model("bert", position_embedding_type="relative_key")
    with pytest.raises(HeadwiseError, match="position_embedding_type=relative_key"):
        Encoder(Config(encoder=directory))


def test_int8_rejects_roberta_with_padding_id_0():
    directory = save_tiny_model("roberta", pad_token_id=0)
    with pytest.raises(HeadwiseError, match="int8 .* pad_token_id=0"):
        Encoder(Config(encoder=directory, precision="int8"))


@pytest.mark.parametrize("length", [510, 511, 512])
@pytest.mark.parametrize("finetune_layers", [0, 1])
def test_roberta_with_512_positions(length, finetune_layers):
    directory = save_tiny_model("roberta", max_position_embeddings=512)
    x = torch.full((1, length), 7)
    states = Encoder(Config(encoder=directory, finetune_layers=finetune_layers))(x, x > 0)
    assert states.shape == (1, length, 16)


def test_deberta_with_sentencepiece_only(config):
    config = config.copy_with(encoder=save_tiny_model("deberta-v2"), finetune_layers=1)
    sentences = read_conllu(SAMPLE / "en_sample-ud-train.conllu")
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(sentence.words) for sentence in sentences),
        model_writer=model_file,
        vocab_size=290,
        minloglevel=2,
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    Path(config.encoder, "spm.model").write_bytes(model_file.getvalue())
    rows = read_metrics(train_run(config))
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_tuned_layer_dropout(config):
    encoder = Encoder(config.copy_with(finetune_layers=1))
    assert torch.equal(encoder.eval()(X, MASK), encoder(X, MASK))
    assert not torch.equal(encoder.train()(X, MASK), encoder(X, MASK))


@pytest.mark.parametrize("family", ["bert", "distilbert", "t5"])
@pytest.mark.parametrize("tuned", [0, 2])
def test_renamed_weights_are_rejected(family, tuned):
    path = Path(save_tiny_model(family), "model.safetensors")
    save_file({f"wrapper.{name}": tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(HeadwiseError, match=r"is missing \d+ weights"):
        Encoder(Config(encoder=family, finetune_layers=tuned))(X, MASK)


@pytest.mark.parametrize("family", ["bert", "distilbert"])
@pytest.mark.parametrize("layout", ["sharded", "bin", "remote kernel"])
def test_checkpoint_layouts(family, layout, monkeypatch):
    model = AutoModel.from_pretrained(save_tiny_model(family))
    expected = Encoder(Config(encoder=family))(X, MASK)
    if layout == "bin":
        model.config.save_pretrained("copy")
        torch.save(model.state_dict(), "copy/pytorch_model.bin")
    else:
        model.save_pretrained("copy", max_shard_size="10KB")
    if layout == "remote kernel":
        settings = json.loads(Path("copy/config.json").read_text())
        settings["attn_implementation"] = "kernels-community/flash-attn"
        Path("copy/config.json").write_text(json.dumps(settings))

    monkeypatch.setattr("socket.socket.connect", None)
    assert torch.equal(Encoder(Config(encoder="copy"))(X, MASK), expected)
    assert PretrainedCheckpoint("copy").checksum == PretrainedCheckpoint(family).checksum
