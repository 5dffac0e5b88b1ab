"""Matches a checkpoint's quantized weights to a 16-bit model by their headers, and refuses whatever does not fit."""

import re
from collections import defaultdict

import torch
from transformers.core_model_loading import dot_natural_key

from mxfp4_mm.integrations.checkpoints.scheme import NVFP4, Scheme, refusal
from mxfp4_mm.integrations.checkpoints.tensors import FLOATS, Stored, Weight, missing, tensor_names, weight_name
from mxfp4_mm.integrations.layers import is_conv1d
from mxfp4_mm.integrations.transformers.places import Place, Places
from mxfp4_mm.integrations.transformers.routes import Route

EXPERT_NUMBER = re.compile(r"(?<=\.)\d+(?=\.\w+\.\w+$)")


def find_routes(places: Places, scheme: Scheme, headers: dict[str, Stored]) -> tuple[list[Route], list[str]]:
    """The route of every quantized weight, and the keys of the tensors that transformers need not load."""
    rotations = {key for key in headers if scheme.rotation_stored_in(key)}
    found = {key: places.find(key) for key in sorted(headers.keys() - rotations, key=dot_natural_key)}
    # A tensor that the model takes as it is stays transformers' business, whatever its name.
    ordinary = {
        key: place
        for key, place in found.items()
        if place and (headers[key].dtype in FLOATS or not places.state[place.target].is_floating_point())
    }
    rest = [key for key in found if key not in ordinary]
    routes: dict[str, Route] = {}
    for name in dict.fromkeys(weight_name(key, scheme.format) for key in rest):
        if name and (place := found.get(name) or places.find(name)):
            route = routes.setdefault(place.target, Route(places, place))
            route.weights.append((place.pattern, read_weight(name, place, places, scheme, headers)))
    for key, place in ordinary.items():
        if place.target in routes:
            raise refusal(f"{key} is not quantized, and the rest of {place.target} is")
    for route in routes.values():
        check_parts(route)
        find_targets(route)
        find_biases(route, headers)

    taken = {key for route in routes.values() for key in route.keys()}  # noqa: SIM118
    layers = {key.rpartition(".")[0] for key in taken}
    endings = tuple(joint + ending for joint in "._" for ending in scheme.format.unused)
    unused = [key for key in rest if key not in taken and key.endswith(endings)]
    for key in sorted({*rest} - taken - {*unused}):
        if key.endswith("weight_global_scale"):
            raise refusal(f"{NVFP4} ({key})")
        if any(key.rsplit(".", depth)[0] in layers for depth in (1, 2, 3)):
            raise refusal(f"a quantized layer has no use for {key}, and would give another result without it")
        if found[key]:
            raise refusal(f"{key} is {headers[key].dtype}, where the model takes floats, and it has no scale")
    return list(routes.values()), [*unused, *rotations]


def read_weight(name: str, place: Place, places: Places, scheme: Scheme, headers: dict[str, Stored]) -> Weight:
    pair = []
    for keys in tensor_names(name, scheme.format):
        if not (present := [headers[key] for key in keys if key in headers]):
            raise missing(keys[:1])
        pair.append(present[0])
    layers = places.layer_names(name, place)
    if (storage := scheme.storage(*layers)) is None:
        raise refusal(f"{layers[0]} is quantized in its files, but not in its quantization_config")
    weight = Weight(name, pair[0], pair[1], storage)
    weight.check()
    return weight


def check_parts(route: Route) -> None:
    """The parts of a parameter must be stored alike, and a stack must have every expert."""
    lists = defaultdict(list)
    for pattern, weight in route.weights:
        lists[pattern].append(weight)
        first, alike = route.weights[0][1], lists[pattern][0]
        if weight.storage != first.storage:
            raise refusal(f"its config treats {first.name} and {weight.name} differently, and they run as one layer")
        if weight.shape != alike.shape:
            raise refusal(f"{weight.codes.key} has shape {weight.codes.shape}, unlike {alike.codes.key}")
    count = max(map(len, lists.values()))
    for weights in lists.values() if count > 1 else ():
        keys = {weight.codes.key for weight in weights}
        wanted = [EXPERT_NUMBER.sub(str(i), weights[0].codes.key) for i in range(count)]
        if absent := [key for key in wanted if key not in keys]:
            raise missing(absent)


def find_targets(route: Route) -> None:
    """Converts empty tensors, to learn which parameters the weights become and that they have the right shapes."""
    places, (_, first) = route.places, route.weights[0]
    keys = first.codes.key + (f" and {len(route.weights) - 1} more" if route.weights[1:] else "")
    try:
        joined = route.join(lambda weight: torch.empty(weight.shape, device="meta"))
    except (RuntimeError, ValueError) as error:
        raise refusal(f"{keys} cannot make up {route.place.target}: {error}") from error
    route.targets = list(joined)
    module = places.model.get_submodule(route.place.target.rpartition(".")[0])
    in_rows = route.place.converter not in places.converters
    route.transposed = in_rows and (is_conv1d(module) or getattr(module, "is_transposed", False))
    for target, rows in joined.items():
        shape, wanted = list((rows.mT if route.transposed else rows).shape), list(places.state[target].shape)
        if shape != wanted:
            raise refusal(f"{keys} would give {target} the shape {shape}, where the model's config gives {wanted}")


def find_biases(route: Route, headers: dict[str, Stored]) -> None:
    """transformers loads every other bias by itself."""
    if route.place.converter and f"{route.place.target}_bias" in route.places.state:
        for _, weight in route.weights:
            route.biases[weight.name] = key = weight.name.removesuffix("weight") + "bias"
            if key not in headers:
                raise missing([key])
            if headers[key].dtype not in FLOATS or headers[key].shape != weight.shape[:-1]:
                raise refusal(f"{key} is {headers[key].dtype} {headers[key].shape}, not floats {weight.shape[:-1]}")
