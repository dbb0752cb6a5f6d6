//! Real tools work with no flags in a project under HOME, and none of the user's tokens comes in.

use crate::projects::expose;
use crate::support::table::{DENIED, Fails, Works, table};
use crate::support::{Fixture, listed, text};

pub const TOKEN: &str = "dummy-token";

/// The workspace lies in HOME, as real ones do.
pub fn under_home() -> Fixture {
    let mut f = Fixture::new();
    f.set("HOME", f.root.display().to_string());
    f
}

fn with_package_managers() -> Fixture {
    let mut f = under_home();
    expose(&mut f, "node");
    f.prepend_path(concat!(env!("CARGO_MANIFEST_DIR"), "/.tools/managers/node_modules/.bin"));
    for name in ["a", "b", "c"] {
        f.write(
            "outside/package/package.json",
            format!(r#"{{"name": "{name}", "version": "1.0.0"}}"#),
        );
        f.host(&format!("tar czf {name}.tgz -C ../outside package"));
    }
    f.write(
        "ws/package.json",
        r#"{"license": "MIT", "scripts": {"test": "echo tested", "serve": "echo up; sleep 60"}}"#,
    );
    f
}

fn with_cargo(config: &str) -> Fixture {
    let mut f = under_home();
    expose(&mut f, "cargo");
    let home = std::env::var("HOME").unwrap();
    f.set("RUSTUP_HOME", std::env::var("RUSTUP_HOME").unwrap_or(format!("{home}/.rustup")));
    f.write("ws/Cargo.toml", "[package]\nname = 'app'\nedition = '2021'");
    f.write("ws/src/main.rs", "fn main() {}");
    f.write(".cargo/credentials.toml", format!("[registry]\ntoken = '{TOKEN}'"));
    f.write(".cargo/config.toml", config);
    f
}

/// A list that cargo read twice would be `tree tree`.
const ALIAS: &str = "[alias]\nmine = ['tree', '--format', 'ours']\n";

#[test]
fn cargo_has_the_users_config_once_and_wherever_it_runs() {
    let f = with_cargo(ALIAS);
    f.sh(&[], "cargo mine; cp -r . $TMPDIR/copy; cd $TMPDIR/copy; cargo mine")
        .ok()
        .prints("ours\nours");
    table(
        &f,
        &[],
        &[
            ("cat ../.cargo/config.toml", Works),
            ("cat ../.cargo/credentials.toml", DENIED),
            ("ls ../.cargo", DENIED),
            ("echo >> ../.cargo/config.toml", DENIED),
        ],
    );
    f.sh(&["--policy", "ci"], "cargo tree >&2 && cargo mine").exits(101).says("no such command");

    f.write(".cargo/config.toml", "");
    f.sh(&[], "cargo tree >&2 && cargo mine").exits(101).says("no such command");
    f.write(".cargo/config.toml", ALIAS);
    f.sh(&[], "cargo mine").ok();
    f.host("rm ../.cargo/config.toml");
    f.sh(&[], "cargo tree >&2 && cargo mine").exits(101).says("no such command");
}

#[test]
fn cargo_works_beside_a_token_in_its_config_and_cannot_read_it() {
    for secret in [format!("[registry]\ntoken = '{TOKEN}'"), format!("# token = '{TOKEN}'")] {
        let f = with_cargo(&format!("{ALIAS}{secret}"));
        table(&f, &[], &[("cargo mine", Works), ("cat ../.cargo/config.toml", DENIED)]);
        f.assert_no_file_holds("state", TOKEN);
    }
}

#[test]
fn yarn_reads_an_npmrc_above_the_project_and_never_its_token() {
    let f = with_package_managers();
    f.write("ws/yarn.lock", "");
    f.write(".npmrc", "");
    f.write(".netrc", TOKEN);
    table(&f, &[], &[("yarn --offline add ./a.tgz", Works), ("cat ../.netrc", DENIED)]);

    f.write(".npmrc", format!("fund=false\n//registry.test/:_authToken={TOKEN}"));
    f.sh(&[], "yarn --offline add ./b.tgz >&2; cat ../.npmrc").ok().prints("fund=false");
    f.sh(&["--policy", "ci"], "yarn --offline add ./c.tgz >&2 && cat ../.npmrc").ok().prints("");
    table(
        &f,
        &[],
        &[("yarn -s test", Works), ("cat ../.netrc", DENIED), ("echo >> ../.npmrc", DENIED)],
    );
    table(&f, &["--hide", "../.npmrc"], &[("cat package.json", Works), ("cat ../.npmrc", DENIED)]);
    let remedy = format!("add `-r {}`", f.at(".npmrc"));
    f.sh(&["--enforcement", "landlock"], "cat ../.npmrc").exits(1).says(&remedy);
    f.assert_no_file_holds("state", TOKEN);
}

#[test]
fn a_link_that_an_earlier_run_planted_above_the_project_is_not_followed() {
    let f = with_package_managers();
    f.write("outside/private", "name=value");
    f.write("ws/.yarnrc", "");
    f.sh(&[], "mkdir inner; ln -s ../outside/private .npmrc").ok();
    table(&f, &["-C", "inner"], &[("cat ../.yarnrc", Works), ("cat ../.npmrc", DENIED)]);

    // The user's own link leads into the workspace, where a run has put another.
    f.link(".npmrc", "ws/.npmrc");
    let rows = [
        ("cat .yarnrc", Works),
        ("cat ../outside/private", DENIED),
        ("cat ~/.npmrc", Fails("No such file")),
    ];
    table(&f, &[], &rows);
}

#[test]
fn a_json_contract_gains_no_file_above_the_project() {
    let f = with_package_managers();
    f.write(".npmrc", "");
    f.write("contract.json", r#"{"execution_root": "."}"#);
    table(
        &f,
        &["--contract", "../contract.json"],
        &[("cat package.json", Works), ("cat ../.npmrc", DENIED)],
    );
}

#[test]
fn npm_has_the_users_settings_without_their_token() {
    let mut f = under_home();
    expose(&mut f, "npm");
    let registry = "https://registry.test/";
    f.write(
        ".npmrc",
        format!("registry={registry}\nignore-scripts=true\n//registry.test/:_authToken={TOKEN}"),
    );
    let script = "npm config get registry; npm config get ignore-scripts";
    f.sh(&[], script).ok().prints(&format!("{registry}\ntrue"));
    let receipt = f.receipt();
    assert_eq!(text(&receipt["carried_in"][0]), ".npmrc");
    let expected = format!("//registry.test/:_authToken in {}", f.at(".npmrc"));
    assert!(listed(&receipt, "not_carried", &["what"]).contains(&expected), "{receipt:#}");
    f.assert_no_file_holds("state", TOKEN);
    for options in [["--policy", "ci"], ["--hide", "../.npmrc"]] {
        f.sh(&options, "ls -A ~").ok().prints(".profile");
    }
}

#[test]
fn the_users_pnpm_and_the_runs_can_take_turns() {
    let mut f = with_package_managers();
    f.set("XDG_RUNTIME_DIR", f.at("outside"));
    f.set("pnpm_config_offline", "true");
    f.run(&["run", "--", "pnpm", "add", "./a.tgz"]).ok();
    assert_eq!(f.denials(), [""; 0]);
    assert!(!f.exists(".local/share/pnpm"));
    f.host("pnpm add ./b.tgz");
    f.sh(&[], "pnpm add ./c.tgz").ok();
    f.host("pnpm remove a; test -d node_modules/b -a -d node_modules/c");

    // `pnpm test` installs by itself.
    f.host("rm -r node_modules");
    f.sh(&[], "pnpm test | tail -1").ok().prints("tested");
    f.host("pnpm add ./a.tgz");
    table(
        &f,
        &[],
        &[
            (
                "touch package.json; pnpm serve > log & until grep -qx up log; do sleep .05; done; kill $!; ! wait $!",
                Works,
            ),
            ("pnpm add ./missing.tgz", Fails("missing.tgz")),
            ("chmod +w $(type -P pnpm) || echo >> $(type -P pnpm)", DENIED),
            ("touch $(dirname $(type -P pnpm))/git", DENIED),
            ("ls ../.local/share/pnpm/store", DENIED),
        ],
    );
    f.host("pnpm remove a");
    f.run(&["verify"]).ok();
}

#[test]
fn poetrys_environment_for_this_project_is_readable_and_no_other() {
    let f = under_home();
    f.script("bin/poetry", "true");
    f.sh(&[], "echo $POETRY_VIRTUALENVS_IN_PROJECT").ok().prints("true");
    assert_eq!(warnings(&f, &[]), "");
    f.write("ws/poetry.lock", "");
    assert!(warnings(&f, &[]).contains("Run `poetry install` first"));

    let digest = f.host("python3 -c 'import base64, hashlib, os; print(base64.urlsafe_b64encode(hashlib.sha256(os.getcwdb()).digest()).decode()[:8])'");
    let own = format!("app-{}-py3.11", digest.trim());
    for name in [&own, "app-AAAAAAAA-py3.11"] {
        f.write(&format!(".cache/pypoetry/virtualenvs/{name}/pyvenv.cfg"), "");
    }
    table(
        &f,
        &[],
        &[
            ("test -z $POETRY_VIRTUALENVS_IN_PROJECT", Works),
            (&format!("cat $POETRY_VIRTUALENVS_PATH/{own}/pyvenv.cfg"), Works),
            (&format!("touch $POETRY_VIRTUALENVS_PATH/{own}/hook.pth"), DENIED),
            ("cat $POETRY_VIRTUALENVS_PATH/app-AAAAAAAA-py3.11/pyvenv.cfg", DENIED),
        ],
    );
    let own = f.at(&format!(".cache/pypoetry/virtualenvs/{own}"));
    assert!(warnings(&f, &[]).ends_with(&format!("Add `-w {own}`.")));
    assert_eq!(warnings(&f, &["-w", &own]), "");
}

#[test]
fn installs_are_readable_without_the_secrets_beside_them() {
    let mut f = under_home();
    f.script("conda/condabin/conda", "true");
    f.prepend_path(&f.at("conda/condabin"));
    f.write(
        "conda/conda-meta/history",
        "# cmd: conda install -c https://channel.test/main google-auth",
    );
    f.write("conda/.condarc", format!("channels:\n  - https://user:{TOKEN}@channel.test"));
    let files = [
        (".cache/ms-playwright/chromium-1/chrome", Works),
        (".cache/ms-playwright/mcp-chrome-1/Cookies", DENIED),
        (".gem/ruby/3.1.0/gems/a", Works),
        (".gem/credentials", DENIED),
        (".yarn/berry/cache/a.zip", Works),
        (".yarn/berry/telemetry.json", DENIED),
        ("conda/lib/a", Works),
        ("conda/pkgs/urls.txt", DENIED),
    ];
    let mut commands = Vec::new();
    for (name, outcome) in files {
        f.write(name, "");
        commands.push((format!("cat ../{name}"), outcome));
    }
    let mut rows: Vec<_> =
        commands.iter().map(|(command, outcome)| (command.as_str(), *outcome)).collect();
    rows.extend([
        ("cat $PLAYWRIGHT_BROWSERS_PATH/chromium-1/chrome ~/.gem/ruby/3.1.0/gems/a", Works),
        ("touch ~/.gem/ruby/new", DENIED),
        ("ls ../conda/conda-meta", Works),
        ("grep https://channel.test ../conda/.condarc", Works),
    ]);
    table(&f, &[], &rows);
    f.write("conda/conda-meta/state", format!(r#"{{"env_vars": {{"API_TOKEN": "{TOKEN}"}}}}"#));
    table(&f, &[], &[("cat ../conda/lib/a", Works), ("cat ../conda/conda-meta/state", DENIED)]);
}

#[test]
fn condas_named_environments_are_readable_unless_they_hold_a_secret() {
    for envs in ["conda/envs", ".conda/envs"] {
        let mut f = under_home();
        f.script("conda/condabin/conda", "true");
        f.prepend_path(&f.at("conda/condabin"));
        f.write("outside/private", "");
        for name in ["work", "scripted", "stated"] {
            f.script(&format!("{envs}/{name}/bin/greet"), "true");
        }
        for (file, content) in [
            ("work/conda-meta/history", "# cmd: conda install tiktoken=0.5".into()),
            ("work/etc/conda/activate.d/a.sh", "export JAVA_HOME=$CONDA_PREFIX/lib/jvm".into()),
            ("work/etc/conda/test-files/a/b", String::new()),
            ("work/private", TOKEN.into()),
            ("scripted/etc/conda/activate.d/a.sh", format!("export API_KEY='{TOKEN}'")),
            ("stated/conda-meta/state", format!(r#"{{"env_vars": {{"API_KEY": "{TOKEN}"}}}}"#)),
        ] {
            f.write(&format!("{envs}/{file}"), content);
        }
        let envs = f.at(envs);
        let plant = format!("ln -s {0} {envs}/work/lib; ln -s {0} {envs}/linked", f.at("outside"));
        f.write("outside/bin/private", "");
        f.sh(&["-w", &envs], &plant).ok();

        f.sh(&[], &format!("ls {envs}")).ok().prints("linked\nscripted\nstated\nwork");
        assert!(warnings(&f, &[]).contains(&format!("`-r {envs}/scripted`")));
        table(
            &f,
            &[],
            &[
                (&format!("{envs}/work/bin/greet"), Works),
                (&format!("cat {envs}/work/etc/conda/activate.d/a.sh"), Works),
                (&format!("touch {envs}/work/bin/new"), DENIED),
                (&format!("mkdir {envs}/new"), DENIED),
                (&format!("cat {envs}/work/private"), DENIED),
                (&format!("cat {envs}/work/lib/private"), DENIED),
                (&format!("ls {envs}/work/lib/"), DENIED),
                (&format!("cat {envs}/linked/bin/private"), DENIED),
                (&format!("cat {envs}/scripted/etc/conda/activate.d/a.sh"), DENIED),
                (&format!("cat {envs}/scripted/bin/greet"), DENIED),
                (&format!("cat {envs}/stated/conda-meta/state"), DENIED),
            ],
        );
        let hidden = format!("{envs}/stated");
        table(&f, &["--hide", &hidden], &[("true", Works), (&format!("ls {hidden}"), DENIED)]);
    }
}

#[test]
fn a_settings_file_in_an_install_keeps_its_registry_and_loses_its_secret() {
    let mut f = under_home();
    for prefix in ["node", "venv", "maven", "go"] {
        f.script(&format!("{prefix}/bin/program"), "true");
        f.prepend_path(&f.at(&format!("{prefix}/bin")));
    }
    f.script("conda/condabin/conda", "true");
    f.prepend_path(&f.at("conda/condabin"));
    let url = format!("https://user:{TOKEN}@registry.test/");
    let npm = format!("registry=https://registry.test/\n//registry.test/:_authToken={TOKEN}");
    let pip = format!("[global]\nindex-url = {url}");
    let conda = format!("channels:\n  - {url}");
    let files = [
        (".nvm/versions/node/v20/etc/npmrc", &npm),
        (".volta/tools/image/node/20/etc/npmrc", &npm),
        (".asdf/installs/nodejs/20/etc/npmrc", &npm),
        (".local/share/mise/installs/node/20/etc/npmrc", &npm),
        ("node/etc/npmrc", &npm),
        ("node/lib/node_modules/npm/npmrc", &npm),
        (".pyenv/versions/3.12/pip.conf", &pip),
        (".local/share/uv/python/cpython-3.12/pip.conf", &pip),
        ("conda/envs/work/pip.conf", &pip),
        ("venv/pip.conf", &pip),
        ("conda/.condarc", &conda),
        (".pyenv/versions/miniconda3/.condarc", &conda),
        (".rbenv/versions/3.3/etc/gemrc", &format!(":sources:\n- {url}")),
        ("go/go.env", &format!("GOPROXY={url}")),
        ("maven/conf/settings.xml", &format!("<settings><url>{url}</url></settings>")),
    ];
    let mut script = String::new();
    for (name, content) in files {
        f.write(name, content);
        script.push_str(&format!("cat ../{name}; echo; "));
    }
    let out = f.sh(&[], &script).ok();
    assert_eq!(out.stdout.matches("https://registry.test/").count(), files.len(), "{}", out.stderr);
    assert!(![out.stdout, out.stderr].concat().contains(TOKEN));

    let file = f.at(files[0].0);
    let read = format!("cat {file}");
    table(
        &f,
        &[],
        &[("true", Works), (&format!("ln {file} $TMPDIR/x && cat $TMPDIR/x"), Fails(""))],
    );
    table(&f, &["--hide", &file], &[("true", Works), (&read, DENIED)]);
    let out = f.sh(&["--enforcement", "landlock"], &script).says(&format!("add `-r {file}`"));
    assert!(!out.stdout.contains(TOKEN));
    f.assert_no_file_holds("state", TOKEN);
    f.sh(&["-r", &file], &read).ok().prints(&npm);
}

#[test]
fn an_install_without_secrets_has_nothing_hidden() {
    let mut f = under_home();
    f.script("maven/bin/program", "true");
    f.prepend_path(&f.at("maven/bin"));
    f.write(
        "maven/conf/settings.xml",
        "<settings><servers><!-- <password>example</password> --></servers></settings>",
    );
    let file = ".nvm/versions/node/v20/etc/npmrc";
    f.write(file, "# Ours.\nfund=false");
    f.sh(&[], &format!("cat ../{file}")).ok().prints("# Ours.\nfund=false");
    let planned = f.run(&["run", "--dry-run", "true"]).ok().stdout;
    assert!(!planned.contains("slower"), "{planned}");
    f.write(file, format!("# _authToken={TOKEN}"));
    assert!(f.run(&["run", "--dry-run", "true"]).ok().stdout.contains("slower"));
}

#[test]
fn mise_has_the_users_config_without_its_token() {
    let f = under_home();
    let config = ".config/mise/config.toml";
    f.write(config, format!("[tools]\nnode = '20'\n[env]\nGITHUB_TOKEN = '{TOKEN}'"));
    let copy = format!("grep node ~/{config}");
    table(&f, &[], &[(&copy, Works), (&format!("cat ../{config}"), DENIED)]);
    f.assert_no_file_holds("state", TOKEN);
}

#[test]
fn cargo_keeps_a_patchs_commit_and_the_launch_announces_a_guess() {
    let commit = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b";
    let patch = format!(
        "[patch.crates-io]\njsonwebtoken = {{ git = 'https://a.test/x', rev = '{commit}' }}\n"
    );
    let f = with_cargo(&patch);
    let script =
        format!("grep {commit} $CARGO_HOME/config.toml && grep {commit} ../.cargo/config.toml");
    f.sh(&[], &script).ok();
    assert_eq!(warnings(&f, &[]), "");

    let database = format!("jdbc:sqlserver://db:1433;user=sa;password={TOKEN}");
    f.write(".cargo/config.toml", format!("{patch}[env]\nBUILD = '{commit}'\nDB = '{database}'"));
    let script = format!("grep {commit} $CARGO_HOME/config.toml");
    f.sh(&[], &script).ok().says("not carried in: env.BUILD, env.DB in ");
    f.assert_no_file_holds("state", TOKEN);
}

/// What a launch says of the tools.
fn warnings(f: &Fixture, options: &[&str]) -> String {
    let stderr = f.sh(options, "true").ok().stderr;
    stderr.lines().filter(|line| line.contains("not carried in")).collect()
}

#[test]
fn the_launch_warns_of_gems_until_the_project_keeps_them() {
    let f = under_home();
    f.script("bin/bundle", "true");
    assert_eq!(warnings(&f, &[]), "");
    f.write("ws/Gemfile", "");
    assert!(warnings(&f, &[]).contains("`bundle config set --local path vendor/bundle`"));
    assert_eq!(warnings(&f, &["--policy", "read-only"]), "");

    // A run can leave anything under that name.
    f.host("mkdir .bundle; mkfifo .bundle/config");
    assert!(warnings(&f, &[]).contains("your gems"));
    f.host(r#"rm .bundle/config; echo 'BUNDLE_PATH: "vendor/bundle"' > .bundle/config"#);
    assert_eq!(warnings(&f, &[]), "");
}

#[test]
fn the_launch_warns_of_a_monorepos_root() {
    let f = under_home();
    f.script("bin/npm", "true");
    f.write("package.json", r#"{"workspaces": ["ws"]}"#);
    f.write("ws/package.json", "{}");
    f.write("ws/a/package.json", "{}");
    assert_eq!(warnings(&f, &["-C", "a"]), "", "HOME is no root to grant");
    f.write("ws/package.json", r#"{"workspaces": ["a"]}"#);
    let root = f.at("ws");
    assert!(warnings(&f, &["-C", "a"]).contains(&format!("add `-w {root}`")));
    assert_eq!(warnings(&f, &["-C", "a", "-w", &root]), "");
}

#[test]
fn java_and_maven_use_the_runs_directories_and_the_users_mirror() {
    let mut f = under_home();
    // A blank in the path must not split the JVM's options.
    f.set("STOCKADE_HOME", f.at("the state"));
    f.set("JAVA_TOOL_OPTIONS", "-Dword=mine");
    f.write(
        "ws/Main.java",
        r#"class Main { public static void main(String[] a) throws Exception {
            java.io.File.createTempFile("test", null);
            System.out.println(System.getProperty("user.home").equals(System.getenv("HOME")) + " " + System.getProperty("word"));
        } }"#,
    );
    let parent = "<groupId>g</groupId><artifactId>parent</artifactId><version>1</version>";
    let pom = |body: &str| format!("<project><modelVersion>4.0.0</modelVersion>{body}</project>");
    f.write(
        "ws/mirror/g/parent/1/parent-1.pom",
        pom(&format!("{parent}<packaging>pom</packaging>")),
    );
    f.write("ws/pom.xml", pom(&format!("<parent>{parent}</parent><artifactId>app</artifactId>")));
    let mirror = format!(
        "<mirror><id>m</id><mirrorOf>*</mirrorOf><url>file://{}</url></mirror>",
        f.at("ws/mirror")
    );
    let server = format!("<server><id>m</id><password>{TOKEN}</password></server>");
    f.write(
        ".m2/settings.xml",
        format!("<settings><mirrors>{mirror}</mirrors><servers>{server}</servers></settings>"),
    );

    let options = ["--network", "none"];
    f.sh(&options, "java Main.java && mvn -q validate >&2").ok().prints("true mine");
    assert_eq!(f.denials(), [""; 0]);
    f.assert_no_file_holds("the state", TOKEN);
    f.host("rm -r mirror");
    table(&f, &options, &[("mvn -q validate", Works), ("cat ../.m2/settings.xml", DENIED)]);
}

#[test]
fn zsh_has_here_documents_and_tmux_a_server() {
    let f = under_home();
    f.sh(&[], "zsh -c 'cat > f <<EOF\nwritten\nEOF'; cat f").ok().prints("written");
    assert_eq!(f.denials(), [""; 0]);
    f.host("git init -q; git config user.name Dev; git config user.email dev@example.test");
    let commit = r#"zsh -c 'git commit -q --allow-empty -m "$(cat <<EOF
subject
EOF
)"'"#;
    f.sh(&[], &format!("{commit}; git log --format=%s")).ok().prints("subject");
    f.sh(&[], "tmux new -d -s work 'sleep 60' && tmux ls -F '#S' && tmux kill-server")
        .ok()
        .prints("work");
}

#[test]
fn refused_bytecode_does_not_crowd_suggest() {
    let f = under_home();
    f.write("ws/module.py", "");
    f.sh(&["--policy", "read-only"], "python3 -c 'import module'; touch notes").exits(1);
    let suggestion = f.json(&["suggest"]);
    assert_eq!(suggestion["policy"]["write"], serde_json::json!(["notes"]));
    assert_eq!(listed(&suggestion, "harmless", &["target"]), [f.at("ws/__pycache__")]);
    assert!(!f.run(&["suggest"]).ok().stdout.contains("__pycache__"));
}
