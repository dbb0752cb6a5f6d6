//! The write contract that is bound to a session for a while. Each step replaces or removes one
//! file, and takes the time from its caller.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Session, stored};
use crate::error::{Code, Context, Result};

pub const DEFAULT_TTL: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Serialize, Deserialize)]
pub struct Binding {
    pub contract: Value,
    pub bound_at: Timestamp,
    pub expires_at: Timestamp,
    /// Of the contract as it was given. Its resolved form no longer has the keys that they name.
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl Session {
    fn binding_path(&self) -> PathBuf {
        self.dir.join("binding.json")
    }

    pub fn bind(
        &self,
        contract: Value,
        warnings: Vec<String>,
        ttl: SignedDuration,
        now: Timestamp,
    ) -> Result<Binding> {
        let binding = Binding {
            contract,
            warnings,
            bound_at: now,
            expires_at: now.checked_add(ttl).unwrap_or(Timestamp::MAX),
        };
        let _turn = self.take_turn()?;
        stored::write_synced(&self.binding_path(), &binding).map(|()| binding)
    }

    pub fn binding(&self, now: Timestamp) -> Result<Binding> {
        let binding = stored::read::<Binding>(&self.binding_path())?;
        binding.filter(|binding| now <= binding.expires_at).ok_or_else(|| {
            Code::SessionUnbound
                .error(format!("{} has no contract bound", self.id), "Call contract.bind first.")
        })
    }

    /// Whether it has a binding, even one that has expired.
    pub fn was_bound(&self) -> bool {
        self.binding_path().try_exists().unwrap_or(true)
    }

    /// Removes the binding if `is_due` says so, and returns whether it did.
    fn unbind(&self, is_due: impl Fn(&Binding) -> bool) -> Result<bool> {
        let (path, _turn) = (self.binding_path(), self.take_turn()?);
        if stored::read(&path).is_ok_and(|binding| binding.is_none_or(|binding| !is_due(&binding)))
        {
            return Ok(false);
        }
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => removed
                .and_then(|()| fs::File::open(&self.dir)?.sync_all())
                .map(|()| true)
                .store("remove", &path),
        }
    }

    pub fn release(&self) -> Result<bool> {
        self.unbind(|_| true)
    }

    /// Removes a binding that has expired, or is older than `age`.
    pub fn purge_binding(&self, age: SignedDuration, now: Timestamp) -> Result<bool> {
        let is_due = |it: &Binding| it.expires_at < now || now.duration_since(it.bound_at) > age;
        Ok(self.binding_path().exists() && self.unbind(is_due)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::id::SessionId;

    #[test]
    fn a_binding_lasts_for_its_time_and_binding_again_restarts_it() {
        let dir = tempfile::tempdir().unwrap();
        let session = Session { id: SessionId::mint().unwrap(), dir: dir.path().into() };
        let minute = |n: i64| Timestamp::from_second(60 * n).unwrap();
        session.bind(Value::Null, Vec::new(), DEFAULT_TTL, minute(0)).unwrap();
        assert!(session.binding(minute(60)).is_ok());
        assert_eq!(session.binding(minute(61)).unwrap_err().code, Code::SessionUnbound);
        session.bind(Value::Null, Vec::new(), DEFAULT_TTL, minute(50)).unwrap();
        assert!(session.binding(minute(100)).is_ok());
        let purge =
            |age, now| session.purge_binding(SignedDuration::from_mins(age), minute(now)).unwrap();
        assert_eq!([purge(30, 70), purge(10, 70), purge(10, 70)], [false, true, false]);
        assert!(session.binding(minute(70)).is_err() && !session.release().unwrap());
    }
}
