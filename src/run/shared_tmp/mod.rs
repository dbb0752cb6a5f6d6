//! A run's own names in /tmp and /dev/shm: the spares, the answers to the keeper's claims, and
//! clearing the names away.

mod claims;
mod clear;
mod pool;
mod space;
mod unused;

pub use claims::{Answer, Claims};
pub use clear::clear;
pub use unused::remove_spares_during;
