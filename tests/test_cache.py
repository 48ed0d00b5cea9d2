import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import build_tiny_xlmr, record_encoded_batches, train_run

from headwise import Encoder, HeadwiseError

X = torch.randint(5, 999, (60, 50), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(X)
IDS = [tuple(row) for row in X.tolist()]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def limit_files_to_ten_sequences(monkeypatch):
    monkeypatch.setattr("headwise.encoder.feature_store.SUBWORDS_PER_FILE", 500)


@pytest.fixture
def encoded_batches(monkeypatch):
    """The batches that have gone through the frozen layers."""
    return record_encoded_batches(monkeypatch)


def list_cache_files():
    return sorted(Path("cache").glob("features/*/*"))


def cache_features(config, sequences):
    Encoder(config).feature_store.cache_features(sequences, CPU)


def get_cached_indices(config):
    return sorted(map(IDS.index, Encoder(config).feature_store.cache.read_features(IDS)))


def test_cached_features_are_not_recomputed(config, encoded_batches):
    cache_features(config, IDS)
    encoded_batches.clear()
    Encoder(config)(X, MASK)
    assert not encoded_batches
    assert len(list_cache_files()) == 6


def test_cached_features_equal_computed_ones(config):
    expected = Encoder(config)(X, MASK)
    assert not list_cache_files()
    cache_features(config, IDS)
    torch.testing.assert_close(Encoder(config)(X, MASK), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b[:32], lambda b: b"", lambda b: bytes(len(b)), lambda b: b[:-9] + b"?" + b[-8:]],
    ids=["truncated", "empty", "zeroed", "one byte"],
)
def test_corrupt_file_is_recomputed(config, corrupt):
    cache_features(config, IDS)
    expected = Encoder(config)(X, MASK)
    for path in list_cache_files():
        path.write_bytes(corrupt(path.read_bytes()))
    assert torch.equal(Encoder(config)(X, MASK), expected)
    cache_features(config, IDS)
    assert get_cached_indices(config) == list(range(60))


@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_unwritable_cache(config, capsys, monkeypatch, fault):
    expected = Encoder(config)(X, MASK)
    write_bytes = Path.write_bytes

    def write_partially(path, data):
        write_bytes(path, data[:9])
        raise OSError("No space left on device")

    if fault == "full":
        monkeypatch.setattr(Path, "write_bytes", write_partially)
    else:
        Path("cache").touch()  # unlike a permission, this also stops the root user
    cache_features(config, IDS)
    assert torch.equal(Encoder(config)(X, MASK), expected)
    assert not list_cache_files()
    assert capsys.readouterr().out.count("HEADWISE_CACHE") == 1


def test_resumed_encoding_has_same_batches(config, encoded_batches):
    cache_features(config, IDS)
    expected = list(encoded_batches)
    shutil.rmtree("cache")
    encoded_batches.clear()
    cache_features(config, IDS[:20])
    cache_features(config, IDS)
    assert encoded_batches == expected


def test_concurrent_writes(config):
    with ThreadPoolExecutor() as pool:
        list(pool.map(cache_features, [config, config], [IDS[:45], IDS[15:]]))
    assert get_cached_indices(config) == list(range(60))


def test_eviction_is_least_recently_used(config, monkeypatch):
    unrelated_file = Path("cache/features/mine/notes.txt")
    unrelated_file.parent.mkdir(parents=True)
    unrelated_file.write_text("not written by the cache")
    os.utime(unrelated_file, (0, 0))
    for index in range(4):
        old_files = set(list_cache_files())
        cache_features(config, IDS[10 * index : 10 * index + 10])
        (new_file,) = set(list_cache_files()) - old_files
        os.utime(new_file, (1 + index, 1 + index))
    monkeypatch.setenv("HEADWISE_CACHE_GB", f"{4.5 * new_file.stat().st_size / 1e9:.9f}")
    cache_features(config, IDS[:5] + IDS[40:50])
    assert get_cached_indices(config) == [*range(10), *range(20, 50)]
    assert unrelated_file.exists()


def test_size_limit(config, monkeypatch, capsys):
    monkeypatch.setenv("HEADWISE_CACHE_GB", "0.00004")
    cache_features(config, IDS)
    assert get_cached_indices(config) == list(range(20))
    assert "HEADWISE_CACHE_GB" in capsys.readouterr().out


def test_invalid_size_limit(config, monkeypatch):
    monkeypatch.setenv("HEADWISE_CACHE_GB", "5 GB")
    with pytest.raises(HeadwiseError, match="HEADWISE_CACHE_GB must be a number"):
        Encoder(config)


@pytest.mark.parametrize(("spare_bytes", "expected_count"), [(-1, 0), (0, 60)])
def test_preload_memory_budget(config, monkeypatch, spare_bytes, expected_count):
    memory_budget = X.numel() * 16 * 2 + spare_bytes
    monkeypatch.setattr("headwise.encoder.feature_store.CPU_MEMORY_BUDGET", memory_budget)
    store = Encoder(config).feature_store
    store.preload_features(IDS, CPU)
    assert len(store.preloaded) == expected_count


def test_altered_ids_are_not_cached(config):
    Path("dropper.py").write_text(
        "import torch, simplemodel\n"
        "class Dropper(simplemodel.MlpParsingModel):\n"
        "    def forward(self, x, mask):\n"
        "        if self.training:\n"
        "            x[torch.rand(x.shape) < 0.2] = 3\n"
        "        return super().forward(x, mask)\n"
    )
    train_run(config)
    before = list_cache_files()
    train_run(config.copy_with(architecture="dropper.py:Dropper"))
    assert list_cache_files() == before


def test_directories_named_like_hub_snapshots(config):
    paths = [shutil.copytree(config.encoder, f"{name}/snapshots/best") for name in "ab"]
    build_tiny_xlmr(seed=1).save_pretrained(paths[1])
    first, second = (config.copy_with(encoder=path) for path in paths)
    cache_features(first, IDS)
    assert get_cached_indices(second) == []
    assert Encoder(first).pretrained.revision != Encoder(second).pretrained.revision
