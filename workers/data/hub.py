"""Data sets of the Hugging Face Hub, or folders laid out like one, through `datasets`."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workers.data.records import Record
from workers.data.settings import Source
from workers.stage.errors import StageError

TIMEOUT_SECONDS = 8
COMMIT = re.compile(r"[0-9a-f]{40}")
ALTERNATIVES = (
    "Ways out: use local files (task.train=train.jsonl task.test=test.jsonl), try the config on generated data "
    "(budget=rehearsal), or run +sweep=quickstart, which makes its own data."
)


class HubDataset:
    def __init__(self, source: Source, split: str) -> None:
        self.id, self._source = str(source.hub), source
        self.split = source.split or source.role_in(split)
        self.revision: str | None = None
        """The commit that is read. None for a folder, or for a cached copy that does not name its commit."""
        outage = None
        if not Path(self.id).is_dir():
            try:
                self.revision = _commit(self.id, source.revision)
            except Exception as error:  # the client raises its own errors and those of its HTTP library
                if advice := _refusal(error, source):
                    raise StageError(f"cannot get the data set {self.id}: {advice}\n{_cause(error)}") from None
                outage = _cause(error)
        try:
            self._data = self._cached() if outage else self._load()
        except Exception as error:
            cause = f"{outage}\nNo cached copy serves: {_cause(error)}" if outage else _cause(error)
            cause = f"{advice}\n{cause}" if (advice := _refusal(error, source)) else cause
            raise StageError(f"cannot get the data set {self.id}: {cause}\n{ALTERNATIVES}") from None
        if outage:
            commit = f" (commit {self.revision})" if self.revision else ""
            print(f"{self.id}: reading the copy in the local cache{commit}, because asking the Hub failed: {outage}")

    def records(self) -> Iterator[Record]:
        import datasets

        features = self._data.features or {}
        labels = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        try:
            for number, row in enumerate(self._data, 1):
                for name, names in labels.items():
                    row[name] = None if row[name] is None or row[name] < 0 else names[row[name]]
                yield Record(f"{self.id} ({self.split}), row {number}", row, padded=True)
        except Exception as error:
            raise StageError(f"cannot read the data set {self.id}: {_cause(error)}\n{ALTERNATIVES}") from None

    def _load(self) -> Any:
        # When a request fails, `datasets` hides the error and takes its newest cached copy, of whatever commit.
        try:
            builder = self._builder()
        except Exception:
            self._ask_again()
            raise
        if self.revision is not None and builder.hash != self.revision:
            self._ask_again()
            with tempfile.TemporaryDirectory() as empty:
                self._builder(cache_dir=empty)  # With no copy to take, it raises the error.
            if (builder := self._builder()).hash != self.revision:
                raise LookupError(f"the Hub fails now and then, and the commit {self.revision} is not cached")
        # A few rows of a large data set are streamed; a whole one is downloaded, and so cached for the next sweep.
        return builder.as_streaming_dataset(self.split) if self._source.rows else self._whole(builder)

    def _ask_again(self) -> None:
        """Repeats the first requests of `datasets`, and raises the error that it would report as missing files."""
        from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url

        if self.revision is not None:
            with suppress(errors.RemoteEntryNotFoundError):
                card = hf_hub_url(self.id, "README.md", repo_type="dataset", revision=self.revision)
                get_hf_file_metadata(card, timeout=TIMEOUT_SECONDS)
            next(iter(HfApi().list_repo_tree(self.id, revision=self.revision, repo_type="dataset")), None)

    def _cached(self) -> Any:
        wanted = self._source.revision
        if wanted and not COMMIT.fullmatch(wanted):
            raise LookupError(f"only the Hub knows which commit {wanted} stands for")
        with _offline():
            builder = self._builder()
            self.revision = builder.hash if COMMIT.fullmatch(builder.hash or "") else None
            if wanted not in (None, self.revision):
                raise LookupError(f"the newest one is not of the commit {wanted}")
            return self._whole(builder)

    def _builder(self, cache_dir: str | None = None) -> Any:
        datasets = _datasets()
        if Path(self.id, datasets.config.DATASET_STATE_JSON_FILENAME).exists():
            raise LookupError(
                "the folder was written by save_to_disk. Save it with to_parquet, and give that as a path"
            )
        return datasets.load_dataset_builder(self.id, self._source.config, revision=self.revision, cache_dir=cache_dir)

    def _whole(self, builder: Any) -> Any:
        builder.download_and_prepare()
        return builder.as_dataset(self.split)


def _datasets() -> Any:
    os.environ.setdefault("USE_TORCH", "0")  # or `datasets` spends seconds on importing it
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()  # It would announce cached copies that are then not read.
    # Its download counter and its viewer service are other hosts, and stall a machine that reaches only a mirror.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    return datasets


@contextmanager
def _offline() -> Iterator[None]:
    from huggingface_hub import constants

    config = _datasets().config
    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before


def _commit(repository: str, revision: str | None) -> str | None:
    """The revision's commit, from one request with a short timeout: `datasets` would retry for minutes."""
    from huggingface_hub import HfApi

    return HfApi().dataset_info(repository, revision=revision, timeout=TIMEOUT_SECONDS).sha


def _refusal(error: Exception, source: Source) -> str | None:
    """What to do when the Hub has answered no. None for an outage, in which a cached copy may serve."""
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return "it is neither a folder nor an id of the Hub."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit {source.revision}."
    if isinstance(error, errors.DisabledRepoError):
        return "the Hub has disabled it."
    is_unauthorized = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401
    if is_unauthorized and "Invalid credentials" in str(error):
        return "the Hub does not accept the token. Set HF_TOKEN to a valid one, or log out."
    # The Hub answers 401 for a data set that is missing, so as not to reveal a private one.
    if is_unauthorized or isinstance(error, errors.RepositoryNotFoundError):
        return (
            "it does not exist on the Hub, or it is private. Check the id, or set HF_TOKEN. "
            "HF_HUB_OFFLINE=1 reads a cached copy of one that was deleted."
        )
    return None


def _cause(error: BaseException) -> str:
    """The whole explanation. The libraries wrap a failed request in errors that blame the id or the connection."""
    from huggingface_hub import errors

    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    for link in chain:
        if isinstance(link, errors.RemoteEntryNotFoundError):
            break  # `datasets` asks for files that need not exist, and goes on while it handles the answer.
        if isinstance(link, errors.HfHubHTTPError):
            return _said(link)
        if isinstance(link, errors.LocalEntryNotFoundError) and link.__cause__:
            return _said(link.__cause__)
    return " Cause: ".join(dict.fromkeys(map(_said, filter(None, (error, error.__cause__)))))


def _said(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
