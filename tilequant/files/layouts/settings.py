"""A checkpoint's quantization config, and what in it is not understood."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from tilequant.files.entries import quoted
from tilequant_kernels.jit.lock_free import cached_property

from .known_settings import ANY, KNOWN, Rules

_LAYER_TABLES = "config_groups", "dynamic", "extra_config", "quantized_layers"


class Settings(dict[str, Any]):
    """Layers share one, so whatever is worked out from it is worked out once.

    A checkpoint may hold several `copies` of its config. Later ones override earlier ones.
    """

    def __init__(self, *copies: Mapping[str, Any], tensors: Container[str] = ()) -> None:
        self._copies = [_flattened(copy) for copy in copies]
        super().__init__(item for copy in self._copies for item in copy.items())
        self._tensors = tensors
        self._choices: dict[str, list[Any]] = {}

    @cached_property
    def method(self) -> str:
        """MLX and older ModelOpt configs have no `quant_method`, but are known by their keys."""
        method = str(self.get("quant_method") or "").lower()
        if method.startswith("modelopt") or (not method and "quant_algo" in self):
            return "modelopt"
        return "mlx" if not method and "bits" in self else method.replace("_round", "-round")

    def choices(self, key: str) -> list[Any]:
        """The values that `key` has for the model, or for any of its layers.

        Configs pick layers by regular expression and by class, which a file does not record.
        So a reader takes the one choice that fits its layer's shapes.
        """
        if key not in self._choices:
            found = (group[key] for group in (self, *self.layer_groups) if key in group)
            self._choices[key] = list({repr(value): value for value in found}.values())
        return self._choices[key]

    @cached_property
    def layer_groups(self) -> list[dict[str, Any]]:
        tables = [self[key] for key in _LAYER_TABLES if isinstance(self.get(key), dict)]
        groups = [group for table in tables for group in table.values() if isinstance(group, dict)]
        weights = (group.get("weights", group) for group in groups)
        return [group for group in weights if isinstance(group, dict)]

    @cached_property
    def refusal(self) -> str | None:
        """Why no layer can be read, if a key that picks the packing has an unknown value."""
        for key, rule in KNOWN.get(self.method, {}).items():
            if isinstance(rule, tuple) and any(_unknown({key: self.get(key)}, {key: rule})):
                return (
                    f"its {key} asks for the {quoted(self[key])} layout, which is not read. "
                    f"Known values are {', '.join(rule)}."
                )
        return None

    @cached_property
    def unknown(self) -> list[str]:
        """Each setting that is not understood, as `path = value`."""
        if self.method not in KNOWN:
            return [f"quant_method = {quoted(self['quant_method'])}"]
        rules = KNOWN[self.method]
        if self.method == "mlx":  # it keeps each layer's own settings under that layer's name
            layers = (key for key in self if "." in key or f"{key}.weight" in self._tensors)
            rules = rules | dict.fromkeys(layers, rules)
        # The same setting is often repeated for every layer, and once is enough.
        found = {
            (path[-1], quoted(value)): f"{quoted('.'.join(path))} = {quoted(value)}"
            for path, value in _unknown(self, rules)
        }
        return list(found.values())

    @cached_property
    def conflicts(self) -> list[str]:
        """Each key that picks the packing and is given several values, as `key = a and b`."""
        rules = KNOWN.get(self.method, {})
        keys: list[tuple[str, ...]] = [(key,) for key in rules if isinstance(rules[key], tuple)]
        if self.method == "gptq":  # whose one choice of packing has two names
            keys = [("checkpoint_format", "format")]
        return [
            f"{names[0]} = {' and '.join(map(quoted, values))}"
            for names in keys
            if len(values := self._values_of(names)) > 1
        ]

    def _values_of(self, keys: Sequence[str]) -> list[str]:
        return sorted({str(it[key]).lower() for it in self._copies for key in keys if it.get(key)})

    def online_transforms(self) -> Iterator[tuple[Any, Any]]:
        """The place and targets of each of compressed-tensors' transforms that weights lack."""
        config = self.get("transform_config") or {"config_groups": {}}
        try:
            for scheme in config["config_groups"].values():
                for use in scheme.get("apply", ()):
                    if use["location"] not in ("weight_input", "weight_output"):
                        yield use["location"], use["targets"]
        except (AttributeError, KeyError, TypeError):
            yield "unknown", config


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(config)
    if isinstance(flat.get("quantization"), dict):  # as in ModelOpt's hf_quant_config.json
        flat |= flat.pop("quantization")
    return flat


def _unknown(table: Mapping[str, Any], rules: Rules) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        rule = rules.get(key, rules.get("*", ()))
        if rule is ANY or value in (None, "", [], {}):
            continue
        if isinstance(rule, tuple):
            if str(value).lower() not in rule:
                yield (key,), value
        elif isinstance(value, dict):
            yield from (((key, *path), found) for path, found in _unknown(value, rule))
        elif not isinstance(value, bool):  # a flag can stand for a layer's table
            yield (key,), value
