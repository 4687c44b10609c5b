"""Find the runs under a folder: first those of the scripts' layouts, then the loose files."""

from pathlib import Path

from mltrace.commands.importing.layouts import attention, loose, serving, training
from mltrace.commands.importing.monitor_files import Options
from mltrace.commands.importing.source import Find, Skipped
from mltrace.commands.importing.tree import Tree
from mltrace.formats.text import FormatError

_LAYOUTS = (serving.replicas, attention.profile, training.series, training.smoke, training.profiles)


def scan(root: Path, options: Options) -> tuple[list[Find], list[Skipped]]:
    """Every file is in one list or the other."""
    tree = Tree(root)
    found: list[Find | Skipped] = [*tree.skipped]
    for folder in tree.folders:
        try:
            for layout in _LAYOUTS:
                for find in list(layout(tree, folder)):
                    tree.claim(find.files)
                    found.append(find)
        except (FormatError, OSError) as error:
            # As loose files they would become other runs, and be there twice after the repair.
            found.append(Skipped.of(folder, error))
            tree.drop(folder)
    for folder in tree.folders:
        found += loose.files(tree, folder, options)
    return [f for f in found if isinstance(f, Find)], [f for f in found if isinstance(f, Skipped)]
