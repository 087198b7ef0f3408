"""A chain's profile, from traces of its blocks at the shape that a `Reader` asks for."""

import math
from collections.abc import Callable
from typing import Any

from mgpu.engine.backward_split import BlockGraph
from mgpu.engine.chain import Chain
from mgpu.engine.flat_params import grouped
from mgpu.engine.graph_chain import GraphBlock, GraphChain
from mgpu.engine.initial import draw_shape
from mgpu.errors import InputError
from mgpu.model import Block, Lookup, Total
from mgpu.plan.graphs import Reader
from mgpu.plan.profile import BucketProfile, LinkProfile, Profile, gradient_name
from mgpu.recipe.settings import Recompute

WAYS: list[list[Recompute]] = [["none", "attention", "block"], ["time"]]
"""To recompute, in groups that share a trace."""


def profile_of(
    chain: Chain, reader: Reader, ways: list[Recompute], graph_of: Callable[[Any], BlockGraph]
) -> Profile:
    links, from_script = [], isinstance(chain, GraphChain)
    for link in chain.links:
        reads = [name for name in link.reads if name not in chain.fields]
        profile = LinkProfile(
            name=link.name,
            kind="block",
            reads=reads,
            writes=list(link.writes),
            gradient_reads=[*chain.gradient_reads(link)],
            gradient_writes=[*chain.gradient_writes(link)],
        )
        if isinstance(link, Block | GraphBlock):
            traced = graph_of(link)
            if drawing := [op.type for op in traced.graph.get_operations() if "seed2" in op.node_def.attr]:
                raise InputError(f"The block {link.name} calls {drawing[0]}. Draw with mgpu.layers.noise.")
            names = [
                *((x, name) for x, name in zip(traced.inputs, link.reads, strict=False) if name in reads),
                *zip(traced.outputs, link.writes, strict=False),
                *zip(traced.d_outputs, map(gradient_name, profile.gradient_reads), strict=False),
            ]
            loops = any(op.type.endswith("While") for op in traced.graph.get_operations())
            differs = {"time": loops, "attention": bool(traced.scores)}
            profile.passes = {
                way: reader.passes(traced, way, names) for way in ways if differs.get(way, True)
            }
        elif isinstance(link, Total):
            profile.kind = "total"
        else:
            table, ids = (
                (link.table, link.ids) if isinstance(link, Lookup) else (link.layer.table, link.targets)
            )
            profile.kind = "lookup" if isinstance(link, Lookup) else "loss"
            profile.table = (table.size, table.width)
            profile.ids = reader.polynomial(chain.specs[ids].shape.num_elements()).tolist()
        links.append(profile)
    buckets = [
        BucketProfile(
            users=users,
            by_rows=by_rows,
            itemsize=dtype.size,
            weights={weight.path: tuple(weight.shape) for weight in weights},
            trained=weights[0].trainable,
            master=dtype != state_dtype,
            slot_itemsize=state_dtype.size,
            drawn=0 if from_script else max(math.prod(draw_shape(weight)) for weight in weights),
        )
        for users, by_rows, dtype, state_dtype, weights in grouped(chain)
    ]
    tensors = {
        name: reader.size(spec).tolist() for name, spec in chain.specs.items() if name not in chain.fields
    }
    return Profile(
        links=links, buckets=buckets, tensors=tensors, causal=chain.causal, from_script=from_script
    )


def merged(profile: Profile, *others: Profile) -> Profile:
    """With the passes of all."""
    for other in others:
        for link, same in zip(profile.links, other.links, strict=True):
            link.passes |= same.passes
    return profile
