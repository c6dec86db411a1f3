"""Data sets of the Hugging Face Hub, or folders laid out like one, through `datasets`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workers.data.records import Record
from workers.data.settings import Source
from workers.stage.errors import StageError

TIMEOUT_SECONDS = 8
ALTERNATIVES = (
    "Ways out: use local files (task.train=train.jsonl task.test=test.jsonl), try the config on generated data "
    "(budget=rehearsal), or run +sweep=quickstart, which makes its own data."
)


class HubDataset:
    def __init__(self, source: Source, split: str) -> None:
        self.id = str(source.hub)
        self.split = source.split or source.role_in(split)
        self.revision: str | None = None
        """The commit that was read. None for a folder, or for a cached copy while the Hub is out of reach."""
        unreachable = None
        if not Path(self.id).is_dir():
            try:
                self.revision = _commit(self.id, source.revision)
            except Exception as error:  # the client raises its own errors and those of its HTTP library
                unreachable = _first_line(error)
        try:
            self._data = self._load(source, offline=unreachable is not None)
        except Exception as error:
            cause = unreachable or _first_line(error)
            raise StageError(f"cannot get the data set {self.id}: {cause}\n{ALTERNATIVES}") from None
        if unreachable:
            print(f"{self.id}: reading the copy in the local cache, because the Hub did not answer ({unreachable})")

    def records(self) -> Iterator[Record]:
        import datasets

        features = self._data.features or {}
        labels = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        try:
            for number, row in enumerate(self._data, 1):
                for name, names in labels.items():
                    row[name] = None if row[name] is None or row[name] < 0 else names[row[name]]
                yield Record(f"{self.id} ({self.split}), row {number}", row)
        except Exception as error:
            raise StageError(f"cannot read the data set {self.id}: {_first_line(error)}\n{ALTERNATIVES}") from None

    def _load(self, source: Source, offline: bool) -> Any:
        os.environ.setdefault("USE_TORCH", "0")  # or `datasets` spends seconds on importing it
        import datasets
        from huggingface_hub import constants

        if offline and source.revision:
            raise LookupError("a cached copy may be of another revision")
        datasets.disable_progress_bars()
        # Its download counter and its viewer service are other hosts, and stall a machine that reaches only a mirror.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
        before = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
        if offline:
            datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
        try:
            # A few rows of a large data set are streamed; a whole one is downloaded, and so cached for the next sweep.
            streaming = source.rows is not None and not offline
            return datasets.load_dataset(
                self.id, source.config, split=self.split, revision=self.revision, streaming=streaming
            )
        finally:
            datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


def _commit(repository: str, revision: str | None) -> str | None:
    """One request with a short timeout of its own: `datasets` would retry for minutes."""
    from huggingface_hub import HfApi

    return HfApi().dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
