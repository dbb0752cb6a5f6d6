//! A run in the forms that other tools and people read.
