//! An agent and a user work at random on the same files and repository. The run is undone to a
//! random step and redone, each of them killed on the way, and nothing of either writer is lost.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::exactly::{cut_at, tree};
use super::live::{Agent, with_agent};
use super::repositories::what_git_says;
use crate::support::{Fixture, files_in};

const START: &str = "git init -q; mkdir d; for f in a b c d/a; do seq -f \"old-$f-%g\" 6 >$f; done; git add .; git commit -qm start";
const FILES: [&str; 5] = ["a", "b", "c", "d/a", "d/b"];
/// `F` and `G` stand for two files, and `N` for a number that is used only once.
const AGENT: [&str; 14] = [
    "echo agent-N >>F",
    "echo agent-N >>F",
    "sed -i 1iagent-N F",
    "sed -i 4s/^old.*/agent-N/ F",
    "echo agent-N >F",
    r"printf '\0\nagent-N\n' >>F",
    "rm F",
    "mv F G",
    "chmod +x F",
    "git add -A; git commit -qm agent-N",
    "git add F",
    "git stash -q",
    "git checkout -qb branch-N",
    "git reset -q --hard; git gc -q",
];
/// The user only adds, so that every line of theirs has to be found again.
const USER: [&str; 6] = [
    "test -f F && echo user-N >>F",
    "test -f F && echo user-N >>F",
    "test -f F && sed -i 3iuser-N F",
    "echo user-N >mine-N",
    "git commit -q --allow-empty -m user-N",
    "git branch mine-N",
];

/// Whether the user acts, and numbers that choose the act and its files.
type Act = (bool, usize, usize, usize);

fn command((is_user, act, one, other): Act, number: usize) -> String {
    let template = if is_user { USER[act % USER.len()] } else { AGENT[act % AGENT.len()] };
    template.replace('N', &number.to_string()).replace('F', FILES[one]).replace('G', FILES[other])
}

/// The lines that this writer has in the workspace's files.
fn lines_of(f: &Fixture, writer: &str) -> BTreeSet<String> {
    f.host(&format!("grep -rha --exclude-dir=.git ^{writer}- . || true"))
        .lines()
        .map(Into::into)
        .collect()
}

fn check(steps: &[Vec<Act>], from: usize, cuts: [usize; 2]) {
    let (f, _upstream) = with_agent();
    f.host(START);
    let from = 1 + from % steps.len();
    let mut agent = Agent::start(&f, &[]);
    let (mut numbers, mut users, mut at_start, mut has_user_acted) =
        (1.., BTreeSet::new(), None, false);
    for (step, acts) in (1..).zip(steps) {
        if step == from {
            users = lines_of(&f, "user");
            at_start =
                Some((lines_of(&f, "agent"), what_git_says(&f, "."), f.host("cp -a . ../then")));
        }
        agent.asks().does(&format!("touch step-{step}"));
        for (&act, number) in acts.iter().zip(&mut numbers) {
            if act.0 {
                f.host(&format!("{} || true", command(act, number)));
                users.extend(lines_of(&f, "user").take(&format!("user-{number}")));
                has_user_acted |= step >= from;
            } else {
                agent.try_to(&command(act, number));
                agent.settle();
            }
        }
    }
    agent.end();
    let (left, (agents, git_said, _)) = (tree(&f, "ws"), at_start.unwrap());
    let commits = |f: &Fixture| f.host("git log --branches --format=%H --grep ^user-");
    let users_commits = commits(&f);
    f.host("cp -a . ../left");

    let from = from.to_string();
    let mut undo = vec!["undo", "--from-step", &from];
    let planned = f.json(&[&undo[..], &["--dry-run"]].concat());
    let has_conflicts = planned["conflicts"] != serde_json::json!([]);
    if has_conflicts {
        assert!(has_user_acted, "{planned}");
        f.run(&undo).refuses("undo_conflict", "");
        assert_eq!(tree(&f, "ws"), left);
        undo.push("--force");
    }
    if cut_at(&f, &undo, cuts[0]) {
        f.run(&undo).ok();
    }

    f.host("git fsck >&2");
    let kept = f.host("ls -d ../state/sessions/*/undone/*/files");
    for name in files_in(f.path("left")) {
        let holds = |dir: &str| {
            std::fs::read(f.path("ws").join(dir).join(&name)).ok()
                == Some(f.read_bytes(&format!("left/{name}")))
        };
        assert!(holds(".") || kept.lines().any(holds), "{name} is lost");
    }
    let mut orphaned =
        planned["orphaned"].as_array().unwrap().iter().map(|it| it["commit"].as_str().unwrap());
    let named = f.host(&format!(
        "git rev-list --branches {}",
        orphaned.by_ref().collect::<Vec<_>>().join(" ")
    ));
    assert!(
        users_commits.lines().all(|commit| named.contains(commit)),
        "a commit went without a word"
    );
    if !has_conflicts {
        assert_eq!(users.difference(&lines_of(&f, "user")).next(), None);
        assert_eq!(lines_of(&f, "agent"), agents);
    }
    if !has_user_acted {
        f.host("diff -r -x .git . ../then >&2");
        assert_eq!(what_git_says(&f, "."), git_said);
    }

    if cut_at(&f, &["redo"], cuts[1]) {
        f.run(&["redo"]).ok();
    }
    assert_eq!(tree(&f, "ws"), left);
}

proptest! {
    #![proptest_config(Config { cases: std::env::var("PROPTEST_CASES").map_or(16, |it| it.parse().unwrap()), rng_seed: RngSeed::Fixed(16), max_shrink_time: 30_000, failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_byte_of_either_writer_is_lost(
        steps in prop::collection::vec(
            prop::collection::vec((prop::bool::weighted(0.3), 0..42usize, 0..5usize, 0..5usize), 0..5),
            1..5,
        ),
        from in 0..12usize,
        cuts in [1..80usize, 1..80usize],
    ) {
        check(&steps, from, cuts);
    }
}
