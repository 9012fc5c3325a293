"""Keep a sample run from changing the user's files, such as last week's checkpoint.

Once the sandbox is closed, a path outside its folder is copied on write: the change goes to a
*shadow* inside the folder, and later reads find it there. So the trainable can save a model and
load it again. Until then files are the real ones, since a dataset that is being downloaded should
stay, and native code may have to read it.

Python's file functions are replaced in every module, class and dict that has them. So are the
savers of torch and safetensors, which open files in native code. An audit hook refuses any other
write that Python makes, and Linux refuses those of native code and of subprocesses. None of that is
undone. So the process has to end with the plan, and each run needs a thread of its own.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import inspect
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.compat import python_internals
from closure_probe.compat.names import resolve
from closure_probe.predict import landlock
from closure_probe.worker.detours import intercepted, on_import

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_MOST_LINKS = 40
_NO_FILES = ("/dev/", "/proc/", "/sys/")
_SCRATCH_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
"""They tell compilers where to write. A compiler is a subprocess, and would not find a shadow."""
_SAVERS = {
    "torch": {
        "save": "f",
        "jit.save": "f",
        "jit.RecursiveScriptModule.save": "f",
        "export.save": "f",
    },
    "safetensors.torch": {"save_file": "filename"},
    "safetensors.numpy": {"save_file": "filename"},
}
_LOADERS = {
    "torch": {"load": "f", "jit.load": "f"},
    "safetensors.torch": {"load_file": "filename"},
    "safetensors.numpy": {"load_file": "filename"},
}
_CHANGES = ("chmod", "chown", "mkdir", "remove", "rmdir", "truncate", "utime")
_AUDITED = {"open": 1, "os.link": 2, "os.rename": 2, **{f"os.{name}": 1 for name in _CHANGES}}
"""For each audit event that may change a file, how many of its arguments are paths."""


class Sandbox:
    def __init__(self, folder: str) -> None:
        """Move this process's working folder and its temporary files into `folder`."""
        self._folder = os.path.realpath(folder)
        self.work, self._shadows, temporary = (
            os.path.join(self._folder, name) for name in ("work", "shadows", "tmp")
        )
        os.mkdir(self.work)
        os.mkdir(temporary)
        os.chdir(self.work)
        tempfile.tempdir = temporary
        os.environ.update(dict.fromkeys(_SCRATCH_VARIABLES, temporary))
        self._is_closed, self._inside = False, threading.local()
        self._has_changes = False
        self._deleted: set[str] = set()
        self._opened: dict[int, str] = {}
        """By descriptor, the files that were opened for writing before the sandbox closed."""
        self._work_before: set[str] = set()
        self._hooks = contextlib.ExitStack()
        self._replace_functions()
        self._hooks.enter_context(on_import(_SAVERS, self._intercept_savers))
        # Python audits much else, even each call of `id`, so that has to cost little.
        sys.addaudithook(
            lambda event, args: self._refuse(event, args) if event in _AUDITED else None
        )

    def close(self) -> None:
        """From now on, let nothing outside the folder change."""
        if not getattr(self._inside, "is_confined", False):
            self._inside.is_confined = True
            landlock.allow_writes_only_in([self._folder, *filter(os.path.isdir, _NO_FILES)])
        if self._is_closed:
            return
        self._work_before = set(os.listdir(self.work))
        with self._as_it_is():
            for descriptor, path in list(self._opened.items()):
                with contextlib.suppress(OSError):  # it has been closed since
                    self._divert(descriptor, path)
        self._is_closed = True

    def reopen(self) -> None:
        """Forget what was written since `close`, so that the next run does not resume from it."""
        was_closed, self._is_closed = self._is_closed, False
        with self._as_it_is():
            os.chdir(self.work)
            written = set(os.listdir(self.work)) - self._work_before if was_closed else ()
            for path in (self._shadows, *written):
                _discard(path)
        self._deleted.clear()
        self._has_changes = False

    def _divert(self, descriptor: int, path: str) -> None:
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            shadow = os.open(self._for_writing(path), os.O_RDWR)
            os.lseek(shadow, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(shadow, descriptor, inheritable=False)
            os.close(shadow)

    # Where a path leads

    def _outside(self, path: Any, dir_fd: int | None = None, *, follows: bool = True) -> str | None:
        """The absolute form of a path that leads out of the folder, or else None."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        base = "" if dir_fd in (None, -1) else os.readlink(f"/proc/self/fd/{dir_fd}")
        given = os.path.abspath(os.path.join(base, os.fsdecode(path)))
        if given.startswith(_NO_FILES):
            return None
        real = self._resolved(given, follows=follows)
        return None if f"{real}/".startswith(f"{self._folder}/") else real

    def _resolved(self, path: str, *, follows: bool = True, depth: int = 0) -> str:
        """As `realpath`, with the links that the run has made and without those it has deleted."""
        parent, name = os.path.split(path)
        if not name:
            return path
        path = os.path.join(parent := self._resolved(parent, depth=depth), name)
        if not (follows and os.path.islink(link := self._for_reading(path))):
            return path
        if depth > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        return self._resolved(
            os.path.normpath(os.path.join(parent, os.readlink(link))), depth=depth + 1
        )

    def _shadow(self, path: str) -> str:
        return os.path.join(self._shadows, path.lstrip("/"))

    def _is_real(self, path: str) -> bool:
        """Whether the user has such a file, and the run has not deleted it."""
        is_deleted = any(f"{path}/".startswith(f"{gone}/") for gone in tuple(self._deleted))
        return not is_deleted and os.path.lexists(path)

    def _for_reading(self, path: str) -> str:
        shadow = self._shadow(path)
        is_changed = os.path.lexists(shadow) and not os.path.isdir(shadow)
        return path if not is_changed and self._is_real(path) else shadow

    def _for_writing(self, path: str, *, keeps_content: bool = True) -> str:
        shadow, self._has_changes = self._shadow(path), True
        if self._is_real(folder := os.path.dirname(path)) and os.path.isdir(folder):
            os.makedirs(os.path.dirname(shadow), exist_ok=True)
        if self._is_real(path) and not os.path.lexists(shadow):
            if os.path.isdir(path):
                os.mkdir(shadow)
            elif keeps_content:
                shutil.copyfile(path, shadow, follow_symlinks=False)
        return shadow

    # What the replaced functions do. Each takes the real function, and an absolute path outside.

    def _read(self, real: Any, path: str, /, *args: Any, **options: Any) -> Any:
        return real(self._for_reading(path), *args, **options)

    def _change(self, real: Any, path: str, /, *args: Any, **options: Any) -> Any:
        return real(self._for_writing(path), *args, **options)

    def _open(self, real: Any, path: str, /, *args: Any, **options: Any) -> Any:
        how = _how_opened(args, options)
        if not _is_for_writing(how):
            return self._read(real, path, *args, **options)
        truncates = "w" in how if isinstance(how, str) else how & os.O_TRUNC
        return real(self._for_writing(path, keeps_content=not truncates), *args, **options)

    def _delete(self, _real: Any, path: str, /) -> None:
        os.lstat(self._for_reading(path))  # it raises if there is nothing to delete
        _discard(self._shadow(path))
        self._deleted.add(path)
        self._has_changes = True

    def _list(self, real: Any, path: str, given: Any, /) -> Any:
        first, *others = dict.fromkeys((self._for_reading(path), self._shadow(path)))
        found = {entry.name: entry for entry in os.scandir(first)}
        found = {
            name: e for name, e in found.items() if os.path.join(first, name) not in self._deleted
        }
        for folder in filter(os.path.isdir, others):
            shadows = (
                entry
                for entry in os.scandir(folder)
                if not (entry.is_dir() and entry.name in found)
            )
            found.update((entry.name, entry) for entry in shadows)
        if real.__name__ == "listdir":
            return list(found)
        return _Entries(_Entry(e, os.path.join(os.fsdecode(given), e.name)) for e in found.values())

    def _with_two_paths(
        self, real: Any, source: Any, target: Any, /, *args: Any, **options: Any
    ) -> Any:
        """Rename or link."""
        if not self._is_closed or self._is_busy:
            return real(source, target, *args, **options)
        with self._as_it_is():
            old = self._outside(source, options.get("src_dir_fd"), follows=False)
            target_folder = options.get("dst_dir_fd", options.get("dir_fd"))
            new = self._outside(target, target_folder, follows=False)
            if old and real.__name__ != "symlink":
                source = self._for_writing(old)
                if os.path.isdir(old) and self._is_real(old):
                    _fill_in(source, old, self._deleted)
            result = real(source, self._for_writing(new) if new else target, *args, **options)
            if old and real.__name__ in ("rename", "replace"):
                self._deleted.add(old)
            return result

    # Getting between the program and its files

    def _replace_functions(self) -> None:
        actions: dict[Any, Callable[..., Any]] = dict.fromkeys((io.open, os.open), self._open)
        actions |= dict.fromkeys((os.stat, os.lstat, os.access, os.readlink), self._read)
        actions |= dict.fromkeys(
            (os.mkdir, os.chmod, os.chown, os.utime, os.truncate), self._change
        )
        actions |= dict.fromkeys((os.remove, os.unlink, os.rmdir), self._delete)
        actions |= dict.fromkeys((os.listdir, os.scandir), self._list)
        pairs = (os.rename, os.replace, os.link, os.symlink)
        gc.unfreeze()
        holders = gc.get_referrers(*actions, *pairs)
        # A partial, like the built-in function, does not become a method where a class holds it.
        new = {real: functools.partial(self._call, act, real) for real, act in actions.items()}
        new |= {real: functools.partial(self._with_two_paths, real) for real in pairs}
        by_id = {id(real): functools.update_wrapper(ours, real) for real, ours in new.items()}
        for holder in holders:
            if type(holder) is dict:
                holder.update({name: by_id[id(v)] for name, v in holder.items() if id(v) in by_id})
            elif type(holder) is staticmethod and id(holder.__func__) in by_id:
                staticmethod.__init__(holder, by_id[id(holder.__func__)])
        python_internals.forget_class_lookups()

    def _call(self, act: Callable[..., Any], real: Any, /, *args: Any, **options: Any) -> Any:
        only_reads = act in (self._read, self._list) or (
            act == self._open and not _is_for_writing(_how_opened(args[1:], options))
        )
        is_watched = self._has_changes if only_reads else self._is_closed or act == self._open
        if self._is_busy or not is_watched:
            return real(*args, **options)
        if not args and (name := next((n for n in ("file", "path") if n in options), None)):
            args = (options.pop(name),)
        with self._as_it_is():
            if act == self._list and args and type(args[0]) is int:
                args = (os.readlink(f"/proc/self/fd/{args[0]}"),)
            follows = real.__name__ not in ("lstat", "mkdir", "readlink", "remove", "unlink")
            follows &= options.get("follow_symlinks", True)
            path = self._outside(args[0], options.get("dir_fd"), follows=follows) if args else None
            if path and (self._is_closed or only_reads):
                options.pop("dir_fd", None)
                return act(real, path, *(args if act == self._list else args[1:]), **options)
            result = real(*args, **options)
            if path:
                self._opened[result if type(result) is int else result.fileno()] = path
            return result

    def _intercept_savers(self, module: str) -> None:
        for names, is_saver in ((_SAVERS[module], True), (_LOADERS[module], False)):
            for name, parameter in names.items():
                function = inspect.unwrap(resolve(f"{module}:{name}"))
                handler = functools.partial(self._save_or_load, parameter, is_saver)
                self._hooks.enter_context(intercepted(function, handler))

    def _save_or_load(
        self, parameter: str, is_saver: bool, real: Any, /, *args: Any, **options: Any
    ) -> Any:
        """A saver never replaces a file of the user's, not even before training."""
        bound = inspect.signature(real).bind(*args, **options)
        with self._as_it_is():
            if path := self._outside(bound.arguments.get(parameter)):
                if not is_saver:
                    bound.arguments[parameter] = (
                        self._for_reading(path) if os.path.lexists(self._shadow(path)) else path
                    )
                elif self._is_closed or os.path.exists(path):
                    bound.arguments[parameter] = self._for_writing(path, keeps_content=False)
        return real(*bound.args, **bound.kwargs)

    def _refuse(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_closed or self._is_busy:
            return
        if event == "open" and not args[2] & _WRITING:
            return
        paths = args[: _AUDITED[event]]
        with self._as_it_is():
            if path := next(filter(None, map(self._outside, paths)), None):
                raise PermissionError(errno.EACCES, "A plan's run may not change this", path)

    @property
    def _is_busy(self) -> bool:
        return bool(getattr(self._inside, "is_busy", False))

    @contextlib.contextmanager
    def _as_it_is(self) -> Iterator[None]:
        """Let this thread see the real files."""
        before, self._inside.is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._inside.is_busy = before


def _how_opened(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The mode or the flags among the arguments that follow a path."""
    return args[0] if args else options.get("flags", options.get("mode", "r"))


def _is_for_writing(how: str | int) -> bool:
    return bool(set(how) & set("wax+") if isinstance(how, str) else how & _WRITING)


def _discard(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        os.remove(path)


def _fill_in(shadow: str, folder: str, deleted: set[str]) -> None:
    """Copy into a folder's shadow the files that it lacks."""

    def copy(source: str, target: str) -> None:
        if source not in deleted and not os.path.lexists(target):
            shutil.copyfile(source, target)

    shutil.copytree(folder, shadow, copy_function=copy, dirs_exist_ok=True)


class _Entry:
    """An entry of a folder or of its shadow, under the path by which the program knows it."""

    def __init__(self, entry: os.DirEntry[str], path: str) -> None:
        self._entry, self.path = entry, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Any) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
