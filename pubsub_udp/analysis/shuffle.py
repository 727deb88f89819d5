"""Runs the rounds of steps on Spark, with a shuffle before each."""

from collections.abc import Mapping
from functools import partial

from pyspark.sql import DataFrame

from pubsub_udp.analysis.parcels import ADDRESS, PARCELS, Step, run_steps
from pubsub_udp.analysis.results import RESULTS
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.steps.pipeline import ALL_ROUNDS, Rounds
from pubsub_udp.analysis.timeline import Timeline


def run_rounds(parcels: DataFrame, rounds: Rounds, timeline: Timeline) -> DataFrame:
    """Takes the evidence through the steps, and returns the parcels of results."""
    for place, steps in enumerate(rounds):
        wanted = [RESULTS, *(name for later in rounds[place:] for name in later)]
        if rounds is not ALL_ROUNDS:
            parcels = parcels.where(parcels["step"].isin(wanted))
        parcels = run_round(parcels, steps, timeline)
    return parcels.where(parcels["step"] == RESULTS)


def run_round(parcels: DataFrame, steps: Mapping[str, Step], timeline: Timeline) -> DataFrame:
    gathered = parcels.repartition(*ADDRESS).sortWithinPartitions(*ADDRESS)
    return gathered.mapInArrow(partial(run_steps, steps, timeline), from_arrow_schema(PARCELS))
