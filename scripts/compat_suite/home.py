"""The HOME of a developer who uses every tool, with a mirror for each registry."""

from __future__ import annotations

from .registries import URLS

NPMRC = f"registry={URLS['npm']}/\nfund=false\naudit=false\nupdate-notifier=false\n"
GITCONFIG = "[user]\nname = Dev\nemail = dev@example.test\n[init]\ndefaultBranch = main\n[alias]\nst = status -s\n"
CARGO_CONFIG = f"""\
[alias]
quietly = ["run", "--quiet"]

[source.crates-io]
replace-with = "mirror"

[source.mirror]
registry = "sparse+{URLS["crates"]}/"
"""

SETTINGS = {
    ".bundle/config": f'---\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/: "{URLS["gems"]}"\nBUNDLE_JOBS: "2"\n',
    ".cargo/config.toml": CARGO_CONFIG,
    ".cargo/credentials.toml": '[registry]\ntoken = "dummy"\n',
    ".condarc": f"channels:\n  - {URLS['conda']}\nsolver: classic\nnotify_outdated_conda: false\n",
    ".config/git/ignore": ".env\n",
    ".config/go/env": f"GOPROXY={URLS['go']}\nGOSUMDB=off\n",
    ".config/pip/pip.conf": f"[global]\nindex-url = {URLS['pypi']}/simple\ndisable-pip-version-check = true\n",
    ".config/pypoetry/config.toml": "[keyring]\nenabled = false\n",
    ".config/uv/uv.toml": f'[[index]]\nurl = "{URLS["pypi"]}/simple"\ndefault = true\n',
    ".gitconfig": GITCONFIG,
    ".gradle/gradle.properties": "org.gradle.daemon=false\norg.gradle.console=plain\nnexusPassword=dummy\n",
    ".m2/settings.xml": f"""\
<settings>
  <mirrors><mirror><id>mirror</id><mirrorOf>*</mirrorOf><url>{URLS["maven"]}</url></mirror></mirrors>
  <servers><server><id>releases</id><username>dev</username><password>dummy</password></server></servers>
</settings>
""",
    ".npmrc": NPMRC,
    ".tmux.conf": "set -g mouse on\n",
    ".yarnrc": f'registry "{URLS["npm"]}/"\ndisable-self-update-check true\n',
    ".yarnrc.yml": f'npmRegistryServer: "{URLS["npm"]}"\nunsafeHttpWhitelist: ["127.0.0.1"]\nenableTelemetry: false\n',
    ".zshrc": "setopt autocd\n",
}
