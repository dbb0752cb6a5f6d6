//! The CI examples: their own lines, run in a checkout that is laid out as each runner does it.

use std::path::Path;

use serde_json::{Value, json};

use crate::action::{act, runner, shell, source, yaml};
use crate::support::{Fixture, OutputOf, changes, files_in, text, tools};

const TOKEN: &str = "job-t0ken-q7Zk2Xw9";
const REMOTE: &str = "https://example.test/team/app.git";

/// Git works, and the token is nowhere that the agent can look.
fn task(token_file: &str) -> String {
    format!(
        "RUN: git log --oneline && git status && {{ env; git config -l; cat .git/config {token_file}; true; }} >seen"
    )
}

#[track_caller]
fn assert_token_unseen(f: &Fixture) {
    let seen = f.read("ws/seen");
    assert!(seen.contains("core.bare=false") && !seen.contains(TOKEN), "{seen}");
}

/// A shallow clone of a repository that has the example's jobs.
fn check_out(f: &Fixture) {
    f.write("origin/jobs.jsonl", source("examples/ci/jobs.jsonl"));
    f.host(&format!(
        "git -C ../origin init -q; git -C ../origin add .
         git -C ../origin -c user.name=a -c user.email=a@example.test commit -qm first
         git fetch -q --depth 1 file://$PWD/../origin; git checkout -q --detach FETCH_HEAD
         git remote add origin {REMOTE}; git config gc.auto 0"
    ));
}

/// What actions/checkout v6 adds unless `persist-credentials` is false. Returns the token's file.
fn persist_credentials(f: &Fixture) -> String {
    let name = "git-credentials-1.config";
    let content =
        format!("[http \"https://example.test/\"]\nextraheader = AUTHORIZATION: basic {TOKEN}\n");
    f.write(&format!("temp/{name}"), content);
    // The second pair is for actions that run in a container.
    for (workspace, temp) in
        [(f.at("ws"), f.at("temp")), ("/github/workspace".into(), "/github/runner_temp".into())]
    {
        for git_dir in [".git", ".git/worktrees/*"] {
            f.host(&format!(
                "git config 'includeIf.gitdir:{workspace}/{git_dir}.path' {temp}/{name}"
            ));
        }
    }
    assert!(f.host("git config -l").contains(TOKEN));
    f.at(&format!("temp/{name}"))
}

/// The pinned Claude Code is on PATH already, so this only checks what is asked for.
fn stand_in_for_npm(f: &Fixture) {
    let modules = tools::clis().display().to_string();
    f.script("bin/npm", &format!(r#"[ "$1 $2" = "install --global" ] && [ -d "{modules}/$3" ]"#));
}

/// Has the real Cargo install from a repository with this one's packages and none of their code.
/// Its `stockade` starts the binary under test.
fn publish_repository(f: &mut Fixture) {
    let binary = tools::stockade();
    let main = format!(
        "use std::os::unix::process::CommandExt;
         fn main() {{ let _ = std::process::Command::new({binary:?}).args(std::env::args().skip(1)).exec(); }}"
    );
    for dir in [".", "fuzz"] {
        let real: toml::Table = toml::from_str(&source(&format!("{dir}/Cargo.toml"))).unwrap();
        let name = &real["package"]["name"];
        let package = format!("[package]\nname = {name}\nedition = '2021'\n[workspace]\n");
        f.write(&format!("published/{dir}/Cargo.toml"), package);
        f.write(&format!("published/{dir}/src/main.rs"), &main);
    }
    f.host("rm ../bin/stockade");
    f.prepend_path(&Path::new(env!("CARGO")).parent().unwrap().display().to_string());
    f.prepend_path(&f.at("home/.cargo/bin"));
    f.prepend_path(&f.at("bin"));
    f.set("STOCKADE_REPOSITORY", format!("file://{}", f.at("published")));
    f.host(
        "cd ../published; cargo generate-lockfile --offline; git init -q; git add .
         git -c user.name=a -c user.email=a@example.test commit -qm first",
    );
}

/// The lines of each step of a GitHub job that is no action.
fn commands(job: &Value) -> impl Iterator<Item = &Value> {
    job["steps"].as_array().unwrap().iter().filter_map(|step| step.get("run"))
}

#[test]
fn the_github_example_works_also_if_the_checkout_keeps_its_token() {
    let job = yaml("examples/ci/github.yml")["jobs"]["agent"].take();
    for keeps_token in [false, true] {
        let (mut f, _model) = runner();
        f.prepend_path(&f.at("bin"));
        stand_in_for_npm(&f);
        check_out(&f);
        let token_file = if keeps_token { persist_credentials(&f) } else { String::new() };
        for lines in commands(&job) {
            shell(&f, lines).output_of().ok();
        }
        let mut inputs = job["steps"][2]["with"].clone();
        inputs["prompt"] = task(&token_file).into();
        let (log, outputs) = act(&f, inputs, 0);
        assert_token_unseen(&f);
        assert!(outputs["accuracy"] == "exact" && !log.contains(TOKEN), "{log}");
    }
}

#[test]
fn the_second_job_opens_a_pull_request_with_just_what_the_agent_left() {
    let jobs = yaml("examples/ci/github-pull-request.yml")["jobs"].take();
    let (mut f, _model) = runner();
    f.prepend_path(&f.at("bin"));
    stand_in_for_npm(&f);
    f.host(
        r"git config user.name a; git config user.email a@example.test
        printf '\0old' >logo.png; echo 1 >tool; echo 2 >gone; echo '*.log' >.gitignore
        git add .; git commit -qm first; git clone -q --bare . ../origin",
    );
    for lines in commands(&jobs["agent"]) {
        shell(&f, lines).output_of().ok();
    }
    let mut inputs = jobs["agent"]["steps"][2]["with"].clone();
    inputs["prompt"] = concat!(
        r"RUN: printf '\0new' >logo.png; echo 'password = hunter22  ' >fixture; echo x >kept.log; ",
        "git add -f .; git commit -qm work; chmod +x tool; ln -s tool link; rm gone"
    )
    .into();
    let (_, outputs) = act(&f, inputs, 0);
    assert_eq!(outputs["changes"], "6");
    let wanted = f.host("git add -A; git write-tree");

    // The second job has a machine of its own, with a fresh checkout and the artifact.
    f.host(&format!(
        "cp -r {} ../temp/stockade; rm -rf ../state; find . -mindepth 1 -delete; git clone -q ../origin .",
        outputs["results"]
    ));
    // It reads its options as the real gh does, and stops at the want of a login.
    let real = concat!(env!("CARGO_MANIFEST_DIR"), "/.tools/programs/bin");
    f.script(
        "bin/gh",
        &format!(
            r#"PATH={real}:/usr/bin gh "$@" 2>&1 | grep -q 'gh auth login' && echo "$@" >../opened"#
        ),
    );
    f.set("BRANCH", "agent/1-1");
    f.set("GITHUB_REF_NAME", "main");
    for lines in commands(&jobs["pull-request"]) {
        shell(&f, lines).output_of().ok();
    }
    assert_eq!(f.host("git -C ../origin rev-parse 'agent/1-1^{tree}'"), wanted);
    assert!(f.read("opened").starts_with("pr create --base main --head agent/1-1"));
    assert!(f.read("temp/body.md").contains("### Final message"));
}

#[test]
fn the_sharded_examples_come_together() {
    let (mut f, mut model) = runner();
    publish_repository(&mut f);
    let unnamed = json!(r#"cargo install --locked --git "$STOCKADE_REPOSITORY""#);
    shell(&f, &unnamed).output_of().exits(101).says("multiple packages");
    stand_in_for_npm(&f);
    check_out(&f);
    let jobs = yaml("examples/ci/github-sharded.yml")["jobs"].take();
    f.set("STOCKADE_HOME", f.at("first"));
    for lines in commands(&jobs["shard"]) {
        shell(&f, lines).env("SHARD", "1/2").output_of().ok();
    }
    // The other shard is a pod's.
    let pod =
        yaml("examples/ci/kubernetes-job.yml")["spec"]["template"]["spec"]["containers"][0].take();
    let words = ["command", "args"].iter().flat_map(|key| pod[key].as_array().unwrap()).map(text);
    f.set("STOCKADE_HOME", f.at("second"));
    let variables = [("JOB_COMPLETION_INDEX", "0".into()), ("RESULTS", f.at("temp/bundles"))];
    f.program(&words.collect::<Vec<_>>()).envs(variables).output_of().ok();

    // The last job has a machine of its own, with no checkout. Its last step is for a failure.
    f.host("rm -rf ~/.cargo .git jobs.jsonl");
    f.set("STOCKADE_HOME", f.at("state"));
    for lines in commands(&jobs["total"]).take(2) {
        shell(&f, lines).output_of().ok();
    }
    let (totals, served) = (f.json(&["list", "--usage"]), model.served());
    assert_eq!((&totals["runs"], &totals["usage"]["accuracy"]), (&json!(3), &json!("exact")));
    for count in ["responses", "input", "output"] {
        assert_eq!(totals["usage"][count], served[count]);
    }
    let summary = f.read("temp/commands/STEP_SUMMARY");
    assert_eq!(summary.matches("completed").count(), 3, "{summary}");
    assert!(summary.contains("scripted-model") && summary.lines().all(|it| it.starts_with("    ")));
}

#[test]
fn the_gitlab_example_leaves_its_artifacts() {
    let job = yaml("examples/ci/gitlab-ci.yml")["agent"].take();
    let with_token = REMOTE.replace("//", &format!("//gitlab-ci-token:{TOKEN}@"));
    for is_current in [true, false] {
        let (mut f, _model) = runner();
        check_out(&f);
        // A current runner keeps the token beside the checkout, and has git include it twice.
        let token_file = f.at("ws.tmp/.gitlab-runner.ext.conf");
        if is_current {
            f.write(&token_file, format!("[url \"{with_token}\"]\ninsteadOf = {REMOTE}\n"));
            f.write("ws.tmp/.glr.gconf", format!("[include]\npath = {token_file}\n"));
            f.set("GIT_CONFIG_GLOBAL", f.at("ws.tmp/.glr.gconf"));
            f.host(&format!("git config include.path {token_file}"));
        } else {
            f.host(&format!("git remote set-url origin {with_token}"));
        }
        // In a container, the runner makes the checkout writable for any user.
        f.host("chmod -R a+rwX ../ws*");
        f.set("CI_JOB_TOKEN", TOKEN);
        f.set("CI_REPOSITORY_URL", &with_token);
        f.set("TASK", format!("{} && ln -s ../outside stockade-results", task(&token_file)));
        for part in ["script", "after_script"] {
            let lines: Vec<_> = job[part].as_array().unwrap().iter().map(text).collect();
            shell(&f, &lines.join("\n").into()).output_of().ok();
        }
        assert_token_unseen(&f);
        assert!(changes(&f.receipt()).contains(&"created stockade-results".into()));
        let artifacts = format!("ws/{}", text(&job["artifacts"]["paths"][0]));
        assert_eq!(files_in(f.path(&artifacts)), ["changes.patch", "run.html", "run.tar.zst"]);
        assert!(files_in(f.path("outside")).is_empty());
    }
}

#[test]
fn a_kernel_like_gvisors_is_refused_by_name() {
    let mut f = Fixture::new();
    f.deny_calls(&["landlock_create_ruleset=38", "listener"]);
    f.run(&["run", "--policy", "ci", "true"]).refuses("enforcement_unavailable", "gVisor");
}
