"""Every use of a private name of Hydra or OmegaConf.

All are needed with Hydra 1.3 and OmegaConf 2.3. Check each before raising the bound on hydra-core.
"""

from collections.abc import Sequence
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from omegaconf import Node
from omegaconf._utils import get_yaml_loader

# The start of the class names of Hydra's basic launcher and sweeper.
BUILT_IN_PLUGINS = "hydra._internal."
# The last step of `compose`. No public function sets values without merging the files again.
apply_overrides = ConfigLoaderImpl._apply_overrides_to_config
# The loader reads 1e-3 as a number and refuses a repeated key, as in Hydra's own files.
yaml_loader = get_yaml_loader
# Each `compose` would copy every stored schema. It changes none, and copies those that it uses.
ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]


class FolderSource(FileConfigSource):
    """Hydra's source for a folder. The public base class can neither find nor list files."""

    def path_of(self, config_path: str) -> Path:
        return Path(self.path, self._normalize_file_name(config_path))


def initialize(job: str, folders: Sequence[tuple[type[FolderSource], Path]]) -> None:
    """Do as initialize_config_dir, which takes only one folder and no source of one's own."""
    for source, _ in folders:
        SourcesRegistry.instance().register(source)
    main, *others = (f"{source.scheme()}://{folder}" for source, folder in folders)
    search_path = create_config_search_path(main)
    for address in others:
        search_path.prepend("user", address, SearchPathQuery(provider="schema"))
    Hydra.create_main_hydra2(job, search_path)


def key_of(node: Node) -> str:
    """Return the key whose value a resolver is resolving."""
    return str(node._key())
