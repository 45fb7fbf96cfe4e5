"""Ranks, ZeRO-3 sharding and launchers' environments."""
