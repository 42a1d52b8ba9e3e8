"""Completes a config with what only its cloud knows: the machines' sizes and prices."""

from collections.abc import Callable
from dataclasses import replace

from raytide.config.node_types import sized
from raytide.config.remote import flags_of
from raytide.model.cloud import Facts
from raytide.model.config import ClusterConfig, NodeType
from raytide.model.recipe import Recipe


def completed(config: ClusterConfig, facts: Callable[[NodeType], Facts]) -> ClusterConfig:
    assert config.remote

    def complete(node_type: NodeType, recipe: Recipe) -> NodeType:
        found = facts(node_type)
        size = {**(found.resources or node_type.resources), **flags_of(recipe), **recipe.declared}
        return sized(node_type, size, found.price_per_hour)

    recipes = config.remote.workers
    workers = {name: complete(kind, recipes[name]) for name, kind in config.worker_types.items()}
    return replace(config, head=complete(config.head, config.remote.head), worker_types=workers)
