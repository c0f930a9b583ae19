"""A measurement's summary, as the page's script reads it."""

from torchgraphviz.ir.text import printable
from torchgraphviz.jobs.measure.result import Measurement
from torchgraphviz.view.picture import BAD_DB, GOOD_DB
from torchgraphviz.write.page.records import Record, number


def measurement_record(measurement: Measurement) -> Record:
    return {
        "data": measurement.data_text,
        "baseline": measurement.baseline_text,
        "metrics": [
            (printable(metric.label), printable(metric.output), metric.value_text)
            for metric in measurement.metrics
            # Each of `outputs` has its SQNR, and a link as well.
            if metric.name != "sqnr" or not measurement.outputs
        ],
        "outputs": [
            (output.id, printable(output.name), number(output.total_sqnr_db))
            for output in measurement.outputs
        ],
        "good_db": GOOD_DB,
        "bad_db": BAD_DB,
        "notes": measurement.notes,
        "unmatched": measurement.unmatched,
        "weights_not_measured": measurement.weights_not_measured,
    }
