"""The workers of --against: each of the user's backends as it is, and as it was at a revision."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Self

from tritonbench_attn.backends.selection import Selection
from tritonbench_attn.config import Config
from tritonbench_attn.errors import (
    GpuTakenError,
    MixedRevisionsError,
    NoOldSelfError,
    RunError,
    UsageError,
)
from tritonbench_attn.process.supervisor import Worker
from tritonbench_attn.process.workers import Workers
from tritonbench_attn.results.records import FILE, Code
from tritonbench_attn.revisions.git import Checkout, checked_out, work_tree_of
from tritonbench_attn.revisions.unchanged import is_unchanged


class TwoRevisions(Workers):
    """The workers of today's code, with a second set for the revision's."""

    revision: Checkout

    def __init__(self, config: Config) -> None:
        work_tree = work_tree_of(config.locations)
        new = config.checkout or Checkout(work_tree, work_tree)
        super().__init__(
            dataclasses.replace(config, checkout=new), runs_installed=not config.locations
        )
        self._stack = contextlib.ExitStack()
        checkout = checked_out(work_tree, config.against or "", is_baseline=True)
        self.revision = self._stack.enter_context(checkout)
        self._old = Workers(dataclasses.replace(config, checkout=self.revision))

    def __enter__(self) -> Self:
        self._stack.enter_context(self._old)
        if not self._config.locations:
            self._old.shared.start()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self.close()

    def load(self) -> None:
        try:
            super().load()
            self._load_old()
        except GpuTakenError as error:
            raise RunError(
                f"{error}. --against needs a process for each revision, so ask for a GPU in the "
                "default compute mode, or run under CUDA's Multi-Process Service"
            ) from None

    def _load_old(self) -> None:
        try:
            self._old.load()
        except MixedRevisionsError as error:
            raise UsageError(f"at {self.revision.label}: {error}") from error
        except UsageError as error:
            raise NoOldSelfError(f"at {self.revision.label}: {error}") from error

    def is_unchanged(self, backend: str) -> bool:
        return is_unchanged(self.of(backend).touched.copy(), self.revision)

    def paired(self, selection: Selection) -> Selection:
        """Pairs the user's backends with their old selves; or the installed ones, if none."""
        own = {*self.kernels.values(), *self.plugin_backends}
        names = [name for name in selection.backends if name in own] or selection.backends
        old_kernels = {name: self._old.kernels[spec] for spec, name in self.kernels.items()}
        olds = {name: old_kernels.get(name, name) for name in names}
        if missing := [name for name, old in olds.items() if old not in self._old.backends]:
            raise NoOldSelfError(
                f"{self.revision.label} has no backend {missing[0]!r}: leave it out with --skip"
            )
        return selection.against({name: old + self.revision.suffix for name, old in olds.items()})

    def of(self, backend: str) -> Worker:
        old = self._old_name(backend)
        return self._old.of(old) if old else super().of(backend)

    def rerun_command(
        self, command: str, backend: str, *more: str, settings: Config | None = None
    ) -> tuple[str, ...]:
        if not (old := self._old_name(backend)):
            return super().rerun_command(command, backend, *more, settings=settings)
        flags = [old if word == backend else word for word in more]
        flags += ["--against", self.revision.commit]
        return super().rerun_command(command, old, *flags, settings=settings)

    def code(self, backends: Sequence[str]) -> Code:
        olds = self._old.code(list(filter(None, map(self._old_name, backends))))
        new = super().code([name for name in backends if not self._old_name(name)])
        return new | {name + self.revision.suffix: parts for name, parts in olds.items()}

    def edited(self, backend: str, old: str) -> list[str]:
        """Lists the imported files and modules that differ between the two sides."""
        now, was = (list(self.code([name]).values())[-1] for name in (backend, old))
        file = self._sources[backend].location if backend in self._sources else backend
        names = (name for name in now | was if now.get(name) != was.get(name))
        return [file if name == FILE else name for name in names]

    def keep_only(self, backends: Sequence[str]) -> None:
        super().keep_only(backends)
        self._old.keep_only(list(filter(None, map(self._old_name, backends))))

    def close(self) -> None:
        self._old.close()
        super().close()

    def _old_name(self, backend: str) -> str | None:
        suffix = self.revision.suffix
        return backend.removesuffix(suffix) if backend.endswith(suffix) else None
