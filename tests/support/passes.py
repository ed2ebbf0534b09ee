from collections import Counter

from hfvision.render import fused_raster, numba_kernels


def count_passes(monkeypatch):
    """A Counter of the passes over pixels from now on: "resampling" and "colour"."""
    counts, resample, run_commands = Counter(), fused_raster.resample, numba_kernels.run_commands

    def counted_resample(*arguments):
        counts.update(["resampling"])
        resample(*arguments)

    def counted_draws(draws, *arguments):
        counts.update("resampling" for draw in draws if draw["source"] >= 0)
        counts.update("colour" for draw in draws if draw["last_color"] > draw["first_color"])
        run_commands(draws, *arguments)

    monkeypatch.setattr(fused_raster, "resample", counted_resample)
    monkeypatch.setattr(numba_kernels, "run_commands", counted_draws)
    return counts
