import json

import pytest
import torch

from fiar.bench import attention, attention_plan


def test_dispatch_report(capsys):
    assert attention.main(["dispatch", "--repeats", "3", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["rules"] for row in rows] == ["0.35", "0.27-v1", "0.27-v2"]
    assert all(row["time_us"] > 0 for row in rows)
    attention.main(["dispatch", "--repeats", "3"])
    header, *lines = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["#", *rows[0]]
    assert [len(line) for line in lines] == [3] * 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "--batch", "4", "0"], "--batch must be from 1"),
        (["dispatch", "--repeats", "0"], "--repeats must be from 1"),
        (["plan"], "needs a CUDA GPU"),
    ],
)
def test_refusals(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        attention.main(arguments)
    assert cause in capsys.readouterr().err


def test_plan_rows(any_gpu, monkeypatch):
    if any_gpu.device == "cpu":  # no kernel can run
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: any_gpu.hold())
        monkeypatch.setattr(attention_plan, "_outputs", lambda *_: [torch.zeros(1)] * 3)
    rows = list(attention_plan.measure([4], 3, any_gpu.device))
    assert [(row["entry"], row["implementation"]) for row in rows] == [
        (entry, implementation)
        for entry in ("plan", "fast_decode_plan")
        for implementation in ("stock", "pageable", "events")
    ]
    assert not any(row["wrong"] for row in rows)
    assert rows[0]["ratio_to_stock"] == 1
