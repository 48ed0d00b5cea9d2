import shutil
import socket
from pathlib import Path

import pytest
import torch
from conftest import ROOT, build_tiny_xlmr, run_python
from transformers import AutoModel

from headwise import Config, Encoder, HeadwiseError, Sentence
from headwise.encoder.batches import tokenize_sentences
from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer

X = torch.tensor([[0, 581, 10269, 7, 5, 2], [0, 2673, 38, 2, 1, 1]])
MASK = (X != 1).long()


def list_cache_files():
    return [path for path in Path("cache").rglob("*") if path.is_file()]


def test_xlmr_layer_8_in_fp16():
    whole = AutoModel.from_pretrained(Config().encoder)
    expected = whole(X, MASK, output_hidden_states=True).hidden_states[8] * MASK[..., None]
    states = Encoder(Config(precision="fp32")).train()(X, MASK)
    torch.testing.assert_close(states, expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(states, states.half().float())


def test_zero_layers_give_embeddings(config):
    expected = build_tiny_xlmr().embeddings(X) * MASK[..., None]
    states = Encoder(config.copy_with(encoder_layers=0))(X, MASK)
    torch.testing.assert_close(states, expected, atol=2e-3, rtol=0)


def test_downloaded_encoder_needs_no_network(tiny_encoder):
    Encoder(Config())(X, MASK)  # with the fixture's tokenizer, all is downloaded now
    command = [ROOT / "main.py", "--treebank=sample", "--limit_train=3", "--limit_dev=3"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run_python(*command, "--epochs=1", HF_ENDPOINT=address)
        failed = run_python(*command, HF_ENDPOINT=address, HF_HUB_CACHE="empty")
    assert (result.returncode, result.stderr) == (0, "")
    assert failed.stderr.startswith("error: cannot load the encoder")
    assert "--encoder path" in failed.stderr


def test_cache_key(config):
    config.encoder = shutil.copytree(config.encoder, "encoder")

    def encode_with_cache(config, x=X):
        encoder = Encoder(config)
        encoder.feature_store.cache_features([tuple(x[0].tolist())], torch.device("cpu"))
        return encoder(x[:1], MASK[:1])

    results = [encode_with_cache(config), encode_with_cache(config, X + 1)]
    for changes in ({"encoder_layers": 1}, {"precision": "bf16"}):
        results.append(encode_with_cache(config.copy_with(**changes)))
    build_tiny_xlmr(seed=1).save_pretrained("encoder")
    results.append(encode_with_cache(config))
    assert len({states.sum().item() for states in results}) == 5
    assert len(list_cache_files()) == 5


@pytest.mark.parametrize("length", [64, 65, 96, 97, 200])
def test_long_sentence_windows(config, length):
    x = torch.tensor([[0, *range(100, 98 + length), 2]])
    states = Encoder(config)(x, torch.ones_like(x))[0]
    last_start = max(0, (length - 33) // 32 * 32)
    first = build_tiny_xlmr()(torch.cat([x[:, :63], x[:, -1:]], 1))[0][0]
    last = build_tiny_xlmr()(torch.cat([x[:, :1], x[:, last_start + 1 :]], 1))[0][0]
    torch.testing.assert_close(states[:48], first[:48], atol=2e-3, rtol=0)
    torch.testing.assert_close(states[last_start + 16 :], last[16:], atol=2e-3, rtol=0)
    assert states.std(dim=1).min() > 0.5  # no position is left out


def test_standardization_is_fitted_once(config):
    x = torch.randint(5, 999, (30, 12))
    encoder = Encoder(config)
    encoder.fit_standardization([tuple(ids) for ids in x.tolist()])
    encoder.fit_standardization([(0, 581, 2)])
    states = encoder(x, torch.ones_like(x)).flatten(0, 1)
    torch.testing.assert_close(states.mean(0), torch.zeros(16), atol=1e-3, rtol=0)
    torch.testing.assert_close(states.std(0), torch.full([16], 0.3), atol=1e-2, rtol=0)


def test_too_many_layers(config):
    config.encoder_layers = 3
    with pytest.raises(HeadwiseError, match="encoder_layers is 3, .* has 2"):
        Encoder(config)


def test_directory_without_model():
    with pytest.raises(HeadwiseError, match="cannot load the encoder"):
        Encoder(Config(encoder="."))


def test_directory_without_tokenizer():
    build_tiny_xlmr().save_pretrained("weights")
    with pytest.raises(HeadwiseError, match="tokenizer"):
        SubwordTokenizer(PretrainedCheckpoint("weights"))


@pytest.mark.parametrize(
    "name",
    [Config().encoder, "FacebookAI/roberta-base", "google-bert/bert-base-multilingual-cased"],
)
def test_int8_is_close_to_fp32(name, monkeypatch):
    pytest.importorskip("ctranslate2")
    config = Config(encoder=name, encoder_layers=2, precision="fp32")
    long_x = torch.tensor([[0, *range(1000, 1600), 2]])
    for x, mask in [(X, MASK), (long_x, torch.ones_like(long_x))]:
        expected = Encoder(config)(x, mask)[mask.bool()]
        states = Encoder(config.copy_with(precision="int8"))(x, mask)[mask.bool()]
        assert 0.95 < torch.cosine_similarity(states, expected).mean() < 0.99999
        # The second Encoder must use the cached conversion.
        monkeypatch.setattr("headwise.encoder.int8_engine._convert_weights", None)


def test_every_word_gets_ordinary_subwords(config):
    sentence = Sentence(["Unbelievably", "\u200b", "<pad>", "</s>", "New York", ","])
    tokenizer = SubwordTokenizer(PretrainedCheckpoint(config.encoder))
    (example,) = tokenize_sentences([sentence], tokenizer)
    assert list(dict.fromkeys(example.word_of)) == [0, 1, 2, 3, 4, 5, 6, -1]
    assert not {0, 1, 2} & set(example.ids[1:-1])
