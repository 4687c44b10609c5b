"""A temporary copy of a run's code: its commit, its uncommitted changes, and its script."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from mltrace.analysis.kernels.ncu import listing
from mltrace.commands.reproducing.stored import Stored
from mltrace.errors import UsageError
from mltrace.probes import inputs
from mltrace.record import manifest
from mltrace.record.run import NAMES
from mltrace.record.rundir import OUTPUTS

_MAY_BE_READ = re.compile(r"(/|\.(py|sh|cuh?|cpp|so|ya?ml|json|toml|ini|cfg|env))$")


def _git(folder: Path, *args: str, given: bytes = b"") -> str | None:
    """None if it succeeds, else its complaint."""
    # Inherited from a hook, these would turn the command on the user's repository.
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")
    env = {name: value for name, value in os.environ.items() if name not in local}
    try:
        done = subprocess.run(["git", *args], cwd=folder, env=env, input=given, capture_output=True)
    except FileNotFoundError:
        raise UsageError("Checking the code out needs git on PATH. Install it.") from None
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return (said or "git failed") if done.returncode else None


def _nearest_repository() -> str | None:
    here = Path.cwd()
    return next((str(p) for p in (here, *here.parents) if (p / ".git").exists()), None)


class Checkout:
    def __init__(self, stored: Stored, path: Path, repository: str | None) -> None:
        self.path, self.root = path, stored.root
        # How the code here may differ from the code that ran.
        self.drift: list[str] = []
        # What is taken from the original folder, as the repository does not hold it.
        self.links: list[str] = []
        self.copies: list[str] = []
        self._stored = stored
        path.mkdir(parents=True)
        if stored.git:
            self._fetch(repository)
            self._apply_diff()
            self._add_untracked()
            self._keep_to_itself()
        self.script = self._restore_script()

    def moved(self, path: Path) -> Path:
        """Where something of the original folder lies here. Any other path stays."""
        path = Path(os.path.normpath(path))
        return self.path / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def bring(self, path: Path, copy: bool = False) -> None:
        """Copy or link what is missing here of a file or folder in the original one."""
        here = self.moved(path)
        if not (here.is_relative_to(self.path) and here.parent.resolve().is_relative_to(self.path)):
            return
        if here.is_symlink() and path.is_symlink() and not here.exists():
            self.bring(path.resolve(), copy)
        elif here.is_dir() and path.is_dir() and not here.is_symlink():
            for child in path.iterdir():
                if child.name not in (".git", "__pycache__", OUTPUTS):
                    self.bring(child, copy)
        elif (path.is_file() or path.is_dir()) and not os.path.lexists(here):
            here.parent.mkdir(parents=True, exist_ok=True)
            if not copy:
                here.symlink_to(path)
            else:
                for file in inputs.sizes(path) or ():
                    self.moved(file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, self.moved(file))
                if path.is_dir():
                    here.mkdir(exist_ok=True)
            (self.copies if copy else self.links).append(str(here.relative_to(self.path)))

    def lacking(self) -> list[str]:
        """Drift: what was untracked, may have been read, and is not here."""
        git = self._stored.git
        names = [
            name
            for name in dict.fromkeys([*git.get("untracked", ()), *git.get("untracked_left", ())])
            if _MAY_BE_READ.search(name) and not os.path.lexists(self.path / name)
            if not (name.endswith("__pycache__/") or inputs.names_an_output(name))
        ]
        text = f"code: git did not hold {listing(names)}; if the job reads any, pass --link"
        return [text] if names else []

    def _keep_to_itself(self) -> None:
        """A link, or a path in the code, could lead back to the files of today."""
        for folder, folders, files in os.walk(self.path):
            folders[:] = [name for name in folders if name != ".git"]
            for link in filter(Path.is_symlink, (Path(folder, n) for n in (*folders, *files))):
                if (target := link.readlink()).is_absolute() and self.moved(target) != target:
                    link.unlink()
                    link.symlink_to(self.moved(target))
        search = ("grep", "--quiet", "--untracked", "-I", "-F", "-e", f"{self.root}/", "--")
        if not _git(self.path, *search, "*.py", "*.sh", "*.yaml", "*.yml", "*.json", "*.toml"):
            self.drift.append(f"code: it names {self.root}/, whose files are those of today")

    def _fetch(self, repository: str | None) -> None:
        git, run_id = self._stored.git, self._stored.run.id
        if not re.fullmatch(r"[0-9a-f]{40,64}", commit := git["commit"]):
            raise UsageError(f"The record of run {run_id} is damaged. See `mltrace verify`.")
        if repository and Path(repository).exists():
            repository = str(Path(repository).resolve())
        usual = [git["root"] * Path(git["root"]).is_dir(), _nearest_repository(), git["remote"]]
        sources = [repository] if repository else list(dict.fromkeys(filter(None, usual)))
        _git(self.path, "init", "--quiet", *["--object-format=sha256"] * (len(commit) > 40))
        complaints = []
        for source in sources:
            fetch = ("fetch", "--quiet", "--no-tags")
            # Not every server hands out a commit by its id.
            if complaint := _git(self.path, *fetch, "--depth=1", "--", source, commit):
                _git(self.path, *fetch, "--", source, "+refs/heads/*:refs/remotes/origin/*")
            if not _git(self.path, "checkout", "--quiet", "--detach", commit):
                break
            complaints.append(f"{source} ({complaint})")
        else:
            raise UsageError(
                f"Commit {commit[:12]} is not to be had from {'; '.join(complaints) or 'here'}. "
                "Name a repository that has it with --repo."
            )
        _git(self.path, "remote", "add", "--", "origin", git["remote"] or source)
        update = ("submodule", "update", "--init", "--recursive", "--quiet")
        if (self.path / ".gitmodules").exists() and (complaint := _git(self.path, *update)):
            self.drift.append(f"code: the submodules are missing ({complaint})")

    def _apply_diff(self) -> None:
        git = self._stored.git
        self.drift += [f"code: a secret in {name} is masked" for name in git.get("masked", ())]
        if git["dirty"] is False:
            return
        if not (diff := self._stored.run.artifact(NAMES.diff)):
            self.drift.append("code: its uncommitted changes were not kept")
            return
        kept = []
        for part in re.split(rb"(?m)^(?=diff --git )", diff.read_bytes()):
            if re.search(rb"(?m)^(Binary files |\+Subproject commit )", part):
                name = part.partition(b"\n")[0].rpartition(b" b/")[2].decode(errors="replace")
                self.drift.append(f"code: the change to {name}, which is no text, was not kept")
            else:
                kept.append(part)
        apply = ("apply", "--index", "--whitespace=nowarn", "-")
        if any(kept) and (complaint := _git(self.path, *apply, given=b"".join(kept))):
            raise UsageError(
                f"The uncommitted changes do not apply ({complaint}), perhaps for a masked "
                f"secret. Apply the run's {NAMES.diff} by hand, and start the job from there."
            )

    def _add_untracked(self) -> None:
        for name in self._stored.git.get("untracked_code") or ():
            target = self.moved(self.root / name)
            inside = target.resolve().is_relative_to(self.path)
            if inside and (copy := self._stored.run.artifact(NAMES.untracked / name)):
                _put(copy, target)

    def _restore_script(self) -> Path | None:
        """The script as it was, if that can be had."""
        script = self._stored.facts["script"]
        if script is None:
            return None

        def is_it(path: Path | None) -> bool:
            return bool(path and path.is_file() and manifest.digest(path) == script["sha256"])

        original = Path(script["path"])
        if is_it(here := self.moved(original)):
            return here
        copy = self._stored.run.artifact(NAMES.script_copies / original.name)
        if not (copy and is_it(copy)):
            return None
        if not here.resolve().is_relative_to(self.path):
            here = self.path.with_name(f"{self.path.name}-script") / original.name
        _put(copy, here)
        return here


def _put(copy: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(copy, target)
    if target.read_bytes().startswith(b"#!"):
        target.chmod(0o755)
