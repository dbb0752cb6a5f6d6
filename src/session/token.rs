//! Tokens: secrets of which only a hash is stored, but for the operator's own file.

use std::fs;
use std::io::Write;
use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{Session, stored};
use crate::error::{Context, Result};
use crate::{random, text};

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Token(pub String);

#[derive(Serialize, Deserialize)]
struct Stored {
    hash: String,
}

impl Token {
    pub fn mint() -> Result<Self> {
        Ok(Self(BASE64_URL_SAFE_NO_PAD.encode(random::bytes::<32>().step("get random bytes")?)))
    }

    pub fn hash(&self) -> String {
        format!("sha256:{}", text::sha256(&self.0))
    }

    /// The same work is done whether the stored hash is right, wrong, malformed or missing.
    pub fn matches(&self, stored: Option<&str>) -> bool {
        let (own, other) =
            (Sha256::digest(self.hash()), Sha256::digest(stored.unwrap_or_default()));
        own[..].ct_eq(&other[..]).into()
    }

    /// The operator's token, as its file has it now.
    pub fn of_operator(state_dir: &Path) -> Option<Self> {
        let text = fs::read_to_string(state_dir.join("operator.token")).ok()?;
        Some(Self(text.trim().to_owned())).filter(|token| token.0.len() >= 32)
    }

    /// Makes the operator's token if there is none. Of two processes that try, one wins.
    pub fn provide_for_operator(state_dir: &Path) -> Result<()> {
        let path = state_dir.join("operator.token");
        stored::make_dirs(state_dir)?;
        if !path.exists() {
            let mut file = tempfile::NamedTempFile::new_in(state_dir).store("write", &path)?;
            file.write_all(Self::mint()?.0.as_bytes())
                .and_then(|()| file.as_file().sync_all())
                .store("write", &path)?;
            let _ = file.persist_noclobber(&path);
        }
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        fs::set_permissions(&path, private).store("protect", &path)?;
        let found = Self::of_operator(state_dir)
            .ok_or(std::io::Error::other("it holds no token; delete it"));
        found.map(drop).store("use", &path)
    }
}

impl Session {
    /// Gives the session a new token, which voids the one before.
    pub fn rotate_token(&self) -> Result<Token> {
        let token = Token::mint()?;
        stored::write_synced(&self.dir.join("token.json"), &Stored { hash: token.hash() })
            .map(|()| token)
    }

    pub fn token_hash(&self) -> Option<String> {
        Some(stored::read::<Stored>(&self.dir.join("token.json")).ok()??.hash)
    }
}
