"""Scores with pycocotools."""

import json

from pycocotools.cocoeval import COCOeval


def average_precision(truth, results, kind="bbox", sigmas=None):
    """At all thresholds of overlap. The results go through JSON, as they would to a server."""
    evaluation = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), kind)
    if sigmas is not None:
        evaluation.params.kpt_oks_sigmas = sigmas
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return round(float(evaluation.stats[0]), 6)


def as_results(coco):
    """A file's own objects as perfect predictions."""
    found = [own | {"score": 1.0} for own in coco.dataset["annotations"] if not own["iscrowd"]]
    return [own | ({"segmentation": _rle(coco, own)} if own.get("segmentation") else {}) for own in found]


def _rle(coco, annotation):
    rle = coco.annToRLE(annotation)
    return rle | {"counts": rle["counts"] if isinstance(rle["counts"], str) else rle["counts"].decode()}
