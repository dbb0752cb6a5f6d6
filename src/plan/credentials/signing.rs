//! Plans signing commits and tags, if the user's config signs.

use super::planner::{Planner, SIGNING_ROLE};
use super::remotes::Repository;
use super::routes::{SignatureFormat, Signing};
use crate::contract::git_config::Setting;
use crate::plan::git::accepted;
use crate::plan::git::user::GitSettings;
use crate::plan::outside::{has_writable_settings, runs_writable};
use crate::text::{name_of, shell_quote};

const SWITCHES: [&str; 3] = ["commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated"];
const GPG_SETTINGS: [&str; 6] =
    ["common.conf", "dirmngr.conf", "gpg-agent.conf", "gpg.conf", "gpgsm.conf", "scdaemon.conf"];

pub fn plan(planner: &mut Planner, git: &GitSettings, repository: Option<&Repository>) {
    let mut in_force = git.in_force();
    let mut signs = git.possible().iter().any(turns_signing_on);
    // A checked run can turn signing on in a repository that it made, and cannot name a key there.
    let state_dir = &planner.run.trust.host.state_dir;
    if let Some(Repository { dir, settings }) = repository
        && accepted::was_always_checked(&dir.join("config"), state_dir)
    {
        let names = ["user.signingkey", "gpg.format"];
        in_force.extend(settings.iter().filter(|it| names.contains(&&*it.full_name())).cloned());
        let has_key = in_force.iter().any(|it| it.full_name() == "user.signingkey");
        signs |= has_key && settings.iter().any(turns_signing_on);
    }
    if !signs {
        return;
    }

    let last = |names: &[&str]| {
        in_force.iter().rfind(|it| names.contains(&&*it.full_name())).map(|it| it.value.clone())
    };
    let (format, program, usual) = match last(&["gpg.format"]).as_deref() {
        Some("ssh") => (SignatureFormat::Ssh, last(&["gpg.ssh.program"]), "ssh-keygen"),
        Some("x509") => (SignatureFormat::X509, last(&["gpg.x509.program"]), "gpgsm"),
        _ => (SignatureFormat::Openpgp, last(&["gpg.program", "gpg.openpgp.program"]), "gpg"),
    };
    let mut program = program.unwrap_or(usual.into());
    let host = planner.run.trust.host;
    if program.contains('/') {
        program = host.base(&host.home).absolute(program.as_ref()).to_string_lossy().into_owned();
    }
    let keys = keys(planner, &in_force, format);
    let (trust, ring) =
        (planner.run.trust, host.dir("GNUPGHOME").unwrap_or(host.home.join(".gnupg")));
    let settings = GPG_SETTINGS.map(|name| ring.join(name)).into();
    let is_exposed = runs_writable(trust, &shell_quote(&program))
        || format != SignatureFormat::Ssh && has_writable_settings(trust, &ring, settings);
    if keys.is_empty() || is_exposed {
        // The settings stay as they are, so that git fails where it would otherwise not sign.
        let why = if is_exposed {
            "an agent can write the signing program or its settings, so a commit that needs the key fails"
        } else {
            "`user.signingKey` names none that stockade may use, so a commit that needs it fails"
        };
        let remedy = "Have the agent use `git commit --no-gpg-sign`, and sign afterwards with \
                      `git rebase --force-rebase -S BASE`.";
        return planner.announce("your key for signing in git", why, remedy);
    }
    // Git runs the same program to verify, which then runs confined.
    let confined = if format == SignatureFormat::Ssh { usual } else { &program };
    let helper = planner.add_helper(SIGNING_ROLE, &shell_quote(confined));
    planner.configure_git(&format!("gpg.{}.program", name_of(&format)), &helper);
    planner.tools.abilities.push("signing with your key".into());
    planner.credentials.signing = Some(Signing { format, program, keys, home: host.home.clone() });
}

fn turns_signing_on(setting: &Setting) -> bool {
    SWITCHES.contains(&&*setting.full_name())
        && !["", "0", "false", "no", "off"].contains(&&*setting.value.to_lowercase())
}

fn keys(planner: &Planner, settings: &[Setting], format: SignatureFormat) -> Vec<String> {
    // Those that a later one overrides are other identities of the user's.
    let values =
        |name| settings.iter().rfind(|it| it.full_name() == name).map(|it| &it.value).into_iter();
    let host = planner.run.trust.host;
    let mut keys = Vec::new();
    for key in values("user.signingkey").filter(|key| !key.is_empty()) {
        if format != SignatureFormat::Ssh {
            keys.push(key.clone());
        } else if key.starts_with("key::") || key.starts_with("ssh-") {
            keys.push(key.trim_start_matches("key::").into());
        } else {
            let file = host.base(planner.run.trust.workspace).absolute(key.as_ref());
            if planner.run.users_file(&file).is_some() {
                keys.push(file.to_string_lossy().into_owned());
            }
        }
    }
    // With no key named, git asks for that of the committer.
    if format != SignatureFormat::Ssh && keys.is_empty() {
        keys.extend(values("user.email").map(|address| format!("<{address}>")));
    }
    keys
}
