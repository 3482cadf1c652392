"""`Config`: what transformers' `from_pretrained` takes, and what config.json records."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilequant.core.format import Format
from tilequant.ops.dispatch import checked_options
from tilequant.torch.planning import Request

METHOD = "tilequant"
Formats = str | Format | Mapping[str, str | Format | None] | None


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """A `quantization_config`, which quantizes float weights as they load.

    The arguments are those of `tilequant.torch.quantize_`. With no `format`, floats stay.

    >>> tq.transformers.Config("q4_k_m", activations="int8").format
    'q4_k_m'
    """

    def __init__(
        self,
        format: Formats,
        *,
        method: str | None = None,
        activations: str | None = None,
        exclude: str | Iterable[str] = (),
    ) -> None:
        self.quant_method, self.format, self.method = METHOD, format, method
        self.activations = checked_options("Config", activations, None).activations
        self.exclude = [exclude] if isinstance(exclude, str) else [*exclude]
        self._gguf: str | None = None  # transformers lets only its own quantizer see one
        self._request()

    def _request(self) -> Request | None:
        if self.format is None:
            return None
        return Request("Config", self.format, self.method, self.exclude)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """As JSON. Saved weights describe themselves, so `format` is only for people to read."""
        format: Any = self.format and str(self.format)
        if isinstance(self.format, Mapping):
            format = {pattern: one and str(one) for pattern, one in self.format.items()}
        names = "quant_method", "method", "activations", "exclude"
        return {"format": format, **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> "Config":
        """The inverse of `to_dict`."""
        options = config_dict.keys() & {"method", "activations", "exclude"}
        config = cls(None, **{name: config_dict[name] for name in options})
        config.format = config_dict.get("format")
        return config
