"""Ranks, their launchers, and the engines that wrap a finished model."""
