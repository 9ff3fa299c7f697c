"""What to tell people of two identities that share no KV."""

from collections.abc import Mapping


def differences(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    """The names of the fields that differ, without those that follow from another's difference."""
    names = [name for name in {**one, **other} if one.get(name) != other.get(name)]
    if "dtype" in names:
        names = [name for name in names if name != "layout"]
    if "config.engine" in names:  # each engine and version has hundreds of settings of its own
        names = [n for n in names if n == "config.engine" or not n.startswith("config.")]
    return names
