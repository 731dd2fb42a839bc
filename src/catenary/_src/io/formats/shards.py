"""Reading the index of a safetensors checkpoint that is split over several files."""

import json
import os
import pathlib
from typing import Any, NamedTuple

from catenary._src.base.config import config
from catenary._src.io.protocol.files import size_limit_message


class Index(NamedTuple):
    """A shard index: the path of each tensor's shard, by tensor name, and the `metadata`."""

    shards: dict[str, str]
    metadata: dict[str, Any]


def find_index(path: str) -> str | None:
    """Return `path` if it is a JSON file, the index inside it if it is a folder, or else None."""
    if not os.path.isdir(path):
        return path if path.lower().endswith(".json") else None
    found = sorted(name for name in os.listdir(path) if name.endswith(".safetensors.index.json"))
    if len(found) != 1:
        raise ValueError(
            f"{path} is a folder with {len(found)} files named *.safetensors.index.json: "
            "pass the path of the index, or of the one safetensors file"
        )
    return os.path.join(path, found[0])


def read_index(path: str) -> Index:
    """Read and validate an index. Every shard must be a file in the index's folder, or below."""
    if (size := os.path.getsize(path)) > config.max_load_bytes:
        raise ValueError(f"{path} {size_limit_message(size)}")
    try:
        index = json.loads(pathlib.Path(path).read_bytes(), object_pairs_hook=_checked_dict)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not the JSON of a shard index ({error})") from None
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ValueError(f'{path} has no "weight_map", which names the shard of each tensor')
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise ValueError(f"{path}: the shard of {name!r} is {shard!r:.40}, not a file name")
    paths = {shard: _shard_path(path, shard) for shard in dict.fromkeys(weight_map.values())}
    metadata = index.get("metadata")
    return Index(
        {name: paths[shard] for name, shard in weight_map.items()},
        metadata if isinstance(metadata, dict) else {},
    )


def _checked_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries and entries[name] != value:
            raise ValueError(f"it gives {name!r} twice, with different values")
        entries[name] = value
    return entries


def _shard_path(index: str, shard: str) -> str:
    relative = pathlib.PureWindowsPath(shard)  # parses drives and both kinds of slash
    if relative.anchor or ".." in relative.parts:
        raise ValueError(f"{index} names the shard {shard!r}, which is outside its folder")
    folder = os.path.dirname(os.path.abspath(index))
    path = os.path.join(folder, *relative.parts)
    if not os.path.isfile(path):
        raise ValueError(f"{index} names the shard {shard!r}, but its folder has no such file")
    # In a download cache, the index and the shards are all symbolic links into one other folder.
    allowed = os.path.realpath(folder), os.path.dirname(os.path.realpath(index))
    if not any(map(pathlib.Path(target := os.path.realpath(path)).is_relative_to, allowed)):
        raise ValueError(
            f"{index} names the shard {shard!r}, a symbolic link to {target}, which is outside its "
            "folder. Keep the index with the shards"
        )
    return path
