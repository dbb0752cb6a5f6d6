"""Tasks with Rust, Go, C, the JVM and Ruby."""

from __future__ import annotations

from .home import CARGO_CONFIG
from .packages import pom
from .registries import URLS
from .task import Task

CRATE = {
    "Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n\n[dependencies]\ngreet = "1"\n',
    "src/main.rs": 'fn main() { println!("{} {}", greet::WORD, cfg!(flagged)) }\n#[test]\nfn passes() {}\n',
}
MODULE = {
    "go.mod": "module app\n\ngo 1.21\n",
    "main.go": 'package main\n\nimport "example.test/greet"\n\nfunc main() { print(greet.Word) }\n',
    "main_test.go": 'package main\n\nimport "testing"\n\nfunc TestTemp(t *testing.T) { t.TempDir() }\n',
}
C_PROGRAM = {"main.c": '#include <stdio.h>\nint main(void) { printf("%d\\n", LEVEL); }\n'}
C_LIBRARY = {"code/lib/word.c": 'const char *word(void) { return "word"; }\n'}
C_CALLER = {"main.c": "#include <stdio.h>\nconst char *word(void);\nint main(void) { puts(word()); }\n"}

MAIN = {"src/main/java/Main.java": 'class Main { public static void main(String[] a) { System.out.println("java"); } }'}
TEMP_FILE = """
class Temp {
  public static void main(String[] a) throws Exception {
    System.out.println(java.io.File.createTempFile("task", null).delete());
  }
}
"""
PARENT = "<parent><groupId>test.example</groupId><artifactId>parent</artifactId><version>1.0</version></parent>"
# The versions of the plugins are Debian 12's.
MAVEN_BUILD = """
<properties><maven.compiler.source>11</maven.compiler.source><maven.compiler.target>11</maven.compiler.target></properties>
<dependencies><dependency>
  <groupId>test.example</groupId><artifactId>greet</artifactId><version>1.0</version>
</dependency></dependencies>
<build><plugins>
  <plugin><artifactId>maven-resources-plugin</artifactId><version>3.3.0</version></plugin>
  <plugin><artifactId>maven-compiler-plugin</artifactId><version>3.10.1</version></plugin>
</plugins></build>
"""
GRADLE = {
    **MAIN,
    "settings.gradle": "rootProject.name = 'app'",
    "build.gradle": f"""
plugins {{ id 'application' }}
repositories {{ maven {{ url = '{URLS["maven"]}'; allowInsecureProtocol = true }} }}
dependencies {{ implementation 'test.example:greet:1.0' }}
application {{ mainClass = 'Main' }}
""",
}
GEMFILE = {"Gemfile": "source 'https://rubygems.org'\ngem 'greet'\n"}
GREET = "bundle exec ruby -e 'require \"greet\"'"
# Without this the bare commands would install into the suite's own Ruby.
USERS_GEMS = {"GEM_HOME": "/mnt/dev/gems", "GEM_PATH": "/mnt/dev/gems"}

TASKS = [
    Task("cargo: build and run", "cargo run -q", CRATE, after="cargo run -q"),
    Task("cargo: test", "cargo test >&2", CRATE, before="cargo build"),
    Task("cargo: add a crate", "cargo add shout; cargo check", CRATE, after="cargo tree --locked"),
    Task("cargo: fmt and clippy", "cargo fmt; cargo clippy", CRATE),
    Task("cargo: an alias", "cargo quietly", CRATE),
    Task("cargo: RUSTFLAGS", "cargo run -q", CRATE, env={"RUSTFLAGS": "--cfg flagged"}),
    Task("cargo: install a program", "cargo install shout --root build; build/bin/shout"),
    Task(
        "cargo: a token in the config",
        "cargo run -q",
        CRATE,
        home={".cargo/config.toml": CARGO_CONFIG + '[registry]\ntoken = "dummy"\n'},
    ),
    Task("go: tidy and run", "go mod tidy; go run . 2>&1", MODULE, after="go vet"),
    Task("go: test", "go test ./... >&2", MODULE, before="go mod tidy"),
    Task("go: get a module", "go get example.test/shout; go list -m all", MODULE, "go mod tidy", "go mod verify"),
    Task("c: make with CFLAGS", "make -s main; ./main", C_PROGRAM, env={"CC": "gcc", "CFLAGS": "-DLEVEL=3"}),
    Task(
        "c: a library of the user's",
        "cc main.c -lword -o build; ./build",
        C_CALLER,
        before="cd ../lib; cc -shared -fPIC word.c -o libword.so",
        home=C_LIBRARY,
        env={"LIBRARY_PATH": "/mnt/dev/code/lib", "LD_LIBRARY_PATH": "/mnt/dev/code/lib"},
    ),
    Task("java: a temporary file", "java Temp.java", {"Temp.java": TEMP_FILE}),
    Task("maven: validate with a parent", "mvn -q validate", {"pom.xml": pom("app", PARENT)}),
    Task(
        "maven: compile",
        "mvn -q compile >&2; java -cp target/classes Main",
        {**MAIN, "pom.xml": pom("app", MAVEN_BUILD)},
        after="mvn -q compile >&2",
    ),
    Task("gradle: run", "gradle -q run", GRADLE, after="gradle -q run"),
    Task("bundler: install", f"bundle install >&2; {GREET}", GEMFILE, after=GREET, env=USERS_GEMS),
    Task("bundler: run what the user installed", GREET, GEMFILE, before="bundle install", env=USERS_GEMS),
    Task(
        "bundler: add under vendor",
        "bundle config set --local path vendor; bundle add shout >&2",
        GEMFILE,
        after="bundle list",
        env=USERS_GEMS,
    ),
]
