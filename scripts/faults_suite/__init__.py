"""The scenarios of docs/faults.md. `scripts/faults` runs them."""
