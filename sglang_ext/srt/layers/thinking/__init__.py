"""Thinking budgets: a state machine over tokens, on the host and on the device."""

from sglang_ext.srt.layers.thinking.loops import LoopWatch
from sglang_ext.srt.layers.thinking.rules import Rules, State
from sglang_ext.srt.layers.thinking.table import BudgetTable, DraftTree

__all__ = ["BudgetTable", "DraftTree", "LoopWatch", "Rules", "State"]
