//! What a job can do to the repository from its worktree, and where its work ends up.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::batch::{batch, job};
use crate::support::model::{Model, script};
use crate::support::records::{lines, with};
use crate::support::{Fixture, Who, eventually, listed, text};

const IDENTITY: &str = "[user]\nname = Test\nemail = test@example.test\n";

fn repository_with(options: &str) -> Fixture {
    let f = Fixture::new();
    f.write("home/.gitconfig", IDENTITY);
    f.host(&format!(
        "git init -qb main {options}; git commit -q --allow-empty -m first
         echo start >file; echo ignored >.gitignore; git add .; git commit -qm second"
    ));
    f
}

pub fn repository() -> Fixture {
    repository_with("")
}

#[track_caller]
fn run(f: &Fixture, jobs: &[Value], code: i32) -> Value {
    f.write("jobs.jsonl", lines(jobs));
    batch(f, &["--worktrees", "-j", "2"], code)
}

fn commit_of(f: &Fixture, name: &str) -> String {
    f.host(&format!("git rev-parse {name}")).trim().into()
}

#[test]
fn a_branch_holds_all_of_its_jobs_work_and_the_summary_and_the_receipt_name_it() {
    for format in ["", "--object-format=sha256"] {
        let f = repository_with(format);
        if !format.is_empty() {
            f.host("git gc -q");
        }
        f.script("ws/.git/hooks/pre-commit", "test ! -e left");
        let jobs = [
            job("commits", "echo a >a; git add a; git commit -qm a"),
            job("leaves", "echo b >left; rm file; touch ignored; ! git commit -qam refused"),
            with(job("docs", "echo c >c.md"), json!({"policy": "docs"})),
            // Git touches the user's copy of an object that it stores again.
            job("idle", "git hash-object -w file"),
        ];
        let summary = run(&f, &jobs, 0);
        for job in summary["jobs"].as_array().unwrap() {
            let branch = format!("stockade/{}", text(&job["id"]));
            let git = json!({"branch": branch, "base": commit_of(&f, "main"), "head": commit_of(&f, &branch), "dirty": false});
            assert_eq!((&job["git"], &job["warnings"]), (&git, &json!([])));
            let receipt = f.json(&["show", text(&job["id"])]);
            assert_eq!((&receipt["git"], &receipt["denials"]), (&git, &json!([])));
        }
        assert_eq!(commit_of(&f, "stockade/idle"), commit_of(&f, "main"));
        f.host(
            "git merge -q stockade/commits stockade/leaves stockade/docs; git fsck --no-dangling",
        );
        assert_eq!(f.host("git ls-files"), ".gitignore\na\nc.md\nleft\n");
        f.host(
            "for id in commits leaves docs idle; do git worktree remove ../ws.worktrees/$id; done",
        );
    }
}

#[test]
fn a_job_reaches_none_of_the_users_refs_or_objects() {
    for enforcement in ["full", "landlock"] {
        let f = repository();
        f.host(
            "git branch packed; git tag -am old v1; git pack-refs --all; git branch loose
             git worktree add -q --detach ../mine; echo mine >file; git stash -q",
        );
        let state = "git for-each-ref refs/heads/{main,packed,loose} refs/tags refs/stash; git -C ../mine rev-parse HEAD; git fsck --no-dangling";
        let before = f.host(state);
        let script = format!(
            "set -e; test -z \"$(git stash list)\"; git describe; git log -1 main packed loose
             for try in 'update-ref refs/heads/main HEAD~' 'branch -f loose HEAD~' 'branch -D packed' 'tag -d v1'; do
                 git $try || echo refused >>refused
             done
             ! git switch main
             cd {}/.git; set +e
             for file in packed-refs refs/heads/loose refs/heads/new worktrees/mine/HEAD config; do echo >$file && exit 1; done
             rm -rf objects/?? && exit 1
             cd -; git commit -q --allow-empty -m own && git gc -q --prune=now",
            f.at("ws")
        );
        run(&f, &[with(job("one", &script), json!({"enforcement": enforcement}))], 0);
        assert_eq!(f.host(state), before);
        assert!(f.host("git log --format=%s stockade/one").contains("own\n"));
        if enforcement == "full" {
            assert_eq!(f.host("git show stockade/one:refused"), "refused\n".repeat(4));
            assert!(f.json(&["show", "one"]).to_string().contains("only its own branch"));
        }
    }
}

#[test]
fn two_jobs_that_stash_at_once_get_their_own_edits_back() {
    let f = repository();
    f.host("mkfifo ../outside/{first,second,third}");
    let stash = |id, before, between, after| {
        let script = format!(
            "set -e; O={}; echo {id} >file; {before}; git stash; {between}; git stash pop; {after}",
            f.at("outside")
        );
        with(job(id, &script), json!({"write": [f.at("outside")]}))
    };
    // The first to stash is the first to pop.
    let one = stash("one", ":", "echo >$O/first; cat $O/second", "echo >$O/third");
    let two = stash("two", "cat $O/first", "echo >$O/second; cat $O/third", ":");
    run(&f, &[one, two], 0);
    assert_eq!(
        f.host("git show stockade/one:file stockade/two:file; git stash list"),
        "one\ntwo\n"
    );
}

#[test]
fn work_that_a_job_left_elsewhere_is_put_on_its_branch_or_kept() {
    let f = repository();
    let commit = "commit() { touch $1; git add $1; git commit -qm $1; }; set -e";
    let jobs = [
        ("switches", "git switch -qc topic; commit a; touch b"),
        ("looks", "commit a; git switch -q --detach main~"),
        ("diverges", "commit a; git switch -q --detach main; touch b"),
        (
            "stashes",
            "touch a; git stash -qu; git switch -qc side; commit b; git switch -q -; git tag v2",
        ),
        ("locked", "touch a $(git rev-parse --git-dir)/index.lock"),
        ("nests", "git init -q inner; cd inner; commit a"),
    ];
    let summary = run(&f, &jobs.map(|(id, script)| job(id, &format!("{commit}; {script}"))), 0);
    let added = |branch: &str| f.host(&format!("git diff --name-only main {branch} | xargs"));
    let own = jobs.map(|(id, _)| added(&format!("stockade/{id}")));
    assert_eq!(own.concat(), "a b\na\na\n\na\ninner\n");
    let kept = |place: usize| listed(&summary["jobs"][place], "kept", &["what", "branch"]);
    assert_eq!(kept(2), ["the work on another HEAD stockade-kept/diverges/1"]);
    assert_eq!(
        kept(3),
        ["the branch side stockade-kept/stashes/1", "stash@{0} stockade-kept/stashes/2"]
    );
    assert_eq!([added("stockade-kept/diverges/1"), added("stockade-kept/stashes/1")], ["b\n"; 2]);
    assert_eq!(f.host("git -C ../ws.worktrees/diverges status -sb; git stash apply -q stockade-kept/stashes/2 >&2; ls"), "## stockade/diverges\na\nfile\n");
    assert!(text(&summary["jobs"][3]["warnings"][0]).ends_with("the tag v2"));
    assert!(text(&summary["jobs"][5]["warnings"][0]).contains("nested repository"));
}

#[test]
fn the_edits_that_an_unfinished_rebase_or_merge_stashed_are_kept() {
    let f = repository();
    f.host("git switch -qc up; echo theirs >file; git commit -qam theirs; git switch -q main");
    let cases = [
        ("rebase", "rebase --merge", "a rebase"),
        ("applies", "rebase --apply", "a rebase"),
        ("merge", "merge", "a merge"),
    ];
    let jobs = cases.map(|(id, command, _)| {
        let edit = "echo ours >file; git commit -qam ours; echo edit >>.gitignore";
        job(id, &format!("{edit}; ! git {command} --autostash up"))
    });
    let summary = run(&f, &jobs, 0);
    for (job, (id, _, operation)) in summary["jobs"].as_array().unwrap().iter().zip(cases) {
        assert_eq!(job["warnings"][0], format!("it left {operation} unfinished"));
        let kept = job["kept"].as_array().unwrap().last().unwrap();
        assert_eq!(kept["what"], format!("the autostash of {operation}"));
        let stashed = f.host(&format!("git show {}:.gitignore", text(&kept["branch"])));
        assert_eq!(stashed, "ignored\nedit\n");
        assert!(f.host(&format!("git log --format=%s stockade/{id}")).contains("ours\n"));
    }
    f.host("git fsck --no-dangling");
}

#[test]
fn a_commit_that_is_on_no_branch_is_kept_unless_the_job_replaced_it() {
    let f = repository();
    f.host("git config core.logAllRefUpdates false");
    // A commit that equals another job's may be in the repository already.
    let commit = "commit() { touch $1; git add $1; git commit -qm $PWD; }; set -e";
    let under = |name| format!("commit a; git update-ref {name} HEAD; git reset -q --hard main");
    let jobs = [
        ("detached", "git switch -qd; commit a; git switch -q -"),
        ("further", "git worktree add -qd $TMPDIR/side; cd $TMPDIR/side; commit a"),
        ("wip", &under("refs/wip/x")),
        ("private", &under("refs/worktree/x")),
        ("rebases", "git switch -qd; commit a; git rebase -q main stockade/rebases"),
        ("replays", "git switch -qd; commit a; git rebase -qf main~ stockade/replays"),
        ("points", "git switch -qd; commit a; git symbolic-ref HEAD refs/heads/stockade/points"),
        (
            "plumbs",
            "git switch -qd; touch a; git add a; git update-ref HEAD $(git commit-tree -m a -p @ $(git write-tree)); git switch -q -",
        ),
        ("tidy", "commit a; git commit -q --amend -m b; git switch -qd main~; git switch -q -"),
        ("redoes", "commit a; git rebase -qf --signoff main"),
    ];
    let summary = run(&f, &jobs.map(|(id, script)| job(id, &format!("{commit}; {script}"))), 0);
    let kept: [_; 10] =
        std::array::from_fn(|at| listed(&summary["jobs"][at], "kept", &["what"]).concat());
    let expected = [
        "the work on a detached HEAD",
        "the HEAD of the worktree side",
        "the ref refs/wip/x",
        "the ref refs/worktree/x",
        "the work on a detached HEAD",
        "the work on a detached HEAD",
        "the work on a detached HEAD",
        "the work on a detached HEAD",
        "",
        "",
    ];
    assert_eq!(kept, expected);
    for (id, _) in &jobs[..8] {
        assert_eq!(f.host(&format!("git diff --name-only main stockade-kept/{id}/1")), "a\n");
    }
    assert!(text(&summary["jobs"][1]["warnings"][0]).contains("added the worktree side"));
    assert_eq!(summary["jobs"][8]["warnings"], json!([]));
}

#[test]
fn an_edit_that_git_was_told_to_overlook_is_committed() {
    let f = repository();
    f.host("git config extensions.worktreeConfig true");
    f.host("mkdir in out; touch in/a out/a out/b 'é \"x'; git add .; git commit -qm third");
    let edit = "echo other | tee file é*x";
    let marks = |flag| format!("git update-index --{flag} file é*x out/b");
    let (assume, skip) = (marks("assume-unchanged"), marks("skip-worktree"));
    let jobs = [
        job("assumes", &format!("{assume}; {edit}; rm out/b")),
        job("skips", &format!("{skip}; {assume}; {edit}; rm out/b")),
        job("sparse", "git sparse-checkout set in && mkdir out && echo new | tee out/a out/c"),
    ];
    let summary = run(&f, &jobs, 0);
    let changed = |id: &str| {
        f.host(&format!("git diff -z --name-only main stockade/{id}")).replace('\0', ",")
    };
    assert_eq!(changed("assumes"), "file,out/b,é \"x,");
    assert_eq!(changed("skips"), "file,é \"x,");
    assert_eq!(changed("sparse"), "out/a,out/c,");
    assert_eq!(listed(&summary, "jobs", &["warnings"]), ["[]"; 3]);
}

#[test]
fn a_job_gets_the_main_checkouts_saved_rules_for_its_own_files() {
    let f = repository();
    f.host("mkdir -p data/deep");
    let paths = ["--write", ".mcp.json", "--write", "../outside", "--write", "data/deep"];
    f.run(&[&["allow", "--save"][..], &paths].concat()).ok();
    let script = format!(
        "touch .mcp.json {}/made && ! touch {1}/.mcp.json && ! touch {1}/data/deep/a",
        f.at("outside"),
        f.at("ws")
    );
    run(&f, &[job("one", &script)], 0);
    assert_eq!(
        f.host("git diff --name-only main stockade/one; ls ../outside/made"),
        ".mcp.json\n../outside/made\n"
    );
    f.run(&["trust", "--revoke"]).ok();
    run(&f, &[job("one", &script)], 1);
}

#[test]
fn a_changed_job_starts_clean_and_the_earlier_work_is_kept() {
    let f = repository();
    run(&f, &[job("one", "touch first ignored")], 0);
    f.host("touch ../ws.worktrees/one/mine; git commit -q --allow-empty -m third");
    let summary = run(&f, &[job("one", "ls >seen; test -e tried || ! touch tried")], 1);
    assert_eq!(f.read("ws.worktrees/one/seen"), "file\nseen\n");
    assert_eq!(summary["jobs"][0]["git"]["base"], commit_of(&f, "main"));
    let aside = f.at("ws.worktrees/.one.kept-1");
    assert_eq!(
        listed(&summary["jobs"][0], "kept", &["branch", "path"]),
        [format!("stockade-kept/one/1 {aside}")]
    );
    assert_eq!(
        f.host(&format!(
            "git worktree prune; cd {aside}; git status -sb --ignored; git ls-files first"
        )),
        "## stockade-kept/one/1\n?? mine\n!! ignored\nfirst\n"
    );
    // The same job goes on where it failed, unless it is to be fresh.
    assert_eq!(batch(&f, &["--worktrees", "--retry-failed"], 0)["jobs"][0]["kept"], json!([]));
    batch(&f, &["--worktrees", "--fresh"], 1);
    assert_eq!(f.host("git show stockade-kept/one/2:seen"), "file\nseen\ntried\n");
}

#[test]
fn a_killed_batch_loses_no_commit_even_if_the_worktree_is_removed() {
    for is_removed in [false, true] {
        let f = repository();
        f.write(
            "jobs.jsonl",
            lines(&[job("one", "touch a; git add a; git commit -qm a; touch b; sleep 100")]),
        );
        let running = f.start(&["batch", "../jobs.jsonl", "--worktrees"]);
        eventually("the job has worked", || f.exists("ws.worktrees/one/b"));
        f.write("other.jsonl", lines(&[job("one", "true")]));
        f.run(&["batch", "../other.jsonl", "--worktrees"]).exits(1).says("another batch");
        f.host("git gc -q --prune=now; git fsck --no-dangling");
        running.signal(Signal::SIGKILL);
        running.finish();
        eventually("the job has ended", || f.run(&["show", "one"]).code == 0);
        if is_removed {
            f.host("rm -r ../ws.worktrees/one; git worktree prune");
        }
        run(&f, &[job("one", "true")], 0);
        let kept = f.host("git diff --name-only main stockade-kept/one/1");
        assert_eq!(kept, if is_removed { "a\n" } else { "a\nb\n" });
    }
}

#[test]
fn large_files_submodules_and_the_repositorys_settings_work_in_a_job() {
    let f = repository();
    f.write("ws/team.config", "[team]\nname = blue\n");
    f.write("home/.gitconfig", format!("{IDENTITY}[protocol \"file\"]\nallow = always\n"));
    f.host(
        "git clone -q . ../outside/lib; git submodule -q add $PWD/../outside/lib
         git lfs install; git lfs track '*.bin'; echo old >old.bin; git add .; git commit -qm third
         git config include.path ../team.config; echo excluded >>.git/info/exclude",
    );
    let script = "set -e; test $(git config team.name) = blue; git submodule update --init
        rm old.bin; git checkout old.bin; grep old old.bin; echo new >new.bin; touch excluded";
    let reads = json!({"read": [f.at("outside"), f.at("ws/team.config")]});
    let summary = run(&f, &[with(job("one", script), reads)], 0);
    assert_eq!(summary["jobs"][0]["warnings"], json!([]));
    assert_eq!(summary["jobs"][0]["git"]["dirty"], false);
    assert_eq!(f.host("git merge -q stockade/one; cat new.bin; git ls-files excluded"), "new\n");
    assert_eq!(f.host("git -C ../ws.worktrees/one/lib log -1 --format=%s"), "second\n");
}

#[test]
fn the_clis_keep_the_main_checkouts_rules_and_trust_in_a_job() {
    let (f, _model) = Model::start(Who::Caller);
    f.write("home/.gitconfig", IDENTITY);
    f.write("ws/.codex/config.toml", "developer_instructions = 'The project says so.'");
    f.host("touch data; git add .; git commit -qm a");
    f.host(r#"printf '\n[projects."%s"]\ntrust_level = "trusted"\n' $PWD >>~/.codex/config.toml"#);
    f.write("ws/.claude/settings.local.json", r#"{"permissions": {"deny": ["Bash(rm:*)"]}}"#);
    let prompt = script(json!([{"shell": "touch ran"}, {"shell": "rm data"}]));
    let claude =
        json!({"id": "claude", "command": ["claude", "--allowedTools", "Bash", "-p", prompt]});
    run(&f, &[claude, json!({"id": "codex", "command": ["codex", "exec", "hello"]})], 0);
    assert_eq!(f.host("git diff --name-status HEAD stockade/claude"), "A\tran\n");
    let home = f.json(&["show", "codex"])["paths"]["home"].take();
    f.host(&format!("grep -r 'The project says so' {home}/.codex/sessions"));
}

#[test]
fn any_receipt_says_whether_head_holds_the_runs_work() {
    let f = repository();
    f.write("home/.config/git/ignore", "*.tmp");
    f.host("mkdir sub; echo '*.txt text eol=crlf' >.gitattributes; git add .; git commit -qm third; git gc -q; touch users");
    for (script, dirty) in [
        ("touch ignored a.tmp; mkdir out; echo '*' >out/.gitignore; touch out/a", false),
        ("echo more >>file", true),
        ("echo again >>file; git add file", true),
        ("git checkout -q HEAD file", false),
        ("chmod +x file", true),
        ("printf 'a\\r\\n' >sub/a.txt; ln -s a.txt sub/link; git add sub; git commit -qm a", false),
        ("rm sub/link", true),
        ("touch sub/new", true),
    ] {
        let base = commit_of(&f, "HEAD");
        f.sh(&[], script).ok();
        let expected =
            json!({"branch": "main", "base": base, "head": commit_of(&f, "HEAD"), "dirty": dirty});
        assert_eq!(f.receipt()["git"], expected, "{script}");
    }
    f.sh(&["--enforcement", "landlock"], "git switch -q --detach").ok();
    assert_eq!(
        listed(&json!({"all": [f.receipt()["git"]]}), "all", &["branch", "dirty"]),
        ["null null"]
    );

    // A repository that the run cannot read is not described, whatever it points to.
    f.write("outside/.git", format!("gitdir: {}\n", f.at("ws/.git")));
    f.sh(&["-C", "../outside"], "true").ok();
    assert_eq!(f.json(&["show", "-C", "../outside"])["git"], Value::Null);
}

/// Git 2.47 wrote the samples, in blocks of 256 bytes. Later tables delete `branch-7` and move
/// `branch-8`, and `expected` is what `git for-each-ref` said.
#[test]
fn refs_are_read_from_every_block_and_table_of_a_reftable() {
    for format in ["sha1", "sha256"] {
        let f = Fixture::new();
        let sample = format!("{}/tests/reftable/{format}", env!("CARGO_MANIFEST_DIR"));
        f.host(&format!("mkdir -p main/.git/worktrees/w; cp -r {sample} main/.git/reftable"));
        let expected = f.read("ws/main/.git/reftable/expected");
        f.write("ws/main/.git/worktrees/w/commondir", "../..\n");
        f.write("ws/.git", "gitdir: main/.git/worktrees/w\n");
        for branch in ["alias", "branch-0", "branch-7", "branch-8", "branch-40", "main"] {
            f.write("ws/main/.git/worktrees/w/HEAD", format!("ref: refs/heads/{branch}\n"));
            f.sh(&[], "true").ok();
            let name = format!(" refs/heads/{branch}");
            let head = expected.lines().find_map(|line| line.strip_suffix(&name));
            assert_eq!(f.receipt()["git"]["head"], json!(head), "{branch}");
        }
    }
}

#[test]
fn worktrees_work_on_a_host_that_has_no_broker() {
    let mut f = repository();
    f.deny_calls(&["listener"]);
    run(&f, &[with(job("one", "echo work >file"), json!({"enforcement": "landlock"}))], 0);
    assert_eq!(f.host("git show stockade/one:file"), "work\n");
}

#[test]
fn a_job_switches_across_tracked_settings_and_undo_leaves_its_commits() {
    let f = repository();
    f.host(
        "echo old >.envrc; git add .; git commit -qm old; echo new >.envrc; git commit -qam new",
    );
    let script = "git checkout -q HEAD~ && grep old .envrc && git checkout -q - && echo work >file";
    run(&f, &[job("one", script)], 0);
    f.run(&["undo", "one"]).ok();
    assert_eq!(f.host("cat ../ws.worktrees/one/file; git show stockade/one:file"), "start\nwork\n");
}
