"""torch's private names are where `torch_compat` expects them."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tilequant.interop import torch_compat

torch = pytest.importorskip("torch")
RAW_STREAM = torch_compat.RAW_STREAM.rpartition(".")[2]


def naming(name):
    return re.escape(f"torch {torch.__version__.partition('+')[0]}") + f".* has no .*{name}"


def test_the_fast_stream_reader_is_still_there():
    """Builds without CUDA lack the function, but their type stubs list it."""
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    is_there = hasattr(torch._C, RAW_STREAM) if torch.version.cuda else RAW_STREAM in stubs
    assert is_there, f"torch {torch.__version__} has no {torch_compat.RAW_STREAM}"


def test_streams_are_read_by_the_public_call_when_the_private_one_is_gone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda n: SimpleNamespace(cuda_stream=70 + n))
    monkeypatch.setattr(torch._C, RAW_STREAM, lambda n: 50 + n, raising=False)
    assert torch_compat.current_stream_reader()(1) == 51
    monkeypatch.delattr(torch._C, RAW_STREAM)
    assert torch_compat.current_stream_reader()(1) == 71


@pytest.mark.parametrize("method", torch_compat.OVERRIDDEN_METHODS)
def test_a_method_that_we_override_is_there_or_is_named(method, monkeypatch):
    bases = torch_compat.ExtraWeights, torch.nn.Module
    type("Layer", bases, {})
    monkeypatch.delattr(torch.nn.Module, method)
    with pytest.raises(ImportError, match=naming(method)):
        type("Layer", bases, {})


@pytest.mark.parametrize("table", [*torch_compat.HOOK_TABLES, "_buffers"])
def test_a_table_that_we_read_is_there_or_is_named(table):
    use = torch_compat.unshare_buffers if table == "_buffers" else torch_compat.has_hooks
    module = torch.nn.Identity()
    assert not use(module)
    del vars(module)[table]
    with pytest.raises(ImportError, match=naming(table)):
        use(module)


@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "full_backward", "full_backward_pre", "backward"]
)
def test_each_kind_of_hook_is_seen(kind):
    getattr(module := torch.nn.Identity(), f"register_{kind}_hook")(print)
    assert torch_compat.has_hooks(module)


def test_layers_that_the_first_release_pickled_still_work():
    stored = torch.load(Path(__file__).parent / "pickles/v1-torch-layers.pt", weights_only=False)
    layers, values = stored["layers"], stored["values"]
    assert layers.head.weight is layers.table.weight
    layers.double().float().load_state_dict(layers.state_dict())
    x = layers.table(torch.arange(4))
    assert torch.equal(x, values["table"])
    torch.testing.assert_close(layers.head(x), x @ values["head"].T + layers.head.bias)
    expected = x @ values["window"][:, 0, 0].T + layers.window.bias
    torch.testing.assert_close(layers.window(x[..., None, None])[..., 0, 0], expected)


def test_pickled_parameters_and_their_hooks_still_work():
    path = Path(__file__).parent / "pickles/v1-torch-parameters.pt"
    stored = torch.load(path, weights_only=False)
    layers, values = stored["layers"], stored["values"]
    assert layers.head.weight is layers.table.weight
    assert "window.weight.tilequant" in layers.state_dict()
    layers.load_state_dict(layers.state_dict())
    assert all(torch.equal(w, values[name]) for name, w in layers.named_parameters())
    x = torch.ones(32, 3)
    expected = torch.conv1d(x, values["window.weight"], values["window.bias"])
    torch.testing.assert_close(layers.window(x), expected)
