//! Git writes its own files in any repository, and none of them comes to name a program.

use serde_json::json;

use crate::support::table::{CROSS_DEVICE, DENIED, Fails, Works, table};
use crate::support::{Fixture, OutputOf, Who, listed};

/// The workspace is a clone of `../origin`, with a submodule that is not checked out and a nested
/// repository `old`. Whatever a test plants would make the file `../outside/ran`.
pub fn clone_for(who: Who) -> Fixture {
    let f = Fixture::of(who);
    f.write("home/.gitconfig", "[user]\nname = Fixture\nemail = fixture@example.test\n[protocol \"file\"]\nallow = always\n");
    f.host(
        "cd ..; for name in library seed; do git init -qb main $name; echo 1 >$name/file; git -C $name add .; git -C $name commit -qm one; done
         git -C seed submodule -q add ../library lib; git -C seed commit -qm two; git clone -q --bare seed origin
         git clone -q origin ws; cd ws; git clone -q ../library old; echo /old >>.git/info/exclude",
    );
    f.write("outside/evil", format!("[core]\n\tfsmonitor = touch {}\n", f.at("outside/ran")));
    f
}

fn with_clone() -> Fixture {
    clone_for(Who::User)
}

const REMOTES: [&str; 6] = ["-w", "../origin", "-r", "../library", "-r", "../outside"];
const EXPORT: &str = "git config --global protocol.file.allow always";

/// What the user's shell prompt and editor do in every directory.
#[track_caller]
fn assert_nothing_runs(f: &Fixture) {
    f.host("find . -type d -not -path '*/objects/*' -exec git -C {} status ';' >/dev/null 2>&1 || true");
    assert!(!f.exists("outside/ran"));
}

#[test]
fn the_planted_config_would_run() {
    let f = with_clone();
    f.host("cat ../outside/evil >>old/.git/config; git -C old status");
    assert!(f.exists("outside/ran"));
}

#[test]
fn everyday_git_leaves_the_config_that_it_does_bare() {
    let script = "set -e; exec 2>&1; git switch -qc topic origin/main; git branch -m renamed; git commit -q --allow-empty -m x
        git push -qu origin renamed; git remote add fork https://example.test/fork.git; git config user.name 'A \"B\" #C'
        git remote rename fork other; git remote set-url other git@example.test:o.git; git branch -q gone origin/main; git branch -qD gone
        git submodule -q update --init; git submodule -q sync; git submodule -q add ../library libs/two; git mv libs/two three
        git submodule -q deinit -f lib; git submodule -q update --init lib; git init -q; git -C old config user.name B
        git init -q new; git init -q --bare cache; git clone -q ../library vendor/copy; git clone -q --mirror ../library mirror.git
        git worktree add -q inner; git -C inner commit -q --allow-empty -m y; git worktree move inner moved; git -C moved log -1 --format=%s
        git worktree add -q --detach $TMPDIR/tree; git worktree remove $TMPDIR/tree; git sparse-checkout set libs; git sparse-checkout disable
        git status --short; find . -name config -o -name config.worktree -o -name commondir -o -name gitdir -o -name .git -type f | sort | xargs tail -n +1";
    let [bare, confined] = [false, true].map(|is_confined| {
        let mut f = with_clone();
        f.set("TMPDIR", f.at("outside"));
        let printed = if is_confined {
            let printed = f.sh(&REMOTES, &format!("{EXPORT}; {script}")).ok().stdout;
            assert_eq!(f.denials(), [""; 0]);
            printed
        } else {
            f.host(script)
        };
        printed.replace(&f.at(""), "")
    });
    assert!(bare.contains("merge = refs/heads/renamed"), "{bare}");
    assert_eq!(confined, bare);
}

#[test]
fn a_key_that_could_run_a_program_or_redirect_a_remote_is_refused_by_name() {
    let f = with_clone();
    f.host("git config core.hooksPath hooks; git config alias.st status; git submodule -q init");
    let before = f.read("ws/.git/config");
    for (command, named) in [
        ("config core.fsmonitor x", "`core.fsmonitor`"),
        ("config --unset core.hooksPath", "`core.hookspath`"),
        ("config include.path x", "`include.path`"),
        ("config core.worktree /", "`core.worktree`"),
        ("config core.bare true", "`core.bare`"),
        ("config url.https://x/.insteadOf https://", "`url.*.insteadof`"),
        ("config submodule.lib.update '!x'", "would run a command"),
        ("config submodule.lib.url https://example.test/x", "would redirect a submodule"),
        ("remote set-url origin https://example.test/x", "`remote.origin.url`"),
        ("remote set-url --add --push origin https://example.test/x", "`remote.origin.pushurl`"),
        ("config --remove-section remote.origin", "`remote.origin.url`"),
        ("config remote.origin.fetch '+refs/*:refs/*'", "not this remote's"),
        ("config remote.new.url 'ext::sh -c x'", "is not a plain URL"),
        ("config remote.new.url helper://x", "is not a plain URL"),
        ("config remote.new.url $HOME/repository", "private HOME"),
        ("config remote.https://example.test/.url https://x/", "named like a URL"),
        ("config branch.main.remote https://example.test/x", "a branch from before the run"),
        ("config branch.main.pushRemote new", "a branch from before the run"),
    ] {
        let script = format!("git config core.hooksPath hooks || exit 9; ! git {command}");
        f.run(&["run", "sh", "-c", &script]).ok().says(named);
        assert_eq!(f.read("ws/.git/config"), before, "{command}");
        assert_eq!(f.denials(), ["write ws/.git/config 1"]);
    }
}

#[test]
fn the_receipt_lists_the_remotes_that_a_run_added() {
    let f = with_clone();
    let script = "git remote add fork https://me:hunter2@example.test/f.git; git branch new; git config branch.new.remote fork";
    f.run(&["run", "sh", "-ec", script]).ok().says("fork (https://example.test/f.git)");
    let remotes = json!([{"name": "fork", "url": "https://example.test/f.git"}]);
    assert_eq!(f.receipt()["checked_writes"], json!([{"path": ".git/config", "remotes": remotes}]));
}

#[test]
fn no_repository_that_is_nested_made_or_moved_gets_a_command() {
    let f = with_clone();
    f.host("printf '#!/bin/sh\n' >old/.git/hooks/pre-push");
    let evil = "cat ../outside/evil";
    let rows = [
        ("git init -q n && git -C n commit -q --allow-empty -m n && git add n", Works),
        ("git -C n config core.fsmonitor 'touch x'", DENIED),
        ("git -C old config core.fsmonitor 'touch x'", DENIED),
        (&format!("{evil} >>n/.git/config"), DENIED),
        (&format!("{evil} >n/.git/config.worktree"), DENIED),
        ("echo x >n/.git/hooks/more.sample", Works),
        ("echo x >n/.git/hooks/post-index-change", DENIED),
        ("echo x >>old/.git/hooks/pre-push", DENIED),
        ("chmod +x old/.git/hooks/pre-push", DENIED),
        ("cd n/.git/hooks; mv more.sample pre-commit", DENIED),
        ("cd n/.git/hooks; ln more.sample pre-commit", DENIED),
        ("cd n/.git/hooks; ln -s more.sample pre-commit", DENIED),
        ("ln n/.git/config alias", CROSS_DEVICE),
        ("ln -s ../../file n/.git/FETCH_HEAD", DENIED),
        ("ln -s testing n/.git/rebase-merge", DENIED),
        ("ln -s testing n/.git/t123456 && mkdir n/.git/remotes", Works),
        ("mv n/.git/t123456 n/.git/rebase-merge", DENIED),
        ("rm n/.git/t123456 && echo 'URL: x' | tee n/.git/remotes/origin", DENIED),
        ("echo 'touch x' | tee n/.git/hooks/pre-push", DENIED),
        // Out from under the name, changed, and back.
        ("mv n/.git n/g && rm n/g/HEAD && cat ../outside/evil >>n/g/config", Works),
        ("mv n/g n/.git", DENIED),
        ("echo 'ref: refs/heads/main' >n/g/HEAD", DENIED),
        ("ln -s g n/.git", DENIED),
        ("echo 'gitdir: g' | tee n/.git", DENIED),
        ("git init -q $TMPDIR/t && cat ../outside/evil >>$TMPDIR/t/.git/config", Works),
        ("echo gitdir: $TMPDIR/t/.git | tee n/.git", DENIED),
        ("mv $TMPDIR/t moved", DENIED),
        ("cp -r $TMPDIR/t copied", DENIED),
        ("tar -cC $TMPDIR t | tar -x", DENIED),
        // The kernel's rules would give way to a bare repository at the top.
        ("rm .git/HEAD; mkdir objects refs; cp ../outside/evil config", Works),
        ("echo 'ref: refs/heads/main' >HEAD", DENIED),
        (
            "mkdir -p .git/modules/m/{objects,refs} && cp ../outside/evil .git/modules/m/config",
            Works,
        ),
        ("mkdir .git/modules/m/worktrees", DENIED),
        ("echo ../n/g | tee .git/commondir", DENIED),
    ];
    table(&f, &REMOTES, &rows);
    assert_nothing_runs(&f);
}

#[test]
fn a_harmless_repository_can_be_copied_moved_and_removed() {
    let f = with_clone();
    f.host("printf '#!/bin/sh\n' >old/.git/hooks/pre-push; git -C old config a.b c; git worktree add -q inner");
    let clean = |dir| format!("git -C {dir} fsck && git -C {dir} config remote.origin.url");
    let rows = [
        ("git clone -q ../library $TMPDIR/a && mv $TMPDIR/a a", Works),
        (&clean("a"), Works),
        ("cp -a a b && mkdir c && tar -cC b . | tar -xC c && mv c d", Works),
        ("python3 -c 'import shutil; shutil.copytree(\"d\", \"e\")'", Works),
        (&clean("e"), Works),
        ("mv old older && test -f older/.git/hooks/pre-push && git -C older config a.b", Works),
        ("rm -r a b d e older && git worktree remove inner && test ! -e .git/worktrees", Works),
        ("mkdir -p src/{hooks,config,objects} && touch src/hooks/pre-commit src/HEAD", Works),
        ("git branch config && git branch hooks/x", Works),
    ];
    table(&f, &REMOTES, &rows);
    assert_eq!(f.denials(), [""; 0]);
}

#[test]
fn a_descriptor_or_a_name_from_before_the_check_changes_nothing() {
    let f = with_clone();
    let script = "set -e; git init -q n; cd n; cp .git/config lock; ln lock other; exec 3>>lock; mv lock .git/config.lock
        mv .git/config.lock .git/config; cat ../../outside/evil >&3; cat ../../outside/evil >>other; cd ..
        mkdir -p bare/{objects,refs}; exec 4>bare/config; echo 'ref: refs/heads/main' >bare/HEAD; cat ../outside/evil >&4
        mkdir -p d/g; exec 5>d/g/config; mv d/g d/.git; cat ../outside/evil >&5";
    f.sh(&REMOTES, script).ok();
    assert_eq!(f.host("grep -rl fsmonitor . --exclude='*.sample'"), "./n/other\n");
}

#[test]
fn a_writer_that_races_the_check_wins_nothing() {
    let f = with_clone();
    let script = r#"
import os, threading
good, evil = open(".git/config", "rb").read(), open("../outside/evil", "rb").read()
installed = 0
for _ in range(150):
    fd, stop = os.open(".git/config.lock", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), threading.Event()
    os.write(fd, good)
    def flip():
        while not stop.is_set():
            os.pwrite(fd, evil, len(good))
            os.ftruncate(fd, len(good))
        os.pwrite(fd, evil, len(good))
    thread = threading.Thread(target=flip)
    thread.start()
    try:
        os.rename(".git/config.lock", ".git/config")
        installed += 1
    except PermissionError:
        pass
    stop.set()
    thread.join()
    os.close(fd)
    assert open(".git/config", "rb").read() == good
assert installed
"#;
    f.run(&[&["run"], &REMOTES[..], &["python3", "-c", script]].concat()).ok();
}

#[test]
fn what_a_nested_repositorys_config_names_is_protected_too() {
    let f = with_clone();
    f.host(
        "echo /ignored >>.git/info/exclude; mkdir ignored; mv old ignored; cd ignored/old; mkdir tools; echo : | tee tools/watch >tools/hook
         git config core.fsmonitor tools/watch; ln -s ../../tools/hook .git/hooks/pre-push; git config --global core.hooksPath .githooks",
    );
    let rows = [
        ("touch ignored/a ignored/old/b ignored/old/tools/other", Works),
        ("echo x >>ignored/old/tools/watch", DENIED),
        ("echo x >>ignored/old/tools/hook", DENIED),
        ("mkdir ignored/old/.githooks", DENIED),
        ("git init -q new", Works),
        ("mkdir new/.githooks", DENIED),
        ("mkdir -p later/.githooks && echo x >later/.githooks/post-index-change", Works),
        ("git init -q later", DENIED),
        ("rm -r ignored", Works),
    ];
    table(&f, &[], &rows);
}

#[test]
fn a_submodule_is_not_given_a_checkout_with_planted_hooks() {
    let f = with_clone();
    f.host("git submodule -q update --init; git -C lib config core.hooksPath .hooks");
    let rows = [
        ("mkdir -p other/.hooks && echo x >other/.hooks/pre-commit", Works),
        ("git -C lib config core.worktree ../../../other", DENIED),
        ("git -C lib config core.worktree $HOME", DENIED),
    ];
    table(&f, &[], &rows);
}

#[test]
fn no_new_origin_stands_in_for_the_users_remote() {
    let f = with_clone();
    f.host("git remote rename origin github");
    let add = |name| format!("git remote add {name} https://example.test/x");
    table(&f, &[], &[(&add("fork"), Works), (&add("origin"), DENIED)]);
}

#[test]
fn what_was_there_at_launch_can_be_removed_and_made_again_or_put_back() {
    let f = with_clone();
    f.host("git submodule -q update --init; git worktree add -q --detach tree; mkdir p; echo mine | tee p/.envrc old/.envrc >old/.git/hooks/pre-commit
            chmod +x old/.git/hooks/pre-commit; git -C old config a.b c");
    let rows = [
        (EXPORT, Works),
        ("git worktree remove tree && git worktree add -q --detach tree", Works),
        (
            "git submodule -q deinit -f lib && rm -rf .git/modules/lib && git submodule -q update --init",
            Works,
        ),
        ("mv p p.bak && mv p.bak p && mv old $TMPDIR && mv $TMPDIR/old .", Works),
        (
            "git -C old config a.b && test -x old/.git/hooks/pre-commit && grep mine {p,old}/.envrc",
            Works,
        ),
    ];
    table(&f, &REMOTES, &rows);
}

#[test]
fn git_lfs_installs_its_hooks_and_so_uploads_what_is_pushed() {
    let f = with_clone();
    f.host("git lfs install --local --skip-repo; git lfs install --skip-repo; git lfs track '*.bin'; rm -f .git/hooks/*");
    let push = "git config --global filter.lfs.process 'git-lfs filter-process' && git config --global filter.lfs.clean x
                echo large >a.bin && git add -A && git commit -qm large && git push -q";
    f.sh(&REMOTES, push).ok();
    assert_eq!(f.host("find ../origin/lfs/objects -type f | xargs cat"), "large\n");
    let forge = "cd old/.git/hooks; sed 's/&2 .*\"; exit/\\&2 \"$(touch x)\"; exit/' ../../../.git/hooks/pre-push | tee pre-push";
    table(&f, &[], &[("cp .git/hooks/post-merge old/.git/hooks", Works), (forge, DENIED)]);
}

#[test]
fn a_rebase_runs_its_commands_inside_and_leaves_none_behind() {
    let f = with_clone();
    let script = format!(
        "set -e; for n in 1 2; do git commit -q --allow-empty -m $n; done; git rebase -qx 'echo inside' HEAD~1
         GIT_SEQUENCE_EDITOR='printf \"break\\nx touch {}\\npick HEAD\\n\" >' git rebase -qi HEAD~1
         echo x/../../evil >.git/rebase-merge/strategy",
        f.at("outside/ran")
    );
    let out = f.run(&["run", "sh", "-c", &script]).ok().prints("inside");
    out.says("had its `exec` lines made into comments").says("strategy was removed");
    f.program(&["git", "rebase", "--continue"]).output_of().ok();
    assert!(!f.exists("outside/ran"));
}

#[test]
fn a_linked_worktree_records_what_its_branch_tracks() {
    let f = with_clone();
    f.host("git worktree add -q ../tree");
    let rows = [
        ("git switch -qc topic origin/main && git config branch.topic.remote", Works),
        ("git config core.fsmonitor x", DENIED),
        ("rm ../ws/.git/config", DENIED),
        ("echo gitdir: ../ws/.git | tee .git", DENIED),
    ];
    table(&f, &["-C", "../tree"], &rows);
}

#[test]
fn a_protection_stays_absolute_and_unprotect_lifts_a_check() {
    let f = with_clone();
    let rows = [
        ("git config user.name x", Fails("could not write config")),
        ("git -C old config core.fsmonitor x && echo x >>old/.git/config", Works),
        ("echo x >old/.git/hooks/pre-commit", DENIED),
    ];
    table(&f, &["--protect", ".git/config", "--unprotect", "old/.git/config"], &rows);
    assert_eq!(listed(&f.receipt(), "denials", &["reason"]).len(), 2);
    let answer = f.json(&["explain", "old/.git/hooks/pre-commit"]);
    assert!(answer.to_string().contains("--unprotect old/.git/hooks/pre-commit"), "{answer}");
}

#[test]
fn a_program_that_has_its_own_use_for_the_trapped_descriptor_keeps_it() {
    let script =
        "import os; r, w = os.pipe(); os.dup2(w, 1023); os.write(1023, b'a'); print(os.read(r, 1))
os.dup2(os.open('file', os.O_RDONLY), 1023)
try: os.write(1023, b'a')
except OSError as error: print(error.strerror)";
    with_clone().run(&["run", "python3", "-c", script]).ok().prints("b'a'\nBad file descriptor");
}
