"""`tilequant evaluate`, against transformers' own loss and torch's KL on decoded weights."""

from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers", "5.27")
import tokenizers  # noqa: E402
import torch  # noqa: E402

from test_cli import json_from, paths_in  # noqa: E402
from tilequant.cli import main  # noqa: E402
from tilequant.transformers import from_pretrained  # noqa: E402
from tiny_transformers import tiny  # noqa: E402

LLAMA, IDS = "LlamaForCausalLM", [3 + at * at % 50 for at in range(40)]
COMMAND = "evaluate", "$q4_0^", "--against", "base", "--text", "text.txt", "--context", "16"


def save_tokenizer(starts):
    vocabulary = {f"w{at}": at for at in range(60)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if starts:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            "w59 $A", special_tokens=[("w59", 59)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w59")
    tokenizer.save_pretrained("base")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(LLAMA).save_pretrained("base")
    save_tokenizer(False)
    from_pretrained("base", format="q4_0").save_pretrained(COMMAND[1])
    Path("text.txt").write_text("\r\n".join(f"w{one}" for one in IDS), encoding="utf-8-sig")


@pytest.mark.parametrize("starts", [False, True])
@torch.no_grad()
def test_the_figures(capsys, starts):
    save_tokenizer(starts)
    found, base, twin = json_from(capsys, *COMMAND), tiny(LLAMA), tiny(LLAMA)
    packed = from_pretrained(COMMAND[1]).named_parameters(remove_duplicate=False)
    twin.load_state_dict({name: w + 0 for name, w in packed})
    rows = [
        torch.tensor([[59] * starts + one.tolist()]) for one in torch.tensor(IDS).split(16 - starts)
    ]
    count = sum(row.numel() - 1 for row in rows)
    assert found["tokens"] == count
    for model, result in (base, found["base"]), (twin, found["models"][0]):
        loss = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows) / count
        assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    p, q = (
        torch.cat([model(row).logits[0, :-1].double().log_softmax(-1) for row in rows])
        for model in (base, twin)
    )
    kl = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert result["kl"] == pytest.approx(kl.item(), rel=1e-2)
    assert result["agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean())
    pinned = Path(__file__).with_name("json_keys.txt").read_text().splitlines()
    assert paths_in(found, "evaluate") == {one for one in pinned if one.startswith("evaluate.")}


def test_a_base_that_gives_nan_is_no_perfect_match(capsys):
    (base := tiny(LLAMA)).model.norm.weight.data[0] = torch.nan
    base.save_pretrained("base")
    assert json_from(capsys, *COMMAND)["models"][0]["kl"] == "nan"


def test_a_table_and_a_plot_of_several(capsys):
    pytest.importorskip("matplotlib")
    assert main(["evaluate", "base", *COMMAND[1:], "--plot"]) == 0
    _, _, same, packed, _ = capsys.readouterr().out.splitlines()
    assert same.split()[-2:] == ["0.0000", "100.0%"]
    assert packed.startswith(COMMAND[1])
    assert Path("quality.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"", (), "fewer than two tokens"),
        ("w3 w4".encode("utf-16"), (), "not text in UTF-8"),
        (b"w3 w4", ("--context", "1"), "2 or more"),
        (b"w3 w4", ("--context", "10000000"), "positions"),
        (b"w3 w4", ("--against", "other"), "tokens, but other has 96"),
        (b"w3 w4", ("--against", "vision"), "not a causal language model"),
    ],
)
def test_refusals(capsys, text, options, message):
    Path("text.txt").write_bytes(text)
    tiny(LLAMA, vocab_size=96).save_pretrained("other")
    tiny("ViTForImageClassification").save_pretrained("vision")
    assert main([*COMMAND, *options]) == 1
    assert message in capsys.readouterr().err
