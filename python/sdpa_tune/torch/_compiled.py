"""Keeps compiled code in step with our settings, which it reads only while it is being compiled."""

import torch

from sdpa_tune.torch._internals import edit_cache_tag, is_being_compiled


class Setting:
    """One that the compiler's caches, on disk and in memory, know nothing of."""

    def __init__(self) -> None:
        self._tag = ""
        self._has_graphs = False

    def note_graph(self) -> None:
        """If one is being compiled, a change of the setting may make it wrong."""
        self._has_graphs |= is_being_compiled()

    def change(self, tag: str, *, outdates_graphs: bool) -> None:
        """`tag` tells the new value from others on disk, and is empty for the default."""
        edit_cache_tag(lambda it: it.replace(self._tag, "") + tag)
        self._tag = tag
        if outdates_graphs and self._has_graphs:
            self._has_graphs = False
            torch.compiler.reset()
