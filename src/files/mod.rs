//! Reading and writing files that may be hostile or huge: through no link, in bounded memory.

pub mod deferred_close;
pub mod dir;
pub mod id_set;
pub mod lines;
pub mod ranges;
