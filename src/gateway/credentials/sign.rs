//! Signs commits and tags with the user's key, and nothing else.

use std::io;
use std::time::Duration;

use tokio::io::AsyncReadExt;

use super::Routes;
use super::helper::{Band, Input, Replies};
use super::outside::{self, Output};
use crate::plan::credentials::routes::{SignatureFormat, Signing};
use crate::plan::git::store::name_from_hex;

/// Long enough for someone to touch a hardware key, or to answer a dialog.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OBJECT: usize = 4 << 20;

/// `commit` or `tag`, if `object` has the header of one.
fn kind_of(object: &[u8]) -> Option<&'static str> {
    let header =
        String::from_utf8_lossy(&object[..memchr::memmem::find(object, b"\n\n")?]).into_owned();
    let fields: Vec<_> =
        header.split('\n').map(|line| line.split_once(' ').unwrap_or((line, ""))).collect();
    name_from_hex(fields[0].1.as_bytes())?;
    let names: Vec<_> =
        fields.iter().map(|(name, _)| *name).filter(|name| *name != "parent").collect();
    match names[..] {
        ["tree", "author", "committer", ..] => Some("commit"),
        ["object", "type", "tag", "tagger", ..] => Some("tag"),
        _ => None,
    }
}

impl Routes {
    pub(super) async fn sign(
        &self,
        key: &str,
        input: &mut Input,
        replies: &Replies,
    ) -> io::Result<()> {
        let signing = self.plan.signing.as_ref();
        // Another key may be the run's own, as in a project's tests.
        let Some((signing, key)) = signing.and_then(|it| Some((it, self.users_key(it, key)?)))
        else {
            return replies.send(Band::Declined, b"").await;
        };
        replies.send(Band::Accepted, b"").await?;
        let mut object = Vec::new();
        input.take(MAX_OBJECT as u64 + 1).read_to_end(&mut object).await?;
        let Some(kind) = kind_of(&object).filter(|_| object.len() <= MAX_OBJECT) else {
            let why = "your key signs only commits and tags, of at most 4 MiB";
            self.uses.refuse("signing", why);
            return replies.fail(why).await;
        };
        if let Err(why) = self.uses.add("git", None, &format!("sign {kind}")) {
            return replies.fail(&why).await;
        }
        let signed = match signing.format {
            SignatureFormat::Ssh => self.sign_with_ssh(signing, key, &object).await?,
            SignatureFormat::Openpgp | SignatureFormat::X509 => {
                let command =
                    self.outside.command(&[&signing.program, "--status-fd=2", "-bsau", key]);
                outside::run(command, &object, TIMEOUT).await
            }
        };
        let Output { code, output, errors } = match signed {
            Ok(signed) => signed,
            Err(why) => return replies.fail(&format!("your signing program {why}")).await,
        };
        replies.send(Band::Output, &output).await?;
        replies.send(Band::Errors, &errors).await?;
        if code != 0 {
            let why = "your key did not sign. No passphrase can be asked for on this terminal, so \
                       unlock the key in ssh-agent or gpg-agent first";
            self.uses.refuse("signing", why);
            return replies.fail(why).await;
        }
        replies.exit(0).await
    }

    /// The key of the plan's that git means by `named`.
    fn users_key<'a>(&self, signing: &'a Signing, named: &str) -> Option<&'a str> {
        let in_home = named.strip_prefix("~/").map(|rest| signing.home.join(rest));
        let is_meant = |key: &&String| {
            named.trim() == key.trim()
                || in_home.as_deref() == Some(key.as_ref())
                // With no key in its config, git names the committer.
                || key.starts_with('<') && named.ends_with(key.as_str())
        };
        signing.keys.iter().find(is_meant).map(String::as_str)
    }

    /// With the arguments that git gives, since a password manager's program takes no others.
    async fn sign_with_ssh(
        &self,
        signing: &Signing,
        key: &str,
        object: &[u8],
    ) -> io::Result<Result<Output, String>> {
        let dir = tempfile::tempdir_in(&self.outside.scratch)?;
        let (file, public_key) = (dir.path().join("object"), dir.path().join("key"));
        std::fs::write(&file, object)?;
        let mut command =
            self.outside.command(&[&signing.program, "-Y", "sign", "-n", "git", "-f"]);
        if key.starts_with('/') {
            command.arg(key);
        } else {
            std::fs::write(&public_key, key)?;
            command.arg(&public_key).arg("-U");
        }
        command.arg(&file);
        let mut signed = outside::run(command, b"", TIMEOUT).await;
        if let Ok(signed) = &mut signed {
            signed.output = std::fs::read(file.with_extension("sig")).unwrap_or_default();
        }
        Ok(signed)
    }

    /// So that the run's own gpg can verify what was signed.
    pub(super) async fn export_keys(&self, replies: &Replies) -> io::Result<()> {
        let signing = self.plan.signing.as_ref().filter(|it| it.format == SignatureFormat::Openpgp);
        let Some(signing) = signing else { return replies.send(Band::Declined, b"").await };
        replies.send(Band::Accepted, b"").await?;
        let mut command = self.outside.command(&[&signing.program, "--batch", "--export", "--"]);
        command.args(&signing.keys);
        match outside::run(command, b"", TIMEOUT).await {
            Ok(Output { code, output, .. }) => {
                replies.send(Band::Output, &output).await?;
                replies.exit(code).await
            }
            Err(why) => replies.fail(&format!("your signing program {why}")).await,
        }
    }
}
