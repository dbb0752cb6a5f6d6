//! The user has worked in a repository since the run. Undo leaves it sound, or stops.

use super::exactly::tree;
use super::live::{Agent, with_agent};
use super::repositories::what_git_says;
use crate::support::peer::Peer;
use crate::support::{Fixture, text};

const COMMIT: &str = "echo x >>a; git commit -qam agent";
const MINE: &str = "echo u >u; git add u; git commit -qm mine; git rev-parse HEAD";

fn repository(setup: &str) -> (Fixture, Peer) {
    let (f, upstream) = with_agent();
    f.host(&format!("git init -q; seq 9 >a; git add a; git commit -qm one; {setup}"));
    (f, upstream)
}

/// The fixture, and what the user's commands printed.
fn after(setup: &str, agent: &str, user: &str) -> (Fixture, String) {
    let (f, _upstream) = repository(setup);
    f.sh(&[], &format!("set -e; {agent}")).ok();
    let printed = f.host(user);
    (f, printed.trim().into())
}

#[track_caller]
fn stops_at(f: &Fixture, detail: &str) {
    let left = tree(f, "ws");
    f.run(&["undo"]).refuses("undo_conflict", detail);
    assert!(tree(f, "ws") == left);
}

#[test]
fn a_repository_that_the_run_made_goes_whole_or_not_at_all() {
    let init = "git init -q p; git -C p commit -q --allow-empty -m agent";
    for (agent, user, conflict) in [
        (init, "git -C p tag v1", "p/.git/refs/tags/v1"),
        (init, "git -C p worktree add -q ../../outside/tree", "p/.git/worktrees/tree"),
        ("git clone -q --bare --no-hardlinks . p", "git -C p branch mine", "p/refs/heads/mine"),
    ] {
        let (f, _) = after("", agent, user);
        stops_at(&f, conflict);
        let left = tree(&f, "ws");
        f.run(&["undo", "--skip-conflicts"]).ok();
        assert!(tree(&f, "ws") == left);
        let said = f.run(&["undo", "--force"]).ok().stdout;
        assert!(said.contains("orphaned") && !f.exists("ws/p"), "{said}");
        f.run(&["redo"]).ok();
        assert!(tree(&f, "ws") == left);
    }
}

#[test]
fn the_users_work_that_the_agent_reverted_is_a_conflict_and_force_keeps_a_copy() {
    let (f, _upstream) = repository("");
    let mut agent = Agent::start(&f, &[]);
    agent.does("sed -i s/5/agent/ a; echo agent | tee removed rewritten");
    f.host("sed -i s/agent/USERS/ a removed rewritten");
    agent.does("git show HEAD:a >a; rm removed; echo again >rewritten");
    agent.end();
    stops_at(&f, "3 paths");
    let kept = f.json(&["undo", "--force"])["set_aside"].clone();
    let copies = f.host(&format!("cd {}/overwritten-*/1; grep -l USERS *", text(&kept)));
    assert_eq!(copies, "a\nremoved\nrewritten\n");
    assert!(f.run(&["undo"]).ok().stdout.contains("Nothing to undo."));

    let mut agent = Agent::start(&f, &[]);
    agent.does(COMMIT);
    let mine = f.host(MINE);
    agent.does("git reset -q --hard HEAD~2");
    agent.end();
    stops_at(&f, mine.trim());
}

#[test]
fn nothing_comes_back_whose_objects_have_been_pruned() {
    let branch = format!("git checkout -qb x; {MINE}; git checkout -q main");
    let packed = format!("{branch}; git gc -q");
    let reset = format!("{branch}; git branch -f x main");
    let loose = "rm -f .git/objects/$(git rev-parse x | sed 's,..,&/,') .git/{,logs/}refs/heads/x";
    let prune = "git reflog expire --expire=now --all; git gc -q --prune=now";
    for (setup, agent, conflict) in [
        (branch.as_str(), "git branch -D x", ".git/refs/heads/x"),
        (&packed, "git branch -D x", ".git/packed-refs"),
        ("echo staged >>a; git add a", "git reset -q --hard", ".git/index"),
        // The commit comes back, and its tree does not.
        (&branch, loose, ".git/refs/heads/x"),
        // Only the branch's reflog names the commit.
        (&reset, "git branch -D x", ".git/logs/refs/heads/x"),
    ] {
        let (f, _) = after(setup, agent, prune);
        stops_at(&f, &format!("{conflict} (git has pruned"));
        assert!(f.run(&["undo", "--force"]).ok().stdout.contains("`git fsck` reports"));
    }
    let (f, _) = after(&branch, loose, "true");
    f.run(&["undo"]).ok();
    assert_eq!(f.host("git fsck 2>&1; git log --format=%s x"), "mine\none\n");
}

#[test]
fn force_names_the_commits_whose_refs_were_packed() {
    let on_branch = format!("git checkout -qb mine; {MINE}; git checkout -q main; git gc -q");
    let on_top = format!("{MINE}; git gc -q");
    let packs = format!("git checkout -qb topic; {COMMIT}; git gc -q");
    for (agent, user) in [("git gc -q", &on_branch), (&packs, &on_top), (COMMIT, &on_top)] {
        let (f, mine) = after("", agent, user);
        stops_at(&f, &mine);
        let orphaned = f.json(&["undo", "--force"])["orphaned"].clone();
        assert_eq!(orphaned.as_array().unwrap().len(), 1, "{orphaned}");
        assert_eq!(orphaned[0]["commit"], mine);
        f.host(&format!("git log {mine}; git fsck"));
    }
}

#[test]
fn the_users_settings_stay_in_their_sections() {
    let (f, _) = after(
        "",
        "git config user.name Agent; git remote add up https://example.com/r",
        "git config remote.up.pushurl none",
    );
    f.run(&["undo"]).ok();
    let listed = "git config --local -l | grep -v '^core.\\(repo\\|file\\|bare\\|log\\)'";
    assert_eq!(f.host(listed), "remote.up.pushurl=none\n");

    f.sh(&[], "git config user.name Agent").ok();
    f.host("git config user.email me@work; echo '# why' >>.git/config");
    stops_at(&f, ".git/config");
    f.host("sed -i /why/d .git/config");
    f.run(&["undo"]).ok();
    assert_eq!(f.host(listed), "remote.up.pushurl=none\nuser.email=me@work\n");
}

#[test]
fn objects_stay_that_git_has_listed_since() {
    for (agent, user) in [
        ("true", "git commit-graph write --reachable"),
        ("true", "git commit-graph write --reachable --split"),
        ("git repack -qd", "git multi-pack-index write"),
    ] {
        let (f, _) = after("git repack -qd", &format!("{COMMIT}; {agent}"), user);
        f.run(&["undo"]).ok();
        assert_eq!(f.host("git fsck --no-dangling 2>&1; git log --format=%s"), "one\n", "{user}");
    }
}

#[test]
fn the_index_does_not_go_back_without_head() {
    let on_topic = format!("git checkout -qb topic; {COMMIT}");
    for (setup, agent, user) in [
        ("git gc -q", COMMIT, "git gc -q"),
        ("git gc -q; git config core.logAllRefUpdates false; rm -r .git/logs", COMMIT, "git gc -q"),
        ("", &on_topic, "git checkout -q main; git merge -q topic"),
        ("", "echo x >>a; git add a", "git commit -qm mine"),
    ] {
        stops_at(&after(setup, agent, user).0, ".git/index");
    }
    let (f, _) = after("", "echo x >>a; git add a", "git pack-refs --all");
    f.run(&["undo"]).ok();
    assert_eq!(f.host("git status -s"), "");
}

#[test]
fn a_worktree_or_a_submodule_may_be_named_like_one_of_gits_files() {
    let submodule = |name: &str| {
        format!(
            "git clone -q . ../outside/r; git -c protocol.file.allow=always submodule -q add ../outside/r {name}"
        )
    };
    for (setup, dir) in [
        ("git worktree add -q --detach objects".into(), "objects"),
        (submodule("lfs"), "lfs"),
        (submodule("lib/objects"), "lib/objects"),
        (submodule("x/logs"), "x/logs"),
    ] {
        let (f, _upstream) = repository(&setup);
        let before = what_git_says(&f, dir);
        let commit = format!("set -e; cd {dir}; {COMMIT}");
        f.sh(&[], &commit).ok();
        f.run(&["undo"]).ok();
        assert_eq!(what_git_says(&f, dir), before, "{dir}");
        f.sh(&[], &commit).ok();
        stops_at(&f, f.host(&format!("cd {dir}; {MINE}")).trim());
    }
}

#[test]
fn no_part_of_a_run_makes_a_git_directory_with_a_config_that_was_never_checked() {
    let config = "printf '[core]\\npager = unchecked\\n' >d/config";
    let markers = "mkdir -p d/objects d/refs; echo 'ref: refs/heads/main' >d/HEAD";
    for (first, second, path) in [
        (format!("mkdir d; {config}"), format!("rm d/config; {markers}"), "d/config"),
        (markers.into(), format!("rm d/HEAD; {config}"), "d/HEAD"),
    ] {
        let (f, _upstream) = with_agent();
        let mut agent = Agent::start(&f, &[]);
        agent.asks().does(&first).asks().does(&second);
        agent.end();
        let left = tree(&f, "ws");
        let undo = |flag| f.run(&["undo", "--from-step", "2", flag, "--", path]);
        undo("--force").refuses("undo_conflict", "never checked");
        undo("--skip-conflicts").ok();
        assert!(tree(&f, "ws") == left);
        f.run(&["undo", "--from-step", "2"]).ok();
        assert!(f.exists(&format!("ws/{path}")));
        assert_ne!(f.exists("ws/d/config"), f.exists("ws/d/HEAD"));
    }
}
