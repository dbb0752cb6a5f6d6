//! The fuzz targets' way in. It exists only under `cargo fuzz`.
