"""Choosing a run's rate and weight decay by its accuracy on the validation images."""

STEPS = {"rate": 2, "decay": 4}


def changed(run, name, factor):
    return run._replace(**{name: float(f"{getattr(run, name) * factor:.6g}")})


def climb(run, score, directions):
    """Move along each (setting, factor) in turn, for as long as that raises ``score``.

    So the result is never at the edge of what was tried in those directions.
    """
    for name, factor in directions:
        while score(changed(run, name, factor)) > score(run):
            run = changed(run, name, factor)
    return run


def both_ways(*names):
    return [(name, factor) for name in names for factor in (STEPS[name], 1 / STEPS[name])]


def over_lengths(run, lengths, score):
    """``run``, which is tuned for the first length, and a run for each later one.

    A longer schedule starts from the settings of the one before, and tries lower rates.
    """
    yield run
    for epochs in lengths[1:]:
        run = climb(run._replace(epochs=epochs), score, [("rate", 1 / STEPS["rate"])])
        yield run
