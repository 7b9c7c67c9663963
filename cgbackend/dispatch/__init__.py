"""Decide how each batch runs: `Batch -> Plan`, on one rank or on several."""

from cgbackend.dispatch.agreement import agree
from cgbackend.dispatch.batch import Batch, Plan
from cgbackend.dispatch.dispatcher import Dispatcher

__all__ = ["Batch", "Dispatcher", "Plan", "agree"]
