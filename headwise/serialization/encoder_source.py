"""Identify the pretrained encoder that a model was trained on, and locate it again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from headwise.encoder.pretrained import PretrainedCheckpoint
from headwise.encoder.tokenizer import SubwordTokenizer
from headwise.serialization.migrations import matches_legacy_revision
from headwise.system.errors import HeadwiseError


class EncoderSource(BaseModel):
    name: str  # a Hub id, or an absolute path
    revision: str | None
    checksum: str | None = None  # of the weights
    probe: list[list[int]] | None = None  # the tokenizer's ids for a few words

    @classmethod
    def from_pretrained(cls, pretrained: PretrainedCheckpoint) -> Self:
        return cls(
            name=pretrained.absolute_name,
            revision=pretrained.revision,
            checksum=pretrained.checksum,
            probe=SubwordTokenizer(pretrained).encode_probe(),
        )

    def locate_encoder(
        self, configured_name: str, candidates: Sequence[PretrainedCheckpoint]
    ) -> PretrainedCheckpoint:
        """Search the user's `candidates` first, and then the original location."""
        for candidate in candidates:
            if self.matches(candidate):
                return candidate
        pretrained = self._open_original(configured_name)
        if not self.matches(pretrained):
            raise HeadwiseError(
                f"the encoder {pretrained.name} has changed since the run was trained on it. "
                "Pass a directory with the original: --encoder DIRECTORY."
            )
        return pretrained

    def matches(self, pretrained: PretrainedCheckpoint) -> bool:
        if self.revision in (None, pretrained.revision):
            return True
        if self.checksum:
            probe = SubwordTokenizer(pretrained).encode_probe()
            return self.checksum == pretrained.checksum and self.probe == probe
        if matches_legacy_revision(pretrained.directory, str(self.revision)):
            return True
        if Path(self.name).is_absolute():
            return False
        return self.from_pretrained(self._open_original(self.name)).matches(pretrained)

    def _open_original(self, configured_name: str) -> PretrainedCheckpoint:
        if not Path(self.name).is_absolute():  # pin the revision, since the Hub's main can change
            suffix = f"@{self.revision}" if self.revision else ""
            return PretrainedCheckpoint(self.name + suffix)
        for name in (self.name, configured_name):  # a relative path moves with its project
            if Path(name).expanduser().is_dir():
                return PretrainedCheckpoint(name)
        raise HeadwiseError(
            f"the run's encoder directory {self.name} does not exist. "
            "Pass its new location: --encoder DIRECTORY."
        )
