//! Judges which of git's settings may enter a run.

use crate::contract::git_config::Setting;
use crate::plan::tools::secrets::{self, Verdict};

/// How the key of a credential, or of a way to get one, may end. Git's keys have lost their
/// capitals, so the words in `smtpPass` cannot be told apart.
const ENDINGS: &[&str] =
    &["auth", "cookie", "cookiefile", "header", "key", "pass", "pw", "pwd", "sslcert"];
/// In these a key is a command's or a colour's name, such as `alias.pat`.
const FREELY_NAMED: &[&str] = &["advice", "alias", "color", "pager", "pretty", "trailer"];
const SWITCHES: &[&str] = &["", "0", "1", "false", "no", "off", "on", "true", "yes"];

pub enum Screened {
    Harmless(Setting),
    /// Without the credentials in its URLs, so that git still goes where the user sends it.
    Stripped(Setting),
    /// By its name, a credential or a way to get one. Git says so when it misses that.
    Credential,
    /// An ordinary setting, with something in it that looks like a secret.
    Suspect,
}

pub fn screen(setting: &Setting) -> Screened {
    let Setting { section, subsection, key, value } = setting;
    let is_public =
        matches!(name(setting).as_str(), "user.name" | "user.email" | "user.signingkey")
            && !value.contains("PRIVATE KEY");
    if !is_public && is_credential(setting) {
        return Screened::Credential;
    }
    let is_path = value.starts_with("~/") && !value.contains([' ', ':']);
    let value_verdict = if is_public || is_path || is_include(setting) {
        Verdict::Harmless
    } else {
        secrets::judge_text(value)
    };
    let subsection_verdict = match subsection.strip_prefix("hasconfig:remote.*.url:") {
        // Without its credentials, the pattern would match other remotes.
        Some(url) if secrets::judge_text(url) != Verdict::Harmless => Verdict::Secret,
        _ if section == "includeif" => Verdict::Harmless,
        _ => secrets::judge_text(subsection),
    };
    let kept = |verdict, text: &String| match verdict {
        Verdict::Harmless => Some(text.clone()),
        Verdict::Stripped(rest) => Some(rest),
        Verdict::Secret => None,
    };
    let (Some(subsection), Some(value)) =
        (kept(subsection_verdict, subsection), kept(value_verdict, value))
    else {
        return Screened::Suspect;
    };
    let screened = Setting { section: section.clone(), subsection, key: key.clone(), value };
    if screened == *setting { Screened::Harmless(screened) } else { Screened::Stripped(screened) }
}

fn is_credential(Setting { section, key, value, .. }: &Setting) -> bool {
    if section == "credential" {
        return true;
    }
    if FREELY_NAMED.contains(&section.as_str()) || SWITCHES.contains(&&*value.to_lowercase()) {
        return false;
    }
    // git-secrets keeps the patterns for its hooks in `secrets`.
    secrets::is_secret_name(section) && section != "secrets"
        || secrets::is_secret_name(key)
        || ENDINGS.iter().any(|ending| key.ends_with(ending))
}

pub fn is_include(setting: &Setting) -> bool {
    let is_conditional = setting.section == "includeif" && !setting.subsection.is_empty();
    let is_plain = setting.section == "include" && setting.subsection.is_empty();
    setting.key == "path" && (is_conditional || is_plain)
}

/// The subsection is left out, since it may be a URL with a password.
pub fn name(setting: &Setting) -> String {
    format!("{}.{}", setting.section, setting.key)
}
