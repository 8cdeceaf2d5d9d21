"""Which settings of a config were derived, and when to derive them again.

The record, `[derived]` in config.toml, holds a digest of each derived value, which reveals an edit, and
digests of the inputs: the given settings and the fingerprint.
"""

from collections.abc import Iterable
from dataclasses import asdict, fields, replace

from mafqi.config.parsing import compute_digest, encode_arguments
from mafqi.config.settings import RUNTIME_FIELDS, Config


def get_derived_settings(config: Config) -> set[str]:
    """The settings that were derived, and have not been edited since."""
    record = config.to_dict()["derived"] or {}
    return {
        name
        for name, value in asdict(config).items()
        if name in record and record[name] == compute_digest(value)
    }


def record_derived_settings(
    config: Config, names: Iterable[str], fingerprint: dict[str, str] | None = None
) -> Config:
    """Mark the settings `names` of a resolved config as derived."""
    record = {name: compute_digest(getattr(config, name)) for name in sorted(names)}
    given = _list_inputs(record)
    inputs = {"given_names": " ".join(given), "given_values": _digest_settings(config, given)}
    if fingerprint is not None:
        inputs["fingerprint"] = compute_digest(fingerprint)
    return replace(config, derived=inputs | record)


def reset_stale_settings(
    config: Config, overrides: Iterable[str] = (), fingerprint: dict[str, str] | None = None
) -> Config:
    """Reset the derived settings to their defaults if any of their inputs has changed.

    Otherwise they keep their values, so that a saved config repeats its run even after an upgrade.
    `overrides` are the settings that the caller has set. They count as given, whatever their values.
    """
    record, derived = config.to_dict()["derived"], get_derived_settings(config)
    if not record:
        return config
    given, names = record.get("given_names", "").split(), derived - set(overrides)
    # The remaining settings were edited, or were added in a later version.
    remaining = set(_list_inputs(derived)) - set(given)
    if (
        record.get("given_values") == _digest_settings(config, given)
        and (fingerprint is None or record.get("fingerprint") in (None, compute_digest(fingerprint)))
        and all(name not in record and getattr(config, name) == getattr(Config(), name) for name in remaining)
    ):
        return record_derived_settings(config, names, fingerprint)
    return replace(config, derived=None, **{name: getattr(Config(), name) for name in names})


def _list_inputs(derived: Iterable[str]) -> list[str]:
    return [
        setting.name for setting in fields(Config) if setting.name not in (*derived, *RUNTIME_FIELDS, "seed")
    ]


def _digest_settings(config: Config, names: list[str]) -> str:
    values = {name: getattr(config, name, None) for name in names}
    return compute_digest({k: encode_arguments(v) if isinstance(v, dict) else v for k, v in values.items()})
