"""Everyday tasks, run bare and confined and compared. `scripts/compat` starts it."""
