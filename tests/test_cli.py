import pytest

import tilequant as tq
from tilequant import bench
from tilequant.cli import main


def test_info_names_the_processor_and_the_formats(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert tq.devices()[0].isa in printed
    assert all(name in printed for name in tq.FORMATS)


def test_bench_gives_size_error_and_speed_after_showing_progress(capsys, monkeypatch):
    monkeypatch.setattr(bench, "SECONDS", 0)
    assert main(["bench", "--formats", "Q4_0", "--shape", "512", "1024"]) == 0
    printed, progress = capsys.readouterr()
    assert "compiling" in progress
    rows = [line.split() for line in printed.splitlines() if line.split()[:1] == ["q4_0"]]
    assert [row[1:3] for row in rows] == [["float32", "0.3"], ["int8", "0.3"]]
    assert all(7 < float(row[3].rstrip("%")) < 10 and row[4].endswith("x") for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--formats", "[bold]q9[/]"], "no format is named '[bold]q9[/]'"),
        (["--shape", "8", "40"], "multiple of 32"),
        (["--shape", "0", "32"], "must be positive"),
        (["--threads", "0"], "but got 0"),
    ],
)
def test_bad_options_get_one_plain_line(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
