"""Many kinds of model pass through `quantize_` and a folder, with their matrices packed."""

import pytest

import tilequant as tq

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from tilequant.torch import quantize_  # noqa: E402
from tilequant.transformers import from_pretrained  # noqa: E402
from tiny_transformers import MODELS, error_of, output_of, tiny  # noqa: E402


def packed_share(model):
    matrices = [w for w in model.parameters() if w.ndim > 1]
    packed = sum(w.numel() for w in matrices if isinstance(w, tq.QuantizedTensor))
    return packed / sum(w.numel() for w in matrices)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_packed_saved_and_opened(name, tmp_path):
    model = tiny(name)
    unsaved, model._keys_to_ignore_on_save = model._keys_to_ignore_on_save, None
    model.save_pretrained(tmp_path / "floats")
    model._keys_to_ignore_on_save = unsaved
    expected = output_of(model, name)
    report = quantize_(model, "q8_0")
    assert packed_share(model) >= 0.9, report
    assert error_of(got := output_of(model, name), expected) < 0.03

    model.save_pretrained(tmp_path / "packed", max_shard_size="100KB")
    direct = from_pretrained(tmp_path / "floats", format="q8_0")
    assert direct.quantization_report == report
    for again in direct, type(model).from_pretrained(tmp_path / "packed"):
        assert type(again) is type(model)
        assert packed_share(again) == packed_share(model)
        with torch.inference_mode():
            assert torch.equal(output_of(again, name), got)
