//! Two independent pieces of work at once, to shorten a launch or a shutdown.

use std::panic::resume_unwind;
use std::thread::{self, Builder};

/// Runs `aside` on another thread while this one runs `main`. No thread is left afterwards.
/// If none can be started, it runs the two in turn.
pub fn both<A: Send, M>(aside: impl Fn() -> A + Sync, main: impl FnOnce() -> M) -> (A, M) {
    thread::scope(|scope| {
        let Ok(other) = Builder::new().spawn_scoped(scope, &aside) else {
            return (aside(), main());
        };
        let result = main();
        (other.join().unwrap_or_else(|panic| resume_unwind(panic)), result)
    })
}
