"""Most of a test's time goes into tracing, and the tests of one file mostly trace the same tiny model."""

from cgbackend import Config, scope
from cgbackend.dropin.graph import DropInFrontend
from cgbackend.traces import table
from cgbackend.traces.record import make_record
from cgbackend.traces.saved import SavedTraces


def share_traces(monkeypatch, folder):
    """A trace that an earlier test made is loaded from `folder`. To the rest of cgbackend it counts as new."""

    def load_or_make(frontend, code, names, to_save):
        if to_save or not isinstance(frontend, DropInFrontend):
            return make_record(frontend, code, names, to_save)
        # No other option shapes such a trace.
        saved = SavedTraces(DropInFrontend(Config(cache_dir=folder, splitting_ops=frontend.config.splitting_ops)))
        place = saved.folder(names)
        for _, record in saved.matching(place, names):
            if table._match(table.Traced(record, frontend, names), names, None):
                scope.count("traces")
                return record
        record = make_record(frontend, code, names, to_save=True)
        saved.save(place, record, names)
        return record

    monkeypatch.setattr(table, "make_record", load_or_make)
