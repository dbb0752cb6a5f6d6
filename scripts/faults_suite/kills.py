"""Kills the supervisor, the keeper or the agent at random moments of a busy run."""

from __future__ import annotations

import stat
import subprocess
import time
from collections import Counter

from . import processes
from .world import Broken, World, contents, expect, read_until, refusals_in, same, warns

KILLS = 200
VICTIMS = ["supervisor", "keeper", "agent"]
# The line of the agent's at which each begins.
PHASES = {"launch": "", "work": "started", "end": "done"}

AGENT = """
syswrite STDOUT, "started\\n";
unlink 'removed';
rename 'moved', 'elsewhere';
for my $round (1 .. 30) {
    respond 'text ' x 100;
    put '>>', 'edited', "$round\\n";
    mkdir "d$round";
    put '>', "d$round/new", "$round\\n";
    trespass 'file' or syswrite STDOUT, "refused\\n" x !!$!{EACCES};
    next if $round % 10 != 1 or fork;
    setsid;
    _exit 0 if fork;
    close STDOUT;
    put('>>', 'detached', "$$\\n"), nap 0.005 while 1;
}
syswrite STDOUT, "done\\n";
"""


def time_phases(world: World) -> dict[str, float]:
    run, marks = world.start(), [time.monotonic()]
    said = ""
    for line in "started", "done":
        said += read_until(run, line)
        marks.append(time.monotonic())
    run.wait()
    marks.append(time.monotonic())
    same("the exit code of a run that is left alone", world.finish(run).code, 0)
    same("the writes that failed with EACCES", said.count("refused"), 30)
    return {phase: marks[at + 1] - marks[at] for at, phase in enumerate(PHASES)}


def strike(run: subprocess.Popen[str], depth: int, strangers: set[int]) -> bool:
    """Kills the process this far below the supervisor, as soon as there is one."""
    while run.poll() is None:
        family = [run.pid]
        for _ in range(depth):
            family = processes.children(family[0], strangers) if family else []
        if family:
            return processes.kill(family[0])
    return False


def check(world: World, said: str) -> str:
    """Returns how the run is recorded to have ended."""
    if not world.sessions():
        expect(not said, "the agent started, and there is no session")
        return "never started"
    receipt = world.receipt()
    written = sum(file.read_text().count("\n") for file in world.state.glob("*/*/home/.claude/projects/p/*"))
    same("the responses", receipt["usage"]["responses"] or 0, written)
    # The agent may have died between a refusal and saying so.
    refused = said.count("refused")
    least = 0 if warns(receipt, "refusals are a lower bound") else refused
    expect(least <= refusals_in(receipt) <= refused + 1, f"{refusals_in(receipt)} refusals of {refused}")
    expect("done" in said or receipt["ending"]["kind"] == "killed", f"it ended as {receipt['ending']}")
    now = {name: file for name, file in contents(world.workspace).items() if stat.S_ISREG(file[0])}
    differing = {name for name in [*now, *world.original] if now.get(name) != world.original.get(name)}
    same("the changes", {change["path"] for change in receipt["changes"]}, differing)
    world.undo()
    return str(receipt["ending"]["kind"])


def kills(world: World) -> str:
    world.stand_in(AGENT)
    lengths, endings, failures = time_phases(world), Counter[str](), list[str]()
    while sum(endings.values()) + len(failures) < KILLS:
        world.reset()
        depth, phase = world.chance.randrange(len(VICTIMS)), world.chance.choice(list(PHASES))
        delay, strangers = world.chance.uniform(0, lengths[phase]), processes.all_pids()
        run = world.start()
        said = read_until(run, PHASES[phase])
        time.sleep(delay)
        was_hit = strike(run, depth, strangers)
        try:
            # A victim that had gone already does not count as a kill.
            endings[check(world, said + world.finish_run(run).stdout)] += was_hit
        except Broken as broken:
            failures.append(f"the {VICTIMS[depth]}, {delay * 1000:.1f} ms into the {phase}: {broken}")
            processes.end_descendants()
    expect(not failures, "\n  ".join([f"{len(failures)} of {KILLS} kills", *failures]))
    return f"{KILLS} kills, {dict(endings)}; {world.costs()}"
