//! Answers the keeper's questions, which take more knowledge than the keeper is trusted to hold.

use stockade_keeper::protocol::{self, Answer, Question, Wanted};
use stockade_keeper::sys::errno_of;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::changes::ignored::Ignored;

/// Returns when the keeper hangs up. `ignored` is `None` if every original is wanted.
pub async fn answer_all(socket: UnixStream, mut ignored: Option<Ignored>) {
    let mut lines = BufReader::new(socket).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let Ok(Question(dir)) = serde_json::from_str(&line) else { return };
        let answer: Answer = match &mut ignored {
            Some(ignored) => ignored.wanted_in(&dir).map_err(|error| errno_of(error) as i32),
            None => Ok(Wanted::All),
        };
        tracing::trace!(?dir, ?answer, "the keeper asked which originals are wanted");
        let mut line = Vec::new();
        if protocol::send(&mut line, &answer).is_err()
            || lines.get_mut().write_all(&line).await.is_err()
        {
            return;
        }
    }
}
