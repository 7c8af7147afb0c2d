"""Imports a repository's code from a checkout, and refuses any that cannot come from there."""

import contextlib
import filecmp
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlparse

import tritonbench_attn
from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import MixedRevisionsError, UsageError
from tritonbench_attn.git_command import git
from tritonbench_attn.process.protocol import Access, Touch
from tritonbench_attn.revisions.footprint import Footprint
from tritonbench_attn.revisions.git import Checkout
from tritonbench_attn.user_code.links import as_typed, follow, through_current_folder
from tritonbench_attn.user_code.loading import FILE_MODULE_PREFIX, is_file, is_installed

_HARNESS = Path(tritonbench_attn.__file__).resolve().parent  # today's, on both sides
_CANNOT_LOAD = "cannot load the code of another revision"
_SOURCE_FOLDERS = ("", "src", "python", "lib")


class Redirect:
    """An import finder that takes the repository's modules from the checkout.

    A path hook moves the entries of sys.path, and `find_spec` corrects editable packages'
    finders.
    """

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._sought: set[str] = set()

    def install(self) -> None:
        sys.path[:] = map(through_current_folder, sys.path)
        sys.meta_path.insert(0, self)
        sys.path_hooks.insert(0, self._finder_for)
        sys.path_importer_cache.clear()
        # Or an extension that is built at import would share its build with the other side.
        os.environ["TORCH_EXTENSIONS_DIR"] = str(self._checkout.folder.parent.parent / "built")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._sought:  # some finders ask all the others in their turn
            return None
        self._sought.add(name)
        try:
            found = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, found), None)
        finally:
            self._sought.remove(name)
        if not (spec and spec.has_location and spec.origin):
            return spec
        if not self._moved(spec.origin):
            return spec
        origin = Path(spec.origin)
        place = origin.parent if spec.submodule_search_locations else origin.with_suffix("")
        for file in (origin, place / "__init__.py", place.with_name(f"{place.name}.py")):
            if self._checkout.resolve(file).is_file():
                return self._old_spec(name, file)
        raise ModuleNotFoundError(f"{self._checkout.label} has no module {name!r}", name=name)

    def _old_spec(self, name: str, file: Path) -> ModuleSpec | None:
        """Makes the spec of an old module. A link's data and submodules lie beside the link."""
        folder = self._checkout.resolve(file.parent)
        is_in_checkout = folder.is_relative_to(self._checkout.folder) and folder.is_dir()
        source = folder / file.name if is_in_checkout else self._checkout.resolve(file)
        if file.stem != "__init__":
            return importlib.util.spec_from_file_location(name, source)
        folders = [str(folder if folder.is_dir() else source.parent)]
        return importlib.util.spec_from_file_location(
            name, source, submodule_search_locations=folders
        )

    def _finder_for(self, entry: str) -> Any:
        moved = self._moved(entry)
        if not (moved and moved.is_dir()):
            raise ImportError  # so the next hook takes it
        return importlib.machinery.FileFinder(
            str(moved),
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES),
        )

    def _moved(self, path: str) -> Path | None:
        return None if Path(path).resolve().is_relative_to(_HARNESS) else self._checkout.moved(path)


class Guard:
    """Refuses code that both sides share by accident, which would make a change look like none."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._is_old = checkout.folder != checkout.work_tree
        self._folder = _current_folder_in(checkout)
        self._seen: set[str] = set()
        self._used: set[Path] = set()  # of the checkout
        self._at_start: set[Path] = set()
        self._footprint = Footprint()  # on both sides, so that it costs them the same
        self._touched: set[Touch] = set()
        self._untold: set[Touch] = set()  # those of them that the parent has not heard of
        sys.dont_write_bytecode = True  # the work tree stays as it is
        if self._is_old:
            Redirect(checkout).install()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the user's code, to note which files it reads and to give it the old ones."""
        # A file that old code opens by a relative path has to be old too.
        in_folder = contextlib.chdir(self._folder) if self._folder else contextlib.nullcontext()
        with in_folder, self._footprint.watching():
            yield

    def source_of(self, location: str) -> str:
        """Returns where this revision has a file that the user named."""
        if not (self._checkout.commit and is_file(location)):
            return location
        moved = self._checkout.moved(location)
        if moved and not moved.exists():
            tree = self._checkout.work_tree
            if links := [link for link in follow(location).links if link.is_relative_to(tree)]:
                raise UsageError(
                    f"there is no {location}. Today the link {links[0]} leads to it, but each "
                    "revision follows its own links"
                )
            raise UsageError(
                f"there is no {location}. To use today's wrapper around the old code, keep it "
                "outside the repository"
            )
        return str(self._checkout.resolve(location))

    def check(self) -> None:
        """Raises UsageError if code or data of another revision was loaded since the last call."""
        for module, file in _loaded_files():
            if file not in self._seen:
                self._seen.add(file)
                if why := self._objection(module, Path(file)):
                    raise MixedRevisionsError(f"{_CANNOT_LOAD}: {why}")
                is_opaque = self._is_opaque(module, Path(file))
                self._untold.add(Touch(Access.UNSEEN if is_opaque else Access.READ, file))
        new = self._footprint.take() - self._touched
        self._touched |= new
        self._untold |= new
        for access, file in new:
            if access is Access.READ and file not in self._seen and self._has_changed(Path(file)):
                raise MixedRevisionsError(
                    f"{_CANNOT_LOAD}: at {self._checkout.label}, it reads {file} from the working "
                    "tree all the same, and that file has changed"
                )

    def new_touches(self) -> frozenset[Touch]:
        """Returns what `check` has seen since the last call. Only today's side is asked about."""
        touches, self._untold = self._untold, set()
        return frozenset() if self._is_old else frozenset(touches)

    def start(self) -> None:
        """Notes what the installed plugins have loaded, as that may be unrelated to the kernel."""
        self.check()
        self._at_start = set(self._used)

    def require_use(self, backend: str, file: str) -> None:
        """Raises UsageError if a backend, defined in `file`, uses none of the repository."""
        self.check()
        checkout = self._checkout
        is_inside = Path(file).resolve().is_relative_to(checkout.folder)
        if self._is_old and not is_inside and self._used == self._at_start:
            raise UsageError(
                f"{backend} imports nothing from the repository at {checkout.work_tree}, so it "
                "would be the same at every revision"
            )

    def _is_opaque(self, module: str, file: Path) -> bool:
        """Whether a loaded file may hide a change: the repository's compiled code, or its copy."""
        if self._is_old or file.is_relative_to(_HARNESS):
            return False
        if is_installed(file):
            return module.partition(".")[0] in self._own_packages
        return ".so" in file.suffixes and file.is_relative_to(self._checkout.work_tree)

    def _has_changed(self, file: Path) -> bool:
        if not (self._is_old and os.path.isfile(file)) or file.resolve().is_relative_to(_HARNESS):
            return False
        then = self._checkout.moved(file)
        return bool(then and then.is_file() and not filecmp.cmp(file, then, shallow=False))

    def _objection(self, module: str, named: Path) -> str | None:
        """Says why a loaded file cannot be of this revision, or returns None."""
        checkout, file = self._checkout, named.resolve()
        if file.is_relative_to(_HARNESS):
            return None
        if is_installed(file):
            is_copy = self._is_old and module.partition(".")[0] in self._own_packages
            hint = "install it with `pip install --editable`"
            return f"{module} is an installed copy, at {file.parent}; {hint}" if is_copy else None
        if file.is_relative_to(checkout.folder):
            self._used.add(file)
            is_built = not self._is_old and ".so" in file.suffixes
            if is_built and not git(file.parent, "ls-files", "--", file.name):
                return f"{file} is a compiled extension, which git does not hold"
        # A file that the flags name beside the kernel, such as a mask, is the same on both sides.
        elif checkout.moved(named) and not module.startswith(FILE_MODULE_PREFIX):
            return f"at {checkout.label}, it loads {named} from the working tree all the same"
        return None

    @functools.cached_property
    def _own_packages(self) -> set[str]:
        """The packages that the repository holds, and those that pip built from it."""
        roots = [self._checkout.work_tree / folder for folder in _SOURCE_FOLDERS]
        names = {file.parent.name for root in roots for file in root.glob("*/__init__.py")}
        for distribution in importlib.metadata.distributions():
            source = json.loads(distribution.read_text("direct_url.json") or "{}")
            path = "dir_info" in source and unquote(urlparse(source["url"]).path)
            is_own = path and Path(path).resolve().is_relative_to(self._checkout.work_tree)
            if is_own and distribution.name != PROGRAM:
                files = (file for file in distribution.files or () if file.suffix in (".py", ".so"))
                names |= {file.parts[0].partition(".")[0] for file in files}
        return {name for name in names if not name.startswith("__editable__")}


def _loaded_files() -> Iterator[tuple[str, str]]:
    """Yields the file of each module, and of each shared library, which may have no module."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file):
            yield name, file
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        if ".so" in line.rpartition("/")[2]:
            yield "", line[line.index("/") :]


def _current_folder_in(checkout: Checkout) -> Path | None:
    """Returns the current folder at that revision, or None if it is the same folder."""
    folder = checkout.moved(".")
    if folder and folder.is_relative_to(checkout.folder) and not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)  # git holds no empty folder
    if folder and not folder.is_dir():
        raise UsageError(f"at {checkout.label}, {as_typed('.')} is not a folder")
    return folder
