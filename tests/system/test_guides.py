"""Each guide runs as written and prints what it shows. Its claim is then held against plain torch,
ExecuTorch's runtime or Arm's compiler."""

import re
import sys
from pathlib import Path

import pytest
import torch
from evidence import sheets
from executorch.runtime import Runtime

sys.path.append(str(Path(__file__).parents[2] / "docs"))

import samples


def follow(guide, tolerance=0.1):
    """The guide's variables, and the lines of output that it shows."""
    page, names = samples.GUIDES / f"{guide}.md", {}
    pairs = samples.run(page, names)
    samples.assert_printed(pairs, tolerance)
    assert {path.name for path in Path("out").glob("*.png")} <= set(
        re.findall(r"\w+\.png(?=\" width|\))", page.read_text("utf-8"))
    )
    return names, "".join(shown for shown, _ in pairs)


def figures(pattern, text):
    return [float(each.replace(",", "")) for each in re.search(pattern, text).groups()]


def decibels(found, expected):
    return 10 * (expected.square().sum() / (found - expected).square().sum()).log10().item()


def test_every_guide_has_a_test():
    tests = {f"test_{page.stem.replace('-', '_')}" for page in samples.GUIDES.glob("*.md")}
    assert len(tests) == 5 and tests <= set(globals())


def test_review():
    names, _ = follow("review")
    assert "**Better" in Path("out/pr.md").read_text("utf-8") and Path("out/pr.svg").exists()
    batch = names["batches"][-1]
    with torch.no_grad():
        expected, broken = (names[key].module()(*batch) for key in ("float_program", "broken"))
    program = Runtime.get().load_program("model.pte")
    (shipped,) = program.load_method("forward").execute(batch)
    assert torch.cosine_similarity(broken, expected).mean() < 0.8
    assert torch.cosine_similarity(shipped, expected).mean() > 0.95


def test_qualcomm():
    names, shown = follow("qualcomm", tolerance=0.2)
    with torch.no_grad():
        expected, narrow, wide = (
            module(*names["unseen"])[0] for module in map(names.get, ("model", "narrow", "wide"))
        )
    found = [decibels(narrow, expected), decibels(wide, expected)]
    assert found == pytest.approx(figures(r"Better: SQNR (\S+) dB → (\S+) dB", shown), rel=0.2)
    assert [row["cause_kind"] for row in sheets("out/narrow.xlsx")["Blame"][:4]] == ["outliers"] * 4
    # The worst row's op now rounds to 65,536 levels.
    worst = names["found"].tensors[0].name
    for key, top in (("narrow", 255), ("wide", 65_535)):
        (node,) = (node for node in names[key].graph.nodes if node.name == worst)
        assert [quantize.args[4] for quantize in node.users] == [top]


def test_training():
    # Rounding to three levels lets another CPU's training take another path.
    names, shown = follow("training", tolerance=0.3)
    images, labels = names["held_out"].values()
    before, after = (
        100 * (names[key](images).argmax(1) == labels).float().mean().item()
        for key in ("calibrated", "trained")
    )
    assert [before, after] == pytest.approx(figures(r"accuracy (\S+)% → (\S+)%", shown), rel=0.3)
    assert after > before + 20
    weights = [each for each in names["trained"].buffers() if each.dtype == torch.int8]
    assert [each.unique().tolist() for each in weights] == [[-1, 0, 1]] * 2


def test_language_model():
    names, shown = follow("language-model", tolerance=0.2)
    assert figures(r"model.pte has ([\d,]+) bytes", shown) == pytest.approx(
        [Path("model.pte").stat().st_size], rel=0.05
    )
    # Token by token, the file's cache gives what the float model gives for the whole prompt.
    tokens, positions = names["inputs"]["prefill"][0]
    program = Runtime.get().load_program("model.pte")
    decode = program.load_method("decode")
    steps = [
        decode.execute((tokens[:, [i]], positions[[i]]))[0].clone() for i in range(len(positions))
    ]
    found = decibels(torch.cat(steps, 1), names["model"](tokens, positions))
    assert [found] == pytest.approx(figures(r"prefill: .* dB → (\S+) dB", shown), abs=2)


def test_microcontroller(capfd):
    _, shown = follow("microcontroller", tolerance=0.02)
    large, small = (int(each.replace(",", "")) for each in re.findall(r"needs ([\d,]+)", shown))
    assert large > 2 * 256_000 and small < 256_000 and Path("small.pte").stat().st_size < 64_000
    reported = re.findall(r"Total SRAM used +([\d.]+) KiB", capfd.readouterr().out)
    scratch = [int(each.replace(",", "")) / 1024 for each in re.findall(r"([\d,]+) of scr", shown)]
    assert scratch == pytest.approx([float(each) for each in reported], rel=0.02)
    # The image spans 0 to 1.
    port = sheets("out/small.xlsx")["Ports"][0]
    assert (port["dtype"], port["zero_point"]) == ("int8", -128)
    assert port["scale"] == pytest.approx(1 / 255, rel=0.01)
