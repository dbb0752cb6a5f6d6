"""Tasks with shells, temporary files, terminals and keys."""

from __future__ import annotations

from .task import Task

SERVER = """
python3 -m http.server 8123 --bind 127.0.0.1 >&2 &
curl -sS --retry 20 --retry-connrefused --retry-delay 1 http://127.0.0.1:8123/README.md
kill $!
"""
TMUX = """
tmux new -d -s work 'echo started > out; tmux wait-for -S done; sleep 60'
tmux wait-for done
tmux ls -F '#S'
tmux kill-server
"""
GPG = """
gpg --batch --passphrase '' --quick-gen-key test@example.test ed25519
gpg --clearsign < README.md | gpg --decrypt
gpgconf --kill all
"""
SSH_AGENT = """
key=$(mktemp -d)/key
ssh-keygen -q -t ed25519 -N '' -C test -f "$key"
ssh-agent sh -c "ssh-add $key && ssh-add -l | cut -d ' ' -f 3"
"""

TASKS = [
    Task("shell: edit with sed and jq", "sed -i s/A/The/ README.md; echo '{\"a\": 1}' | jq .a; cat README.md"),
    Task("shell: an archive in mktemp", 'd=$(mktemp -d); tar czf "$d/a.tgz" README.md; tar tzf "$d/a.tgz"'),
    Task("shell: a log in /tmp", "ls > /tmp/task.log; cat /tmp/task.log"),
    Task(
        "shell: a script in /tmp",
        "printf '#!/bin/sh\\necho ran\\n' > /tmp/task.sh; chmod +x /tmp/task.sh; /tmp/task.sh",
    ),
    Task("shell: a backup in /tmp", "mkdir /tmp/backup; cp README.md /tmp/backup; cp /tmp/backup/README.md copy"),
    Task("shell: a server in the background", SERVER),
    Task("zsh: a here-document", "zsh -c 'cat > note <<EOF\nwritten\nEOF'; cat note"),
    Task(
        "zsh: a commit message",
        "zsh -c 'git commit -q --allow-empty -m \"$(cat <<EOF\nsecond\nEOF\n)\"'; git log --format=%s",
    ),
    Task("tmux: a detached session", TMUX),
    Task("gpg: make a key and sign", GPG),
    Task("ssh-agent: add a key", SSH_AGENT),
]
