"""The memory that a run needs at its peak, by phase, and what to change if it does not fit.

docs/doctor.md has the method.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace

from lit_difrl.doctor.workload import Placement, Workload
from lit_difrl.policy.vocabulary import CPU_CHUNK, GPU_CHUNK
from lit_difrl.training.engines import resident_bytes

GIB = 2**30
PROCESS, CUDA_CONTEXT = 0.6 * GIB, 2.0 * GIB
"""Python and its libraries on the host; CUDA, NCCL and graphs on a GPU."""
ZERO_BUCKETS = 2.4 * GIB
LOGIT_COPIES = 6
"""Tensors the size of a chunk of logits that a loss and its gradient hold at once."""
SMALLEST_MICRO_BATCH = 1024

Parts = dict[str, float]


@dataclass(frozen=True)
class Plan:
    phases: dict[str, Parts]
    """The bytes on one device, by phase and part."""
    host: float
    """The bytes on one host, over all its ranks."""

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.phases.values())


def plan(work: Workload, place: Placement) -> Plan:
    policy, ranks, width = work.policy, place.ranks, 2 if place.mixed else 4
    weights, trainable = (work.trained_copies * x for x in (policy.weights, policy.trainable))
    state = 4 * work.optimizer_states * trainable
    gradients = 4.0 * trainable
    # Outside ZeRO the weights are fp32, and gradients are freed after each update.
    held: Parts = {"weights": 4 * weights, "gradients": gradients * (ranks > 1), "optimizer": state}
    on_host = 0.0
    if place.stage:
        held["weights"] = width * weights / (ranks if place.stage == 3 else 1)
        held["optimizer"] = (state + 4 * trainable) / ranks  # with the fp32 weights
        gradients /= ranks if place.stage > 1 else 1
        held["gradients"], gradients = (gradients, 0.0) if place.stage == 3 else (0.0, gradients)
        if place.offload_optimizer:
            on_host += held.pop("optimizer") + held.pop("gradients") + gradients
            gradients = 0.0
        if place.offload_parameters:
            on_host += held.pop("weights")
    held["runtime"] = CUDA_CONTEXT if place.gpu_bytes else PROCESS

    visiting: Parts = {}
    for helper in work.helpers:
        away = helper.offload and place.gpu_bytes
        (visiting if away else held)[helper.name] = width * helper.sizes.weights
    on_host += sum(visiting.values())

    engine = _engine(work, place, sum(held.values()))
    stays = sum(engine.values()) <= resident_bytes(work.engine, place.gpu_bytes)
    between = held | (engine if stays else {})
    update = between | _update(work, place)
    update["gradients"] = update.get("gradients", 0) + gradients
    if place.stage and place.gpu_bytes:
        update["runtime"] += ZERO_BUCKETS
    phases = {"rollout": held | engine | {"activations": _chunk(place)}, "update": update}
    if visiting:
        name = max(visiting, key=visiting.__getitem__)
        phases[name] = between | {name: visiting[name], "activations": _chunk(place)}

    found = Plan(phases, 0.0)
    loaded = (width if place.stage else 4) * weights
    loaded += width * sum(helper.sizes.weights for helper in work.helpers)
    each = PROCESS + max(loaded, on_host) if place.gpu_bytes else found.peak + on_host
    return replace(found, host=each * place.ranks_per_host)


def _chunk(place: Placement) -> float:
    return LOGIT_COPIES * 4 * (GPU_CHUNK if place.gpu_bytes else CPU_CHUNK)


def _engine(work: Workload, place: Placement, held: float) -> Parts:
    policy, width = work.policy, 2 if place.mixed else 4
    copied = place.stage == 3 or work.has_adapter or (place.mixed and not place.stage)
    copy_bytes = copied * width * policy.weights
    if policy.can_pack and not (place.gpu_bytes or place.mixed):
        unchanged = policy.trainable < policy.weights and not work.has_adapter
        copy_bytes += policy.weights * (2 if policy.published_in_bf16 and unchanged else 4)
    sequence = width * policy.cached * work.sampled_tokens
    wanted = sequence * min(-(-work.sampled // place.ranks), work.engine.max_active)
    budget = (place.gpu_bytes - held - copy_bytes) / 2 if place.gpu_bytes else wanted
    if work.engine.cache_gb:
        budget = work.engine.cache_gb * GIB
    return {"sampling copy": copy_bytes, "cache": min(wanted, max(budget, sequence))}


def _update(work: Workload, place: Placement) -> Parts:
    policy, width = work.policy, 2 if place.mixed else 4
    own = -(-work.trained // place.ranks) * (work.clean_tokens + work.state_tokens)
    # A sequence's clean tokens cannot be cut.
    tokens = min(own, max(work.micro_batch_tokens, 1.25 * work.clean_tokens))
    stream = width if place.stage else 4  # under autocast, the residual stream stays in fp32
    activations = tokens * (width * policy.activations + 2 * stream * policy.hidden * policy.layers)
    if place.mixed and not place.stage:
        activations += 2 * policy.weights  # the products' casts of them
    if work.checkpointing:
        activations = activations / policy.layers + tokens * stream * policy.hidden * policy.layers
    # The head's gradient is summed apart, and a tied one meets the embedding's.
    head = 2 * 4 * policy.head * (policy.trainable == policy.weights)
    return {"activations": work.trained_copies * activations + head + _chunk(place)}


def remedies(work: Workload, place: Placement, host_bytes: float) -> list[str] | None:
    """Settings that together make it fit, the least costly first. None if these cannot."""

    def excess(work: Workload, place: Placement) -> float:
        found = plan(work, place)
        return found.peak - place.gpu_bytes if place.gpu_bytes else found.host - host_bytes

    taken: list[str] = []
    for setting, of_work, of_place in _changes(work, place):
        changed = copy(work), replace(place, **of_place)
        vars(changed[0]).update(of_work)
        if max(excess(*changed), 0) < excess(work, place):
            taken.append(setting)
            work, place = changed
    return taken if excess(work, place) <= 0 else None


def _changes(work: Workload, place: Placement) -> Iterator[tuple[str, dict, dict]]:
    """Each setting, with the fields of the workload and of the placement that it changes."""
    yield "--model.policy.gradient_checkpointing true", {"checkpointing": True}, {}
    if place.ranks > 1:
        yield "--config deepspeed_zero3", {}, {"stage": 3}
    tokens = min(work.micro_batch_tokens, max(work.micro_batch_tokens // 4, SMALLEST_MICRO_BATCH))
    yield f"--model.update.micro_batch_tokens {tokens}", {"micro_batch_tokens": tokens}, {}
    helpers = tuple(replace(helper, offload=True) for helper in work.helpers)
    yield "`offload: true` in the objective", {"helpers": helpers}, {}
    engine = replace(work.engine, max_active=min(16, work.engine.max_active))
    yield "--model.engine.max_active 16", {"engine": engine}, {}
    if place.gpu_bytes:
        offloaded = {"stage": 3, "offload_optimizer": True, "offload_parameters": True}
        yield "--config deepspeed_offload", {}, offloaded
