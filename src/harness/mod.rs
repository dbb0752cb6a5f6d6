//! Harness contracts: what a CLI promises about its native session, as data.
//! Everything stockade knows about one CLI is in its contract and in the reader of its format.

mod additions;
pub mod argv;
mod check;
pub mod choice;
pub mod conformance;
mod definition;
pub mod gateway;
pub mod glob;
pub mod inner_sandbox;
pub mod invocation;
pub mod load;
pub mod login;
pub mod notes;
pub mod refers;
pub mod remember;
pub mod settings;
pub mod verify;
pub mod version;

pub use additions::Additions;
pub use check::problems;
pub use definition::{Harness, Seed, Store};
pub use settings::Object;
