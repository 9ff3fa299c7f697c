"""Adds the connector to a `vllm serve` command."""

import itertools
import json
from pathlib import Path

import yaml

_CONNECTOR = {
    "kv_connector": "KVKeepConnector",
    "kv_connector_module_path": "kvkeep.engines.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}
_CLASHES = ("kv-transfer-config", "kv-offloading-size")
_MODULES = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.cli.main")
_SHUTDOWN_SECONDS = 30


def recognizes(argv: list[str]) -> bool:
    """Also behind a wrapper, such as `uv run` or `numactl`."""
    return any(
        (Path(word).name, following) == ("vllm", "serve")
        or (word == "-m" and following in _MODULES)
        for word, following in itertools.pairwise(argv)
    )


def command(argv: list[str]) -> list[str]:
    """Raises ValueError if the user's own options choose a connector."""
    given = _options(argv)
    for option in _CLASHES:
        if source := _source_of(option, given):
            raise ValueError(
                f"{source} chooses a KV connector, and so does `kvkeep run`: remove it, or run "
                "vLLM directly with both connectors under MultiConnector (see docs/vllm.md)"
            )
    added = ["--kv-transfer-config", json.dumps(_CONNECTOR, separators=(",", ":"))]
    if not _source_of("shutdown-timeout", given):
        # Without it, vLLM answers SIGTERM by killing its workers, pending saves and all.
        added += ["--shutdown-timeout", str(_SHUTDOWN_SECONDS)]
    return [*argv, *added]


def _options(argv: list[str]) -> dict[str, str]:
    """The names of the options that vLLM will see, and how the user wrote each."""
    written = {word[2:].split("=")[0]: word.split("=")[0] for word in argv if word[:2] == "--"}
    for word, path in itertools.pairwise(argv):
        if word == "--config":
            written |= {name: f"{name} in {path}" for name in _names_in(Path(path))}
    return {name.split(".")[0].replace("_", "-"): source for name, source in written.items()}


def _names_in(config: Path) -> list[str]:
    try:
        table = yaml.safe_load(config.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read --config {config}: {error}") from None
    return [str(name) for name in table] if isinstance(table, dict) else []


def _source_of(option: str, given: dict[str, str]) -> str | None:
    """vLLM takes any unambiguous start of an option's name for the option."""
    return next((given[name] for name in given if len(name) > 3 and option.startswith(name)), None)
