//! Whatever any of git's configs would have it run is protected, and ordinary sources are not.

use crate::support::{Fixture, Who};

fn repository() -> Fixture {
    let f = Fixture::of(Who::User);
    f.host("git init -q");
    f
}

/// Appends to each file in a run. Those in `protected` must be refused, and the others written.
#[track_caller]
fn assert_protects(f: &Fixture, protected: &[&str], writable: &[&str]) {
    let files = [protected, writable].concat();
    for file in &files {
        std::fs::create_dir_all(f.path("ws").join(file).parent().unwrap()).unwrap();
    }
    let append =
        |file| format!("{{ echo '# x' >>'{file}' && echo written; }} 2>&1 | sed 's/.*: //'\n");
    let out = f.sh(&[], &files.iter().map(append).collect::<String>()).ok();
    assert_eq!(out.stdout.lines().count(), files.len(), "{}", out.stdout);
    for (file, result) in files.iter().zip(out.stdout.lines()) {
        let expected = if protected.contains(file) { "Permission denied" } else { "written" };
        assert_eq!(result, expected, "{file}");
    }
}

#[test]
fn hooks_are_protected_whichever_config_names_them() {
    let hooks_path = "[core]\nhooksPath = .githooks\n";
    let set_ups: [&dyn Fn(&mut Fixture); 7] = [
        &|f| f.set("GIT_CONFIG_SYSTEM", f.at("outside/config")),
        &|f| f.set("GIT_CONFIG_GLOBAL", "../outside/config"),
        &|f| {
            f.write("outside/git/config", hooks_path);
            f.set("XDG_CONFIG_HOME", f.at("outside"));
        },
        &|f| {
            f.set("GIT_CONFIG_COUNT", "1");
            f.set("GIT_CONFIG_KEY_0", "include.path");
            f.set("GIT_CONFIG_VALUE_0", f.at("outside/config"));
        },
        &|f| f.set("GIT_CONFIG_PARAMETERS", r"'a.b'='it'\''s' 'c.d'= 'core.hooksPath'='.githooks'"),
        &|f| f.set("GIT_CONFIG_PARAMETERS", "'Core.HooksPath=.githooks'"),
        &|f| {
            f.write("outside/system", "[include]\npath = config\n");
            f.set("GIT_CONFIG_SYSTEM", f.at("outside/system"));
        },
    ];
    for set_up in set_ups {
        let mut f = repository();
        f.write("outside/config", hooks_path);
        set_up(&mut f);
        assert_eq!(f.host("git config core.hooksPath"), ".githooks\n");
        assert_protects(&f, &[".githooks/pre-commit"], &["src/main.c"]);
    }
}

#[test]
fn a_git_under_another_prefix_has_a_system_config_of_its_own() {
    let mut f = repository();
    f.script("outside/git-2/bin/git", "");
    f.write("outside/git-2/etc/gitconfig", "[core]\nhooksPath = installed\n");
    f.link("outside/brew/bin/git", "../../git-2/bin/git");
    f.write("outside/brew/etc/gitconfig", "[include]\npath = %(prefix)/more\n");
    f.write("outside/brew/more", "[core]\nhooksPath = linked\n");
    f.prepend_path(&f.at("outside/brew/bin"));
    assert_protects(&f, &["installed/pre-commit", "linked/pre-commit"], &["other/pre-commit"]);
}

#[test]
fn a_config_in_the_workspace_is_protected_though_there_is_no_repository() {
    let mut f = Fixture::of(Who::User);
    f.write("ws/dotfiles/gitconfig", format!("[core]\nhooksPath = {}\n", f.at("ws/hooks")));
    f.link("home/.gitconfig", &f.at("ws/dotfiles/gitconfig"));
    f.set("GIT_CONFIG_SYSTEM", f.at("ws/system"));
    assert_protects(&f, &["dotfiles/gitconfig", "hooks/pre-push", "system"], &["dotfiles/inputrc"]);
}

#[test]
fn each_key_that_names_a_program_protects_it() {
    let mut f = repository();
    let keys = [
        "core.fsmonitor",
        "core.sshCommand",
        "core.editor",
        "core.pager",
        "core.askPass",
        "core.gitProxy",
        "core.alternateRefsCommand",
        "sequence.editor",
        "pager.log",
        "filter.a.clean",
        "filter.a.smudge",
        "filter.a.process",
        "diff.external",
        "diff.a.command",
        "diff.a.textconv",
        "merge.a.driver",
        "difftool.a.cmd",
        "mergetool.a.path",
        "gpg.program",
        "gpg.ssh.program",
        "gpg.ssh.defaultKeyCommand",
        "interactive.diffFilter",
        "trailer.a.cmd",
        "remote.a.uploadpack",
        "sendemail.toCmd",
        "hook.a.command",
    ];
    let after_a_mark =
        ["alias.a", "credential.helper", "credential.https://a.test.helper", "submodule.a.update"];
    let mut protected = vec!["template/hooks/x".to_owned(), "variable".into(), "old-form".into()];
    for (mark, keys) in [("", &keys[..]), ("!", &after_a_mark)] {
        for key in keys {
            let file = format!("tools/{}", protected.len());
            f.host(&format!("git config --file ../outside/config {key} '{mark}{file}'"));
            protected.push(file);
        }
    }
    f.host("git config init.templateDir template; echo '[filter.old] clean = ./old-form' >>.git/config");
    f.set("GIT_CONFIG_SYSTEM", f.at("outside/config"));
    f.set("GIT_SSH_COMMAND", "./variable -v");
    let protected: Vec<_> = protected.iter().map(String::as_str).collect();
    assert_protects(&f, &protected, &["tools/other"]);
}

/// A repository whose config has each command as a shell alias.
fn with_aliases(commands: &[&str]) -> Fixture {
    let f = repository();
    for (index, command) in commands.iter().enumerate() {
        let words = ["git", "config", &format!("alias.a{index}"), &format!("!{command}")];
        assert!(f.program(&words).status().unwrap().success());
    }
    f
}

#[test]
fn a_script_is_found_wherever_the_command_runs_it() {
    let cases = [
        ("python3.12 -u tools/clean.py %f", "tools/clean.py"),
        ("python3 -W ignore -m tools.strip", "tools/strip.py"),
        ("sh plain", "plain"),
        ("A=1 env -u B C=2 timeout 5 ./wrapped", "wrapped"),
        ("uv run python run.py", "run.py"),
        ("f() { cat \"$1\" | './with space' >out/log; }; f", "with space"),
        ("cd sub && ./inner", "sub/inner"),
        ("bash -euc 'if true; then . lib/env.sh; fi'", "lib/env.sh"),
        ("\"$(git rev-parse --show-toplevel)/top\" \"$@\"", "top"),
        ("echo `./quoted` $(./substituted)", "quoted"),
        ("d=tools; $d/assigned", "tools/assigned"),
        ("$HOME/../ws/from-home", "from-home"),
        ("sed -E -f clean.sed", "clean.sed"),
        ("ssh -F ssh_config", "ssh_config"),
        ("on-path", "bin/on-path"),
    ];
    let mut f = with_aliases(&cases.map(|(command, _)| command));
    f.write("ws/plain", "");
    f.write("ws/tools/strip.py", "");
    f.script("ws/bin/on-path", "");
    f.prepend_path(&f.at("ws/bin"));
    let protected = [&cases.map(|(_, file)| file)[..], &["substituted"]].concat();
    assert_protects(&f, &protected, &["out/log", "sub/other", "tools/other.py", "bin/other"]);
}

#[test]
fn what_a_command_only_works_on_stays_writable() {
    let f = with_aliases(&[
        "make test",
        "cd src && cargo build",
        "git add src/main.py . && git diff -- src/",
        "python3 -m pytest src/main.py",
        "python3 src",
        "black --config pyproject.toml src/main.py",
        "sed -i s/a/b/ src/main.py; perl -pi -e s/a/b/ src/main.py",
        "for f in src/main.py src/*.c; do wc \"$f\" >src/count; done",
        "echo './src/main.py; x' # ./src/main.py",
        "uv run ruff check src/main.py",
    ]);
    f.host("git config alias.plain 'log src/main.py'; git config core.fsmonitor false");
    let sources = ["Makefile", "test", "src/main.py", "src/count", "pyproject.toml", "false"];
    for file in sources {
        f.write(&format!("ws/{file}"), "");
    }
    assert_protects(&f, &[], &[&sources[..], &["src/new.py"]].concat());
    f.sh(&[], "mv src lib && rm -r lib").ok();
}

#[test]
fn hooks_at_the_top_of_the_checkout_are_protected_by_name() {
    let f = repository();
    f.host("git config core.hooksPath .");
    assert_protects(&f, &["pre-commit", "post-checkout"], &["README"]);
}

#[test]
fn a_worktree_has_its_own_config_and_its_own_copy_of_each_script() {
    let f = repository();
    f.host(
        "git -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m one
         git worktree add -q inner; git config extensions.worktreeConfig true
         git config core.hooksPath .githooks; git -C inner config --worktree core.editor ./edit",
    );
    assert_protects(&f, &["inner/.githooks/pre-commit", "inner/edit"], &["inner/file", "edit"]);
}

#[test]
fn a_script_can_be_unprotected() {
    let f = with_aliases(&["./release"]);
    assert_protects(&f, &["release"], &[]);
    f.sh(&["--unprotect", "release"], "echo x >>release").ok();
}

#[test]
fn commands_that_grow_without_end_do_not_hold_up_the_next_launch() {
    let doubling = format!("a=x; {} ./after-doubling", "a=$a$a; ".repeat(80));
    let nested = format!("./before-nesting {}", "$(".repeat(50_000));
    let wandering = format!("{} true", "cd a; ".repeat(20_000));
    let f = with_aliases(&[&doubling, &nested, &wandering]);
    assert_protects(&f, &["after-doubling", "before-nesting"], &["file"]);
}
