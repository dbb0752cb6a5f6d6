//! The async runtime of the supervisor and the servers.

/// An event loop on the calling thread.
pub fn event_loop() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
