"""A model on the Hugging Face Hub, through the standard cache.

Files are fetched as they are needed, so a model that will be refused costs only its config. What
is cached takes no network, and stays at its commit until `hf download` updates it.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # Its functions are imported on first use, which is slow.

from inlaid import notices, progress
from inlaid.errors import CheckpointError, one_line
from inlaid.weights.hub_cache import cached_listing, cached_snapshot


class HubRepository:
    def __init__(self, name: str, config_file: str = "config.json") -> None:
        self._name = name
        self._config_file = config_file
        snapshot = cached_snapshot(name)
        is_cached = bool(snapshot and (snapshot / config_file).is_file())
        self._snapshot = snapshot or Path()  # Named after its commit.
        self._listing = cached_listing(self._snapshot) if is_cached else None
        if self._listing is None:
            with self._explaining(config_file):
                self._listing = self._client_listing() if is_cached else None
                if self._listing is None:
                    self._open(is_cached)

    @property
    def commit(self) -> str:
        return self._snapshot.name

    @property
    def folder(self) -> Path:
        return self._snapshot

    @property
    def files(self) -> list[str]:
        """Those in the repository. Offline, they may be unknown."""
        return sorted(self._listing or ())

    def has(self, file: str) -> bool:
        return file in (self._listing or ()) or (self._snapshot / file).is_file()

    def fetch(self, file: str) -> Path | None:
        if (path := self._snapshot / file).is_file():
            return path
        if file not in (self._listing or ()):
            return None
        with self._explaining(file):
            bar = _bar_for(f"Downloading {Path(file).name}")
            return Path(hub.hf_hub_download(self._name, file, revision=self.commit, tqdm_class=bar))

    def _open(self, is_cached: bool) -> None:
        """Takes the commit that `refs/main` names. `is_cached` says whether the config is here.

        Asking for the branch would point that ref at the newest commit, for every program that
        shares the cache. So the branch is asked for only if there is no such ref yet.
        """
        from huggingface_hub import errors

        commit = None
        with suppress(errors.RevisionResolutionError):
            commit = hub.resolve_revision(self._name, local_files_only=True).resolved
        if not commit:
            self._list(None)
            return
        try:  # First, since this fails at once without a network, where a listing is retried.
            newest = hub.model_info(self._name).sha
        except Exception as error:  # As in `_explaining`.
            if is_cached:
                return
            if isinstance(error, errors.HfHubHTTPError):
                raise
            raise errors.LocalEntryNotFoundError(one_line(error)) from None
        with suppress(errors.RevisionNotFoundError, errors.LocalEntryNotFoundError):
            self._list(commit)
        if self._listing is not None or (is_cached and any(self._snapshot.rglob("*.safetensors"))):
            return
        self._list(newest)
        if newest != commit:  # The repository's history was rewritten.
            notices.warn(
                f"the Hub does not serve the cached revision of {self._name!r}, so the newest is "
                f"used; run `hf download {self._name}` to use it offline too"
            )

    def _list(self, revision: str | None) -> None:
        """Fetches a revision's config and list of files. Offline, there may be no list."""
        from tqdm.auto import tqdm  # type: ignore[import-untyped]

        no_bar = partial(tqdm, disable=True)
        folder = hub.snapshot_download(  # type: ignore[call-overload]
            self._name, revision=revision, allow_patterns=self._config_file, tqdm_class=no_bar
        )
        self._snapshot = Path(folder)
        self._listing = self._client_listing()

    def _client_listing(self) -> set[str] | None:
        """The cached list of files, in whatever format the installed client keeps it."""
        from huggingface_hub import errors

        try:
            return {f.path for f in hub.get_cached_repo_tree(self._name, revision=self.commit)}
        except errors.CachedRepoTreeNotFoundError:
            return None

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        """Turns the client's errors into ones that say what to do."""
        from huggingface_hub import errors

        try:
            yield
            return
        except errors.HFValidationError:
            cause = "it is neither a folder nor a Hub id such as 'owner/name'"
        except errors.GatedRepoError:
            cause = "it is gated; accept its terms on the Hub and run `hf auth login`"
        except errors.RepositoryNotFoundError:
            cause = "there is no such folder or Hub model; check the name, or run `hf auth login`"
        except errors.LocalEntryNotFoundError:
            cause = f"it is no folder, and the Hub did not serve {file}; check the name and network"
        except Exception as error:  # The client passes on those of whichever HTTP library it uses.
            cause = f"{file} could not be downloaded ({one_line(error)})"
        raise CheckpointError(f"cannot get model {self._name!r}: {cause}")


def cached_models() -> dict[str, int]:
    """The bytes that each model takes in the cache."""
    from huggingface_hub import errors

    try:
        repositories = hub.scan_cache_dir().repos
    except errors.CacheNotFound:
        return {}
    return {r.repo_id: r.size_on_disk for r in repositories if r.repo_type == "model"}


@contextmanager
def offline() -> Iterator[None]:
    """Keeps the whole process off the Hub during the block."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def _bar_for(task: str) -> Any:
    """A bar for the client that reports to the front end. Without one, the client draws its own."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    if (report := progress.callback.get()) is progress.ignore:
        return None
    numbers = itertools.count()

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})
            self.is_first = next(numbers) == 0  # A second bar counts the compressed bytes.

        def update(self, count: int = 1) -> None:
            self.n += count
            if self.is_first:
                report(task, int(self.n), int(self.total or 0))

    return Bar
