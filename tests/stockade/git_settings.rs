//! The user's git settings hold in a run as they do bare, and their secrets stay out.

use crate::support::{Fixture, Out, Who, listed};

const IDENTITY: &str = "[user]\nname = Fixture\nemail = fixture@example.test\n";
const COMMIT: &str = "git commit -q --allow-empty -m x";

/// The workspace is a repository, and the user's config has `settings`.
fn with_config(settings: &str) -> Fixture {
    let f = Fixture::of(Who::User);
    f.write("home/.gitconfig", IDENTITY);
    f.host(&format!("git init -qb main; {COMMIT}"));
    f.write("home/.gitconfig", format!("{IDENTITY}{settings}"));
    f
}

/// With the launch's warnings.
fn run(f: &Fixture, options: &[&str], script: &str) -> Out {
    f.run(&[&["run"], options, &["--", "bash", "-c", script]].concat())
}

fn not_carried(f: &Fixture) -> String {
    listed(&f.receipt(), "not_carried", &["what"]).join("\n")
}

#[test]
fn git_lists_the_same_settings_as_it_does_bare() {
    let f = with_config(
        "[alias]\nlg = log --graph --pretty=format:'%C(yellow)%h%Creset %s <%an>'\npat = add -p\n\
         odd = \"!f() { echo \\\"a\\\\b # c\\\"; }; f\" ; note\nlong = log \\\n  -1\n\
         [pull]\nrebase = true\n[Filter.Old]\nclean = cat\n[safe]\ndirectory =\ndirectory = /srv/a\n\
         [url \"git@example.test:\"]\ninsteadOf = ex:\n[interactive]\nsingleKey = yes\n\
         [include]\npath = sub/one\npath = missing\n[core]\ncommentChar = \";\"\n",
    );
    f.write("home/sub/one", "\u{feff}[pull]\r\nrebase = merges\r\n[include]\r\npath = two\r\n");
    f.write("home/sub/two", "[user]\nname = \" Zoë\\t\"\n");
    f.write("home/.config/git/config", "[pull]\nrebase = false\nff = only\n");
    let script = "git config -l | grep -v ^include; git odd; git config --global pull.rebase";
    let out = run(&f, &[], script).ok().prints(f.host(script).trim_end());
    assert!(!out.stderr.contains("not carried"), "{out:?}");
}

#[test]
fn git_itself_decides_which_includes_hold() {
    let f = with_config("");
    let conditions = [
        "gitdir:~/work/",
        "gitdir/i:~/WORK/app/NESTED/",
        "gitdir:./work/app/.git/worktrees/",
        "gitdir:/elsewhere/",
        "onbranch:topic/",
        "hasconfig:remote.*.url:git@example.test:corp/**",
    ];
    let mut config = IDENTITY.to_owned();
    for (number, condition) in conditions.iter().enumerate() {
        config += &format!("[includeIf \"{condition}\"]\npath = ~/inc/{number}\n");
        f.write(&format!("home/inc/{number}"), format!("[test]\nheld = {number}\n"));
    }
    f.write("home/.gitconfig", config);
    f.host(&format!(
        "git init -qb main ~/work/app; cd ~/work/app; {COMMIT}; mkdir sub; git init -q nested
         git worktree add -q ../../tree"
    ));
    let held = "held() { git config --get-all test.held | xargs; }; held";
    let script = format!(
        "{held}; (cd nested; held); git switch -qc topic/a; held
         git remote add origin git@example.test:corp/a; held"
    );
    f.sh(&["-C", "../home/tree"], held).ok().prints("0 2");
    f.sh(&["-C", "../home/work/app/sub"], held).ok().prints("0");
    f.sh(&["-C", "../home/work/app"], &script).ok().prints("0\n0 1\n0 4\n0 4 5");
}

#[test]
fn global_ignores_attributes_and_templates_hold_even_under_a_json_contract() {
    let f = with_config("[commit]\ntemplate = ~/message\n");
    f.write("home/message", "From the template\n");
    f.write("home/.config/git/ignore", ".env\nsecrets\n*.key\n");
    f.write("home/.config/git/attributes", "*.txt marked\n");
    f.write("home/.config/git/credentials", "https://u:pw@example.test\n");
    f.write("home/.ignored", ".env\nother\n");
    f.host("touch .env other a.txt");
    let script =
        "git add -An; git check-attr marked a.txt; cat \"$(git config --path commit.template)\"";
    f.sh(&[], script)
        .ok()
        .prints("add 'a.txt'\nadd 'other'\na.txt: marked: set\nFrom the template");
    f.sh(&[], &format!("cat {}", f.at("home/.config/git/credentials"))).says("Permission denied");

    f.host("git config --global core.excludesFile '~/.ignored'");
    let contract = format!(r#"{{"execution_root": "{}", "allowed_prefixes": ["."]}}"#, f.at("ws"));
    f.write("outside/contract.json", contract);
    f.sh(&["--contract", &f.at("outside/contract.json")], "git add -An").ok().prints("add 'a.txt'");
    f.sh(&["--hide", "~/.gitconfig"], "git config user.name").exits(1);
}

#[test]
fn global_hooks_and_scripts_run_and_their_neighbours_stay_unread() {
    let f = with_config(
        "[core]\nhooksPath = ~/.hooks\n[alias]\nhi = !$HOME/tools/hi\nlib = !sh ~/.hooks/lib\n[filter \"up\"]\nclean = ~/tools/up\n",
    );
    f.script("home/tools/guard", "# BEGIN RSA PRIVATE KEY\n. ~/.hooks/lib; [ ! -e bad ] || refuse");
    f.write("home/.hooks/lib", "refuse() { echo guarded >&2; exit 1; }\n");
    f.link("home/.hooks/pre-commit", "../tools/guard");
    f.script("home/tools/hi", "echo hi");
    f.script("home/tools/up", "tr a-z A-Z");
    f.write("home/tools/notes", "mine");
    let script = "echo 'a filter=up' >.gitattributes; echo a >a; git add a; git commit -qm a; git hi; git show :a";
    run(&f, &[], script).ok().prints("hi\nA");
    f.sh(&[], &format!("touch bad; {COMMIT}")).exits(1).says("guarded");
    f.sh(&[], &format!("cat {}", f.at("home/tools/notes"))).says("Permission denied");
    f.sh(&["--hide", "~/.hooks"], &format!("rm bad; {COMMIT}")).exits(1).says("pre-commit");
    f.sh(&[], "echo >~/.hooks/lib").says("Permission denied");
}

#[test]
fn a_hook_or_a_filter_that_cannot_come_in_stops_git() {
    let f = with_config(
        "[core]\nhooksPath = ~/.hooks\n[filter \"f\"]\nclean = sh -c cat --token=t0ken\n",
    );
    f.script("home/.hooks/pre-commit", "API_TOKEN=9f86d081884c7d659a2feaa0c55ad015");
    f.script("home/.hooks/post-checkout", "echo ran >&2");
    f.write("home/.ssh/id", "key");
    f.link("home/.hooks/id", "../.ssh/id");
    run(&f, &[], COMMIT).exits(1).says("pre-commit: git's `core.hookspath` needs it");
    f.sh(&[], "git switch -qc other").ok().says("ran");
    f.sh(&[], "cat ~/.hooks/pre-commit ~/.hooks/id").exits(1).prints("");
    let script = "echo 'a filter=f' >.gitattributes; echo a >a; git add a";
    run(&f, &[], script).exits(128).says("filter.clean in");
}

#[test]
fn a_shared_directory_of_hooks_is_not_granted_whole() {
    let f = with_config("[core]\nhooksPath = ~/.config\n");
    f.script("home/.config/pre-commit", "echo ran >&2");
    f.write("home/.config/other/login", "mine");
    f.sh(&[], COMMIT).ok().says("ran");
    f.sh(&[], &format!("cat {}", f.at("home/.config/other/login"))).says("Permission denied");
}

#[test]
fn what_an_agent_could_have_written_brings_nothing_in() {
    let f = with_config("[include]\npath = ../ws/team\npath = ../ws/link\n");
    f.write("outside/private", "[test]\nprivate = pr1vate\n");
    f.link("ws/link", "../outside/private");
    let private = f.at("outside/private");
    f.write(
        "ws/team",
        format!("[test]\nteam = yes\n[include]\npath = {private}\n[core]\nexcludesFile = {private}\n[alias]\nx = !{private}\n"),
    );
    run(&f, &[], &format!("git config test.team; cat {private}"))
        .prints("yes")
        .says("an agent could have")
        .says("Permission denied");
    f.assert_no_file_holds("state", "pr1vate");
}

#[test]
fn secrets_stay_out_and_are_named() {
    let f = with_config(
        "[credential]\nhelper = \"!echo password=t0ken\"\n[http \"https://a.test/\"]\nextraHeader = X: t0ken\n\
         [url \"https://me:t0ken@mirror.test/\"]\ninsteadOf = https://a.test/\n[github]\ntoken = t0ken\n\
         [sendemail]\nsmtpPass = t0ken\n[http]\nproxy = me:t0ken@proxy.test\n# t0ken\n\
         [alias]\nup = !curl --token t0ken\n[commit]\ntemplate = ~/.netrc\n[include]\npath = broken\n\
         [includeIf \"hasconfig:remote.*.url:https://me:t0ken@a.test/**\"]\npath = x\n",
    );
    f.write("home/.netrc", "machine a.test password t0ken");
    f.write("home/broken", "[github]\ntoken t0ken\n");
    let out = run(&f, &[], "git ls-remote --get-url https://a.test/r").ok();
    assert!(!out.stderr.contains("t0ken") && !out.stderr.contains("credential.helper"), "{out:?}");
    out.prints("https://mirror.test/r").says("broken: it cannot be read or parsed");
    f.assert_no_file_holds("state", "t0ken");
    let omitted = not_carried(&f);
    let names = "http.extraheader url.insteadof github.token sendemail.smtppass \
                 http.proxy alias.up .netrc includeif.path";
    for name in names.split_whitespace() {
        assert!(omitted.contains(name), "{name} in {omitted}");
    }
}

#[test]
fn a_config_that_signs_gives_no_unsigned_commit_unasked() {
    let f = with_config("[gpg]\nformat = ssh\n[user]\nsigningKey = ~/.ssh/id\n[commit]\ngpgSign\n");
    f.host(&format!("mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/id; {COMMIT}"));
    run(&f, &[], &format!("{COMMIT}; git cat-file commit HEAD | grep -c gpgsig")).prints("1");
    let hidden = ["--hide", "../home/.ssh"];
    run(&f, &hidden, COMMIT).exits(128).says("your key for signing").says("--no-gpg-sign");
    f.sh(&hidden, &format!("{COMMIT} --no-gpg-sign")).ok();

    f.write("home/signing", "[commit]\ngpgSign\n");
    f.write(
        "home/.gitconfig",
        format!("{IDENTITY}[includeIf \"gitdir:~/work/\"]\npath = signing\n"),
    );
    assert!(!run(&f, &[], COMMIT).ok().stderr.contains("sign"));
}

#[test]
fn a_new_repository_gets_the_templates_hooks_and_no_other() {
    let f = with_config("[init]\ntemplateDir = ~/.template\n");
    f.host("cp -r /usr/share/git-core/templates ~/.template");
    f.write("home/.template/info/exclude", "mine\n");
    f.sh(&[], "git init -q a && git clone -q . b && cat {a,b}/.git/info/exclude")
        .ok()
        .prints("mine\nmine");
    let long = format!("# {}\necho refused by the template; exit 1", "x".repeat(20_000));
    f.script("home/.template/hooks/pre-commit", &long);
    f.script("home/.template/hooks/parts/one", "true");
    f.link("home/.template/hooks/pre-push", "pre-commit");
    f.host("git init -q bare");
    run(&f, &[], "git init -q c && git clone -q . cloned && cd c && git commit --allow-empty -m a")
        .exits(1)
        .says("refused by the template");
    f.host("for made in c cloned; do diff -r --no-dereference {bare,$made}/.git/hooks; done");

    let tries = "git init -q --template= n; mkdir n/.git/hooks; hook=c/.git/hooks/pre-commit
        sed s/refused/changed/ $hook >changed; head -c 8192 $hook >part
        for try in 'changed n/.git/hooks/pre-commit' \"$hook n/.git/hooks/post-commit\" \\
            \"$hook .git/hooks/pre-commit\" 'part n/.git/hooks/pre-commit'; do cp $try; done
        ln -s ../../changed n/.git/hooks/pre-push
        find {.,n}/.git/hooks ! -type d ! -name '*.sample' ! -empty";
    f.sh(&[], tries).ok().prints("");
    f.sh(&[], "git init -q --template= d && git clone -q --template= . e").ok();
}

#[test]
fn lfs_commits_pointers_and_checks_out_content() {
    let mut f = with_config("");
    let search = std::env::var("PATH").unwrap();
    let lfs = f.host(&format!("PATH='{search}' type -P git-lfs"));
    // A file that a thread of ours has open cannot be executed, so another process writes it.
    f.host(&format!("cp {} ../bin", lfs.trim()));
    f.host("git lfs install --skip-repo");
    // Debian's package also sets the filters for the whole system.
    f.set("GIT_CONFIG_NOSYSTEM", "1");
    let script = "set -e; git lfs track '*.bin' >/dev/null; head -c 3000000 /dev/zero >a.bin
        git add -A; git commit -qm big; git cat-file -s :a.bin; rm a.bin; git checkout -q a.bin
        git clone -q . copy; stat -c %s a.bin copy/a.bin";
    f.sh(&["--env", "GIT_CONFIG_NOSYSTEM"], script).ok().prints("132\n3000000\n3000000");
    assert!(f.read("ws/.git/hooks/pre-push").contains("git lfs pre-push"));
}

#[test]
fn a_session_keeps_its_own_settings_until_a_wider_run_and_gets_the_users_afresh() {
    let f = with_config("[test]\nold = user\n");
    let show = "git config --get-regexp '^test'";
    f.sh(&[], &format!("[ -e once ] || git config --global test.own run; touch once; {show}")).ok();
    f.write("home/.gitconfig", "[test]\nnew = user\n");
    f.run(&["resume", "-q"]).ok().prints("test.new user\ntest.own run");
    f.sh(&[], show).ok().prints("test.new user");
    f.sh(&[], &format!("[ -e twice ] || git config --global test.own run; touch twice; {show}"))
        .ok();
    f.run(&["resume", "-q", "-w", &f.at("outside")]).ok().prints("test.new user");
}

#[test]
fn a_repository_that_names_hooks_in_home_is_warned_of() {
    let f = with_config("");
    f.script("home/hooks/pre-commit", "exit 1");
    f.host("git config core.hooksPath '~/hooks'");
    run(&f, &[], "true").ok().says("core.hookspath in").says("the run's own HOME");
}

#[test]
fn a_config_that_is_not_utf8_comes_in_and_a_spoilt_value_is_named() {
    let f = with_config("");
    f.write("home/.gitconfig", b"# caf\xe9\n[pull]\nrebase = true\n[user]\nname = Zo\xeb\n");
    run(&f, &[], "git config pull.rebase").ok().prints("true").says("some letters of user.name");
}

#[test]
fn hooks_that_another_user_cannot_reach_are_warned_of() {
    let f = Fixture::of(Who::Root);
    f.write("home/.gitconfig", "[core]\nhooksPath = ~/hooks\n");
    f.script("home/hooks/pre-commit", "exit 1");
    for (mode, warns) in [("700", true), ("755", false)] {
        f.host(&format!("chmod 755 ..; chmod {mode} ~"));
        let plan = run(&f, &["--dry-run", "--user", "65534"], "true").ok().stdout;
        assert_eq!(plan.contains("may not run these hooks"), warns, "{plan}");
    }
}
