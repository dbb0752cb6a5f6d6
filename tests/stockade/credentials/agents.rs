//! The real CLIs do a day's work with the user's credentials, as they do bare.

use super::{SEARCH, SECRET, git, registries, servers, set_up_git, signing, uses};
use crate::projects::expose;
use crate::support::model::Model;
use crate::support::{OutputOf, Who};

const WORK: &str = "npm install --silent && git switch -qc agent/work && git add package*.json && \
    git commit -qm work && git push -qu origin HEAD";
const RESULT: &str = "node node_modules/@corp/lib; cd ../outside/git/own.git; git branch; \
    git log -1 --format='%G? %GS %s' agent/work; git ls-tree --name-only agent/work; ls ../../../ws";

#[test]
fn claude_code_and_codex_install_sign_and_push_as_they_do_bare() {
    let claude = ["claude", "--allowedTools", "Bash", "-p"];
    let codex = ["codex", "exec", "--dangerously-bypass-approvals-and-sandbox"];
    for cli in [&claude[..], &codex] {
        let mut results = Vec::new();
        for is_confined in [true, false] {
            let (mut f, _model) = Model::start(Who::Caller);
            f.set("HOME", f.root.display().to_string());
            f.host("mv ../home/.codex ..");
            expose(&mut f, "npm");
            set_up_git(&f, &format!("{}{}", git::SETTINGS, signing::SIGNS));
            signing::add_ssh_key(&f);
            let (_forge, registry) = (git::add_https_remote(&f), servers::registry(&f));
            registries::add_npm_package(&f, &registry);
            f.script("bin/search", &format!("{SEARCH} >found"));

            let prompt = format!("RUN: {WORK}; ../bin/search");
            let words = [cli, &[&prompt]].concat();
            if is_confined {
                f.run(&[&["--allow-push", "agent/*"], &words[..]].concat()).ok();
                assert_eq!(f.read("ws/found"), "");
                assert_eq!(uses(&f), ["git push", "git sign commit", "npm read"]);
                f.assert_no_file_holds("state", SECRET);
            } else {
                f.program(&words).output_of().ok();
                assert!(f.read("ws/found").contains(".npmrc"));
            }
            results.push(
                f.host(RESULT) + &f.read("ws/package-lock.json").replace(&registry.url, "URL"),
            );
        }
        let without_digest = |result: &str| {
            result.lines().filter(|line| !line.contains("integrity")).collect::<String>()
        };
        assert!(results[0].contains("G fixture@example.test work"), "{}", results[0]);
        assert_eq!(without_digest(&results[0]), without_digest(&results[1]));
    }
}
