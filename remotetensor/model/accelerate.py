"""Puts a model on one of our devices, and takes it back."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch

from remotetensor import backend
from remotetensor.backend import device_of, host, kind_of
from remotetensor.backend.sizes import Size
from remotetensor.core.tensor import RemoteTensor
from remotetensor.model import (
    capture,
    checkpoints,
    encoder_masks,
    leftovers,
    offloading,
    parameters,
    pipelines,
    recurrent,
)
from remotetensor.model.calibration.examples import Calibration, collect
from remotetensor.model.destination import Destination, is_plain_and_movable
from remotetensor.model.parameters import is_trainable, wrapped_weights
from remotetensor.model.quantizing import QuantizationConfig, parse_config, quantize_model
from remotetensor.model.sharding import layers, shards
from remotetensor.model.sharding.calibrating import OnUnsharded
from remotetensor.model.transaction import Transaction, transact

_Model = TypeVar("_Model", bound=torch.nn.Module | Callable[..., object])
"""A module, or a pipeline."""


def accelerate(
    model: _Model,
    device: backend.DeviceName | None = None,
    *,
    weights: QuantizationConfig | None = None,
    calibration: Calibration | None = None,
    max_memory: Size | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    compile: bool = False,
    freeze: bool = False,
) -> _Model:
    """Makes a model's parameters and buffers RemoteTensors, in place, and returns the model.

    It takes plain inputs as before, and gives RemoteTensors. Calling this again picks up tensors
    added since, or moves the model if it names another device. It warns of the weights that it has
    to leave to torch, such as sparse, lazy and other subclasses' tensors. The model may be sharded
    by FSDP2 or by tensor parallelism, before or afterwards.

    `weights` quantizes linear layers, embeddings and experts: "int8", "int4", or a mapping from
    patterns of module names to one of those or to None, such as
    `{"*": "int4", "lm_head": None}`.
    `calibration` has example inputs, to which the rounding is fitted: a tensor, a tuple of
    arguments or a dict of keyword arguments is one call, and a list, a generator or a DataLoader
    gives several. Without it, "int4" uses random tokens if the model takes them.

    Weights past `max_memory`, or past three quarters of the device's free memory, are streamed:
    from host memory, or from a file in `offload_dir`. A model on the meta device takes its weights
    from `checkpoint`, a safetensors file or a folder of them, and streams them from there.

    With `compile`, calls that need no gradient are captured as graphs once they repeat, and
    `explain` reports on that. `freeze` implies it, and folds and repacks a copy of the weights.

    A pipeline of transformers or diffusers has all of its models accelerated, within one
    `max_memory`. `weights` can name them, as in `{"unet": "int8"}`, and `calibration` has inputs of
    the pipeline, such as prompts.

    On the CPU, a tensor whose memory a view, a NumPy array or another process uses stays in that
    memory. A later call on the same device keeps the budget, unless it names another.

    Quantizing leaves float, with a warning, a weight that shares memory with a buffer or with a
    view that a module holds. A tied weight gets the finest format of its modules, and a pattern
    that matches nothing raises ValueError. A frozen table of sines and cosines does not make a
    model count as partly frozen, but weights that are already quantized do: freeze any further
    layer that a second call should quantize.

    Calibration runs in float32 and evaluation mode, without your hooks, and reads the examples
    once. Labels past the last parameter of `forward` are dropped. Meanwhile torch's global
    generator has a fixed seed, so give other threads generators of their own.

    `checkpoint` converts dtypes and ignores keys that the model lacks. It also overwrites tensors
    that have values, unless they have another shape or are already accelerated. A missing key, tied
    weights that differ, extra state, or float8 weights with scales raise ValueError. It finds keys
    that transformers renames, but only `from_pretrained` fuses weights or sets evaluation mode.

    If it raises, the model is as it was.
    """
    module = pipelines.as_module(model)
    is_pipeline = module is not model
    unsharded, calibration = (
        calibration if isinstance(calibration, OnUnsharded) else (None, calibration)
    )

    def prepare(transaction: Transaction) -> None:
        transaction.on_commit.callback(pipelines.follow_model, model)
        capture.start_afresh(transaction, freeze if compile or freeze else None)
        destination = Destination(module, device, max_memory, offload_dir)
        shards.require_supported(module, sharded, destination.device, options)
        formats = None if weights is None else parse_config(module, weights)
        fill = pipelines.fill if is_pipeline else checkpoints.fill
        fill(transaction, checkpoint, destination.folder)
        _require_values(module)
        if formats is not None:
            if calibration is None:
                examples = None
            elif is_pipeline:
                examples = pipelines.collect(transaction, model, calibration)
            else:
                examples = collect(
                    transaction if unsharded is None else transaction.on(unsharded), calibration
                )
            # On the host: only then is it known what fits.
            quantize_model(transaction, formats, examples, destination, sharded, unsharded)
        destination.apply(transaction)
        leftovers.warn(module, sharded, compile or freeze)
        transaction.on_commit.callback(layers.take, module, sharded)

    for name, value in (("compile", compile), ("freeze", freeze)):
        if not isinstance(value, bool):
            raise TypeError(f"`{name}` must be True or False, not {value!r}")
    if calibration is not None and weights is None:
        raise ValueError('`calibration` is for quantizing: give `weights` too, such as "int4"')
    options = {
        "weights": weights,
        "calibration": calibration if unsharded is None else None,
        "max_memory": max_memory,
        "checkpoint": checkpoint,
        "compile": compile or freeze,
    }
    with capture.paused(module), shards.unwrapped(module) as sharded:
        transact(module, prepare)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model. If it raises, nothing has changed."""
    module = pipelines.as_module(model)

    def prepare(transaction: Transaction) -> None:
        transaction.on_commit.callback(pipelines.follow_model, model)
        _make_plain(transaction)

    with capture.paused(module), shards.unwrapped(module):
        transact(module, prepare)
    return model


def _make_plain(transaction: Transaction) -> None:
    model, weights = transaction.model, wrapped_weights(transaction.model)
    streamer = offloading.streamer_of(model)
    transaction.replace((w, w.copy_of_values().requires_grad_(is_trainable(w))) for w in weights)
    own = [tensor for _, tensor in parameters.named_tensors(model)]
    if streamer and streamer.device.torch_device != host().torch_device:
        # The streamed weights are on the host, and might not fit the GPU.
        movable = (x for x in own if type(x) is RemoteTensor or is_plain_and_movable(x))
        transaction.move([x for x in movable if not (x.is_cpu or x.is_meta)], host())
    # Results that modules kept from earlier calls would make later results RemoteTensors.
    for tensors in own, [tensor for _, _, tensor in parameters.attribute_tensors(model)]:
        remote = [tensor for tensor in tensors if type(tensor) is RemoteTensor]
        for device in set(map(device_of, [*remote, *weights])):
            transaction.on_commit.callback(device.empty_cache)
        transaction.move(remote, None)
    recurrent.flatten_on_commit(transaction)
    transaction.on_commit.callback(encoder_masks.leave_to_torch, model)
    transaction.on_commit.callback(capture.remove, model)
    transaction.on_commit.callback(layers.give_back, model)


def _require_values(model: torch.nn.Module) -> None:
    for label, tensor in parameters.named_tensors(model):
        if is_plain_and_movable(tensor) and not kind_of(tensor.device):
            raise ValueError(
                f"{label} is on the {tensor.device} device: load the model's weights into "
                "host memory before accelerating it, or name a `checkpoint`"
            )
