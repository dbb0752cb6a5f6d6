//! The digests that tie a run's files to its receipt.
