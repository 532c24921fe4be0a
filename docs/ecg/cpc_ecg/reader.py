import wfdb

from cpc.kit import Intervals, Recording, Signal

BEATS = set("NLRBAaJSVrFejnE/fQ")


class ECG(Signal):
    suffixes = frozenset({".hea"})

    def load(self, path):
        record = wfdb.read_record(path, layout="uniform")
        rate = record.metadata.fs
        leads = [lead.name for lead in record.metadata.signals]
        labels = {}
        if path.with_suffix(".atr").exists():
            annotations = wfdb.read_annotations(path.with_suffix(""), annotator="atr")
            beats = zip(annotations.sample_indices / rate, annotations.symbols, strict=True)
            intervals = [(time - 0.05, time + 0.05, kind) for time, kind in beats if kind in BEATS]
            labels["beat"] = Intervals.of(intervals, path.name)
        return Recording(record.signals.values, rate, channels=leads, labels=labels)
