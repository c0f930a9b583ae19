"""Tries each `plan_entry` of a workbook on the graph that the real quantizer annotates.

Every node gets a tag before conversion, which export keeps. So the node of a row is known without
any of our own naming.
"""

import json

import torch
from evidence import sheets
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

import torchgraphviz as tgv
from torchgraphviz.jobs.suggest.naming import Names

ANNOTATION = "quantization_annotation"


class Watching(Quantizer):
    """Calls `watch` on the model once the real quantizer has annotated it."""

    def __init__(self, quantizer, watch):
        self.quantizer, self.watch = tgv.Plan().apply(quantizer), watch

    def transform_for_annotation(self, model):
        return self.quantizer.transform_for_annotation(model)

    def annotate(self, model):
        self.quantizer.annotate(model)
        for number, node in enumerate(model.graph.nodes):
            node.meta["custom"] = {**node.meta.get("custom", {}), "tag": number}
        self.watch(model)
        return model

    def validate(self, model):
        pass


class Idle(Quantizer):
    """Leaves the annotations that are there, so that only the plan changes them."""

    def annotate(self, model):
        return model

    def validate(self, model):
        pass


def prepared(model, inputs, quantizer):
    return prepare_pt2e(torch.export.export(model, inputs).module(check_guards=False), quantizer)


def converted(model, inputs, quantizer, batches=None):
    observed = prepared(model, inputs, quantizer)
    with torch.no_grad():
        for batch in batches or [inputs]:
            observed(*batch)
    return torch.export.export(convert_pt2e(observed), inputs)


def try_every_entry(model, inputs, make_quantizer, action):
    """The workbook, and how many different entries it has. Raises if one is wrong."""
    program = converted(model, inputs, Watching(make_quantizer(), lambda model: None))
    torch.export.save(program, "entries.pt2")
    book = sheets(tgv.draw_graph("entries.pt2", "entries.xlsx").files["xlsx"])
    tags = {node.name: node.meta.get("custom", {}).get("tag") for node in program.graph.nodes}
    names = {row["id"]: row["name"] for row in book["Ops"]}
    wanted = {
        (row["plan_entry"], tags[names[row["id"].partition(".")[0]]])
        for row in book["Activations"] + book.get("Layers", [])
        if row["plan_entry"]
    }
    assert {row["plan_entry"] for row in book["Weights"]} <= {None, *dict(wanted)}

    def try_them(annotated):
        nodes, names = list(annotated.graph.nodes), Names(annotated)
        before = {node: node.meta[ANNOTATION] for node in nodes if ANNOTATION in node.meta}
        for entry, tag in wanted:
            plan = tgv.Plan([json.loads(entry) | {"action": action}])
            assert names.nodes(plan.changes[0], 0) == [nodes[tag]], entry
            plan.apply(Idle()).annotate(annotated)
            assert specs(nodes[tag].meta.get(ANNOTATION)) != specs(before[nodes[tag]]), entry
            for node, annotation in before.items():
                node.meta[ANNOTATION] = annotation

    prepared(model, inputs, Watching(make_quantizer(), try_them))
    return book, len(wanted)


def specs(annotation):
    return annotation and [*annotation.input_qspec_map.values(), annotation.output_qspec]
