"""Seeded random models, quantized by the real XNNPACK and QNN quantizers, and invariants on them.

The suite runs a few seeds. For more: `python tests/random_models.py FIRST LAST [INVARIANT ...]`.

The oracle runs the program with torch and notes what reaches each dequantize. It names a weight by
the float parameter that its dequantized values are nearest to, and shares no code with the package.
"""

import copy
import logging
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import openpyxl
import torch
from tiny import xnnpack_quantizer
from torch import nn
from torch.nn import functional as F
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

W = 8  # every value is [batch, W, W], so that any step can follow any other

LAYERS = {
    "linear": lambda r: nn.Linear(W, W, bias=r.random() < 0.7),
    "conv1d": lambda r: nn.Conv1d(W, W, 3, padding=1, groups=r.choice([1, 2, W])),
    "conv2d": lambda r: nn.Conv2d(W, W, (3, 1), padding=(1, 0), bias=r.random() < 0.7),
    "deconv": lambda r: nn.ConvTranspose2d(W, W, 1),
    "convbn": lambda r: nn.Sequential(nn.Conv2d(W, W, 1, bias=r.random() < 0.5), nn.BatchNorm2d(W)),
    "norm": lambda r: nn.LayerNorm(W),
    "prelu": lambda r: nn.PReLU(W),
    "embed": lambda r: nn.Embedding(W, W),
    "functional": lambda r: Functional(),
    "two_weights": lambda r: TwoWeights(),
}
PLAIN = {
    "relu": lambda a, b: a.relu(),
    "relu_": lambda a, b: (a + b).relu_(),
    "add": lambda a, b: a + b,
    "add_": lambda a, b: (a * b).add_(b),
    "self_add": lambda a, b: a + a,
    "mul": lambda a, b: a * b,
    "sub": lambda a, b: a - b,
    "add_number": lambda a, b: a + 1.5,
    "mul_number": lambda a, b: a * 0.25,
    "sigmoid": lambda a, b: a.sigmoid(),
    "gelu": lambda a, b: F.gelu(a),
    "hardtanh": lambda a, b: F.hardtanh(a),
    "softmax": lambda a, b: a.softmax(-1),
    "transpose": lambda a, b: a.transpose(1, 2),
    "permute": lambda a, b: a.permute(0, 2, 1).contiguous(),
    "view": lambda a, b: a.reshape(-1, W * W).view(-1, W, W),
    "cat": lambda a, b: torch.cat([a[:, : W // 2], b[:, W // 2 :]], 1),
    "cat_empty": lambda a, b: torch.cat([a, b[:, :0]], 1),
    "chunk": lambda a, b: torch.cat(a.chunk(2, -1)[::-1], -1),
    "unbind": lambda a, b: torch.stack(a.unbind(1), 2),
    "bmm": lambda a, b: a @ b,
    "mean": lambda a, b: a - b.mean(-1, keepdim=True),
    "scalar": lambda a, b: a * b.mean(),
    "pool": lambda a, b: F.max_pool2d(a.unsqueeze(1), 3, 1, 1).squeeze(1),
    "where": lambda a, b: torch.where(a > 0, a, b),
    "cast": lambda a, b: a.double().to(b.dtype),
    "cast_int": lambda a, b: (a * 4).to(torch.int16).to(b.dtype),
    "slice_write": lambda a, b: write_slice(a, b),
    "sort": lambda a, b: a.sort(-1)[0],
    "dropout": lambda a, b: F.dropout(a, 0.1, False),
    "pad": lambda a, b: F.pad(a, (1, 0))[..., :W],
}
OTHER = ["again", "tied", "parameter", "scalar_buffer", "state"]
OUTPUTS = ["one", "one", "tuple", "dict", "repeat", "input", "argmax", "scalar", "empty", "none"]
QUANTIZERS = ["x", "x_channel", "x_channel", "x_dynamic", "q8", "q8_tensor", "q16", "q16a4"]


def write_slice(a, b):
    out = a.clone()
    out[:, :2] = b[:, :2]
    return out


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(W, W) / 3)

    def forward(self, x):
        return F.linear(x, self.kernel)


class TwoWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(W, W) / 3) for _ in "12")

    def forward(self, x):
        return F.linear(F.linear(x, self.up).relu(), self.down)


class RandomModel(nn.Module):
    def __init__(self, r, kinds):
        super().__init__()
        self.steps, self.layers, self.inputs = [], nn.ModuleDict(), r.choice([1, 1, 2])
        for i in range(r.randint(2, 8)):
            count = self.inputs + i
            a = count - 1 if r.random() < 0.75 else r.randrange(count)
            kind, key = r.choice(kinds), f"m{i}"
            earlier = [s for s in self.steps if s[0] in LAYERS]
            linears = [s for s in earlier if s[0] == "linear"]
            if kind == "again" and earlier:
                kind, key = r.choice(earlier)[:2]
            elif kind in ("again", "tied"):
                self.layers[key] = nn.Linear(W, W)
                if kind == "tied" and linears:
                    self.layers[key].weight = self.layers[r.choice(linears)[1]].weight
                kind = "linear"
            elif kind in LAYERS:
                self.layers[key] = LAYERS[kind](r)
            elif kind == "parameter":
                setattr(self, key, nn.Parameter(torch.randn(W, W)))
            elif kind in ("scalar_buffer", "state"):
                self.register_buffer(key, torch.rand(() if kind == "scalar_buffer" else (W,)) + 0.5)
            self.steps.append((kind, key, a, r.randrange(count)))
        self.output, self.other = r.choice(OUTPUTS), r.randrange(len(self.steps))
        for layer in self.modules():
            if isinstance(layer, nn.LayerNorm | nn.PReLU):
                for p in layer.parameters():
                    nn.init.uniform_(p, 0.2, 1.5)

    def forward(self, x, y=None):
        values = [x] if y is None else [x, y]
        for kind, key, a, b in self.steps:
            a, b = values[a], values[b]
            if kind in PLAIN:
                out = PLAIN[kind](a, b)
            elif kind in ("conv2d", "deconv", "convbn"):
                out = self.layers[key](a.unsqueeze(-1)).squeeze(-1)
            elif kind == "embed":
                out = self.layers[key](a.argmax(-1))
            elif kind in LAYERS:
                out = self.layers[key](a)
            elif kind == "state":
                getattr(self, key).add_(a.detach().mean((0, 1)))
                out = a + getattr(self, key)
            else:
                out = a * getattr(self, key)
            values.append(out)
        last, other = values[-1], values[self.inputs + self.other]
        if self.output == "dict":
            return {"last": last, "other": other}
        second = {
            "tuple": lambda: other, "repeat": lambda: last, "input": lambda: x, "none": lambda: None,
            "argmax": lambda: other.argmax(-1), "scalar": lambda: other.sum(), "empty": lambda: other[:, :0],
        }.get(self.output)  # fmt: skip
        return (last, second()) if second else last


def make_quantizer(name, model):
    if name.startswith("x"):
        return xnnpack_quantizer(model, is_per_channel=name != "x", is_dynamic=name == "x_dynamic")
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    dtype = {"q16": QuantDtype.use_16a8w, "q16a4": QuantDtype.use_16a4w}.get(
        name, QuantDtype.use_8a8w
    )
    quantizer, by_channel = QnnQuantizer(), name != "q8_tensor"
    quantizer.set_default_quant_config(
        dtype, is_conv_per_channel=by_channel, is_linear_per_channel=by_channel
    )
    return quantizer


def build(seed):
    """Returns a description, the float model, its inputs and the quantized ExportedProgram."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(
        r, [*LAYERS, *LAYERS, "linear", "linear", *PLAIN, *OTHER, "again", "tied"]
    ).eval()
    dtype = r.choice([torch.float32] * 6 + [torch.bfloat16, torch.float16])
    quantizer, is_dynamic, fold = r.choice(QUANTIZERS), r.random() < 0.3, r.random() < 0.85
    model.to(dtype)
    inputs = tuple(torch.randn(3, W, W, dtype=dtype) for _ in range(model.inputs))
    shapes = tuple({0: torch.export.Dim.AUTO} for _ in inputs) if is_dynamic else None
    about = f"{quantizer} {dtype} dynamic={is_dynamic} fold={fold} {model.output} {[s[0] for s in model.steps]}"
    exported = torch.export.export(copy.deepcopy(model), inputs, dynamic_shapes=shapes)
    prepared = prepare_pt2e(exported.module(check_guards=False), make_quantizer(quantizer, model))
    with torch.no_grad():
        prepared(*inputs)
    program = torch.export.export(
        convert_pt2e(prepared, fold_quantize=fold), inputs, dynamic_shapes=shapes
    )
    return about, model, inputs, program


def run_flat(program, inputs):
    """The value of every node, with the program's state left alone."""
    stored, given, seen = {**program.state_dict, **program.constants}, iter(inputs), {}
    flat = [
        (stored[s.target] if s.target else next(given)).detach().clone()
        for s in program.graph_signature.input_specs
    ]

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node):
            out = super().run_node(node)
            seen[node] = out.clone() if isinstance(out, torch.Tensor) else out
            return out

    with torch.no_grad():
        seen[program.graph.output_node()] = Recorder(program.graph_module).run(*flat)
    return seen


def numbers(value):
    return tuple(torch.as_tensor(value, dtype=torch.float64).flatten().tolist())


def true_scales(program, model, seen):
    """Yields the names that a tensor may go by, and the scales and zero points of its dequantize."""
    floats = {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}
    stored = {s.arg.name for s in program.graph_signature.input_specs if s.target}
    for node in program.graph.nodes:
        target = str(node.target)
        if "dequantize_per" not in target or target.endswith(".tensor"):
            continue
        scale, zero = (seen[a] if isinstance(a, torch.fx.Node) else a for a in node.args[1:3])
        source = node.args[0]
        while "quantize_per" in str(source.target):
            source = source.args[0]
        names = {source.name}
        if source.name in stored:
            real, step = seen[node].double(), max(numbers(scale))
            names = {
                name for name, p in floats.items()
                if p.shape == real.shape and (p.double() - real).abs().max() <= 0.51 * step + 0.01 * p.abs().max()
            }  # fmt: skip
            if not names or real.abs().max() < 2 * step:
                continue
        elif "getitem" in source.name:
            continue
        yield names, numbers(scale), numbers(0 if zero is None else zero)


def sheets(path):
    book = openpyxl.load_workbook(path, read_only=True)
    tables = {s.title: list(s.values) for s in book if s.title != "Summary"}
    book.close()
    return {
        title: [dict(zip(rows[0], row)) for row in rows[1:]]
        for title, rows in tables.items()
        if rows
    }


def listed_scales(book):
    channels, listed = defaultdict(list), defaultdict(list)
    for row in book.get("Channels", []):
        if row["index"] == 0:
            channels[row["id"]].append([])
        channels[row["id"]][-1].append((row["scale"], row["zero_point"]))
    for row in book.get("Activations", []) + book.get("Weights", []):
        if row.get("scale") is not None:
            listed[row["name"]].append([(row["scale"], row["zero_point"])])
        listed[row["name"]] += channels[row["id"]]
    return listed


def fingerprint(program):
    def plain(value):
        return (id(value), value._version) if isinstance(value, torch.Tensor) else repr(value)[:300]

    stored = {**program.state_dict, **program.constants}
    return (
        str(program.graph), str(program.graph_signature), str(program.range_constraints),
        {k: (v.dtype, v.requires_grad, repr(v.detach().flatten().tolist())) for k, v in stored.items()},
        [{k: plain(v) for k, v in n.meta.items()} for n in program.graph.nodes],
        torch.get_rng_state().tolist(), torch.is_grad_enabled(),
    )  # fmt: skip


def table_differences(a, b):
    for title in sorted({*a, *b}):
        if len(a.get(title, [])) != len(b.get(title, [])):
            yield f"{title}: {len(a.get(title, []))} rows, then {len(b.get(title, []))}"
        else:
            for x, y in zip(a.get(title, []), b.get(title, [])):
                yield from (
                    f"{title} {x.get('id')} {k}: {x[k]!r}, then {y.get(k)!r}"
                    for k in x
                    if x[k] != y.get(k)
                )


def invariants(model, inputs, program, folder):
    """Yields (name, function). Each function yields what is wrong."""
    seen, before, books = run_flat(program, inputs), fingerprint(program), {}

    def draws():
        tgv.draw_graph(program, folder / "live", formats="svg,xlsx,md,json,html")
        books["live"] = sheets(folder / "live.xlsx")
        yield from ()

    def scales_by_name():
        listed = listed_scales(books["live"])
        for names, scales, zeros in true_scales(program, model, seen):
            expected = list(zip(scales, zeros * len(scales) if len(zeros) == 1 else zeros))
            COUNTS["scales compared"] += 1
            if not any(expected in listed.get(name, []) for name in names):
                yield f"{sorted(names)} is listed as {[n for n, e in listed.items() if expected in e]}"

    def no_error_findings():
        yield from (str(f).split("\n")[0] for f in tgv.check(program) if f.severity == "error")

    def snapshot_same():
        tgv.draw_graph(folder / "live.json", folder / "snap", formats="xlsx,json")
        yield from table_differences(books["live"], sheets(folder / "snap.xlsx"))
        if (folder / "snap.json").read_bytes() != (folder / "live.json").read_bytes():
            yield "a snapshot of the snapshot differs"

    def archive_same():
        try:
            torch.export.save(program, folder / "model.pt2")
        except Exception:
            COUNTS["torch could not save"] += 1
            return
        tgv.draw_graph(folder / "model.pt2", folder / "saved.xlsx")
        yield from table_differences(books["live"], sheets(folder / "saved.xlsx"))
        if difference := tgv.diff(program, folder / "model.pt2"):
            yield str(difference)

    def diff_self():
        for other in (program, folder / "live.json"):
            if difference := tgv.diff(program, other):
                yield str(difference)

    def focus_ids():
        graph = tgv.read(program)
        for id in printed_ids(graph):
            COUNTS["ids focused"] += 1
            try:
                tgv.draw_graph(graph, folder / "focus.dot", focus=id)
            except tgv.TorchGraphvizError as error:
                yield f"{id}: {error}"

    def printed_ids(graph):
        return [line.split()[0] for line in str(graph).splitlines() if line.startswith("%")]

    def extract_ids():
        graph, by_name = tgv.read(program), {node.name: value for node, value in seen.items()}
        for id in printed_ids(graph):
            COUNTS["ids extracted"] += 1
            try:
                part = tgv.extract(program, id)
            except tgv.TorchGraphvizError as error:
                yield f"{id} refused: {error}"
                continue
            expected = by_name.get(graph.tensor[id].node) if id in graph.tensor else None
            got = part.module()(*(x.clone() for x in inputs))
            if isinstance(expected, torch.Tensor) and not torch.equal(
                got.double().nan_to_num(), expected.double().nan_to_num()
            ):
                yield f"{id} {graph.tensor[id].node} gives other values"

    def measure_local():
        graph = tgv.read(program)
        reference = torch.export.export(copy.deepcopy(model), inputs)
        found = tgv.measure(program, tuple(x.clone() for x in inputs), reference=reference)
        truth = defaultdict(list)
        for q in program.graph.nodes:
            if ".quantize_per" in str(q.target) and q.users:
                dq = next(iter(q.users))
                x, y = seen[q.args[0]].double(), seen[dq].double()
                truth[q.args[0].name].append(
                    float(10 * torch.log10(x.square().sum() / (x - y).square().sum()))
                )
        for t in found.tensors:
            options = truth.get(graph.tensor[t.id].node, [])
            if t.local_sqnr_db is not None and options and all(o < 90 for o in options):
                COUNTS["SQNRs compared"] += 1
                if not any(abs(o - t.local_sqnr_db) < 0.5 for o in options):
                    users = [
                        u.name
                        for n in seen
                        if n.name == graph.tensor[t.id].node
                        for q in n.users
                        for d in q.users
                        for u in d.users
                    ]
                    if not any("relu" in u or "hardtanh" in u for u in users):
                        yield f"{t.id} {t.name}: {t.local_sqnr_db:.1f} dB, not {options}"
        outputs = copy.deepcopy(model)(*inputs)
        first = (
            next(iter(outputs.values()))
            if isinstance(outputs, dict)
            else outputs[0]
            if isinstance(outputs, tuple)
            else outputs
        )
        x, y = first.detach().double(), seen[program.graph.output_node()][0].double()
        expected = float(10 * torch.log10(x.square().sum() / (x - y).square().sum()))
        if expected < 90 and not any(
            o.total_sqnr_db is not None and abs(o.total_sqnr_db - expected) < 0.1
            for o in found.outputs
        ):
            yield f"output: {[o.total_sqnr_db for o in found.outputs]}, not {expected:.1f} dB"

    def unchanged():
        after = fingerprint(program)
        yield from (f"part {i} changed" for i in (0, 1, 2, 3, 4, 6) if before[i] != after[i])

    def diff_edge():
        from executorch.exir import EdgeCompileConfig, to_edge

        try:
            edge = to_edge(
                copy.deepcopy(program), compile_config=EdgeCompileConfig(_check_ir_validity=False)
            )
        except Exception:
            COUNTS["ExecuTorch could not lower"] += 1
            return
        tgv.draw_graph(edge, folder / "edge", formats="xlsx,md,json")
        difference = tgv.diff(program, edge)
        tgv.write_diff(difference, folder / "diff", formats="md,xlsx,dot")
        yield from (
            f"{c.aspect} {c.name}: {c.old} -> {c.new}"
            for c in difference.changed
            if c.aspect in ("scale", "encoding")
        )

    def measure_total():
        """Export names nodes alike in both programs, unless a batch norm was folded or dead code dropped."""
        if any(step[0] == "convbn" for step in model.steps) or inputs[0].dtype != torch.float32:
            return
        graph, reference = tgv.read(program), torch.export.export(copy.deepcopy(model), inputs)
        if any(n.op == "call_function" and not n.users for n in reference.graph.nodes):
            return
        floats = {node.name: value for node, value in run_flat(reference, inputs).items()}
        truth = defaultdict(list)
        for q in program.graph.nodes:
            if (
                ".quantize_per" in str(q.target)
                and q.users
                and "getitem" not in (name := q.args[0].name)
            ):
                if name in floats and floats[name].shape == seen[q].shape:
                    x, y = floats[name].double(), seen[next(iter(q.users))].double()
                    truth[name].append(
                        float(10 * torch.log10(x.square().sum() / (x - y).square().sum()))
                    )
        rectified = {
            n.args[0].name
            for n in reference.graph.nodes
            if "relu" in n.name or "hardtanh" in n.name
        }
        for t in tgv.measure(
            program, tuple(x.clone() for x in inputs), reference=reference
        ).tensors:
            node = graph.tensor[t.id].node
            if (
                (options := truth.get(node))
                and node not in rectified
                and all(abs(o) < 90 for o in options)
            ):
                COUNTS["total SQNRs compared"] += 1
                if t.total_sqnr_db is None or not any(
                    abs(o - t.total_sqnr_db) < 0.1 for o in options
                ):
                    yield f"{t.id} {t.name}: {t.total_sqnr_db} dB, not {options}"

    def extract_cut():
        graph, by_name = tgv.read(program), {node.name: value for node, value in seen.items()}
        ops = [id for id in printed_ids(graph) if id in graph.op and id in graph.tensor]
        for top in ops[:-1][:: max(1, len(ops) // 4)]:
            COUNTS["cuts"] += 1
            try:
                part = tgv.extract(program, ops[-1], inputs=top)
            except tgv.TorchGraphvizError:
                COUNTS["cuts refused"] += 1
                continue
            got = part.module()(*copy.deepcopy(part.example_inputs[0]), **part.example_inputs[1])
            if not torch.equal(
                got.double().nan_to_num(), by_name[graph.tensor[ops[-1]].node].double().nan_to_num()
            ):
                yield f"{ops[-1]} from {top} {graph.tensor[top].node} gives other values"

    def diff_one_scale():
        other = copy.deepcopy(program)
        pairs = [
            n for n in other.graph.nodes if str(n.target).endswith(".quantize_per_tensor.default")
        ]
        for q in pairs[:: max(1, len(pairs) // 3)]:
            for factor in (2, 0.5):
                for node in (q, *q.users):
                    node.update_arg(1, node.args[1] * factor)
                if factor == 2:
                    COUNTS["scales doubled"] += 1
                    difference = tgv.diff(program, other)
                    got = [
                        (c.aspect, c.ratio)
                        for c in (*difference.added, *difference.removed, *difference.changed)
                    ]
                    if got != [("scale", 2)]:
                        yield f"{q.args[0].name}: {got} {difference}"

    def macs():
        from torch.utils.flop_counter import FlopCounterMode

        if program.range_constraints:
            return
        tgv.draw_graph(program, folder / "cost.xlsx")
        with FlopCounterMode(display=False) as counter:
            run_flat(program, inputs)
        if (
            got := sum(row["macs"] or 0 for row in sheets(folder / "cost.xlsx")["Ops"])
        ) != counter.get_total_flops() // 2:
            yield f"{got}, not {counter.get_total_flops() // 2}"

    def delegated():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import EdgeCompileConfig, to_edge

        try:
            edge = to_edge(
                copy.deepcopy(program), compile_config=EdgeCompileConfig(_check_ir_validity=False)
            )
            plain, lowered = tgv.read(edge), edge.to_backend(XnnpackPartitioner())
        except Exception:
            COUNTS["ExecuTorch could not lower"] += 1
            return
        tgv.draw_graph(lowered, folder / "lowered", formats="svg,xlsx,md,json,html")
        difference = tgv.diff(plain, lowered)
        changes = [
            *difference.added,
            *difference.removed,
            *(c for c in difference.changed if c.aspect != "backend"),
        ]
        yield from (f"{c.aspect} {c.name}: {c.old} -> {c.new}" for c in changes)
        yield from (f"new {f}" for f in difference.new_findings)
        tgv.measure(lowered, tuple(x.clone() for x in inputs))

    checks = [
        draws,
        scales_by_name,
        no_error_findings,
        snapshot_same,
        archive_same,
        diff_self,
        focus_ids,
    ]
    checks += [extract_ids, measure_local, measure_total, extract_cut, diff_one_scale, macs]
    checks += [unchanged, diff_edge, delegated]
    return [(check.__name__, check) for check in checks]


COUNTS = Counter()


def broken(seed, folder, names=()):
    """A description of the seed's model, and a line for each invariant that does not hold on it."""
    about, model, inputs, program = build(seed)
    lines = []
    for name, check in invariants(model, inputs, program, Path(folder)):
        if name in names or not names:
            try:
                lines += [f"{name}: {wrong}" for wrong in check()]
            except Exception:
                lines.append(f"{name}: {traceback.format_exc(limit=-2)}")
    return about, lines


def main(first, last, *names):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for seed in range(int(first), int(last)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                about, lines = broken(seed, folder, names)
            except Exception:
                COUNTS["torch could not build"] += 1
                continue
        COUNTS["models"] += 1
        if lines:
            print(f"seed {seed}: {about}", *(line[:500] for line in lines), sep="\n  ", flush=True)
    print(*(f"{count:6} {name}" for name, count in sorted(COUNTS.items())), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
