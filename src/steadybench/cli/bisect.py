"""`bench bisect`: find the commit that made something worse."""

import argparse
import math
import shlex
import sys
from itertools import pairwise
from pathlib import Path

from steadybench.analysis.bisected import Bisection
from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.analysis.verdicts.verdict import SIDES
from steadybench.cli import gate, judging
from steadybench.cli.arguments import Parser
from steadybench.compose.composer import Composer
from steadybench.compose.grid import Grid, queue_of
from steadybench.config.launcher import ProcessConfig
from steadybench.core import git, redact, store
from steadybench.core.errors import ConfigError
from steadybench.studies.bisect import Bisect
from steadybench.studies.gate import Matchup
from steadybench.views import document, junit
from steadybench.views.bisect import describe
from steadybench.views.notices import about_secrets
from steadybench.views.progress import Display

_DESCRIPTION = """\
examples:
  bench bisect v1.2 HEAD model=custom model.factory=bench.py:build --metric forward.latency
  bench bisect main~30 main -cn mine launcher.git_setup=make resume=true

Give two commits, GOOD and then BAD. It finds the one between them that made it worse, and confirms it.
Commits are checked out in the cache, so your working tree stays as it is."""
_EXIT_CODES = "Exit codes: 0 found or no change, 1 an end failed, 2 refused, 3 not placed, 130 interrupted."


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("bench bisect", _DESCRIPTION, _EXIT_CODES)
    parser.add_config_arguments()
    gate.add_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    # The ends may stand anywhere among the overrides. Only `~KEY` is an override without `=`, and no ref starts so.
    options.ends = [word for word in options.overrides if "=" not in word and not word.startswith("~")]
    options.overrides = [word for word in options.overrides if word not in options.ends]
    if len(options.ends) != 2:
        parser.error(f"Give two commits, GOOD and BAD, and not {len(options.ends)}")
    options.with_values = parser.flags_with_values()
    return options


def _repository(shared: Grid) -> Path:
    experiment = shared[0].experiment
    if queue_of(shared) is not None:
        raise ConfigError("A bisection runs on this machine. Remove hydra/launcher, and submit it as a job.")
    if not isinstance(experiment.launcher, ProcessConfig):
        raise ConfigError(f"A bisection needs fresh processes. Remove launcher={experiment.launcher.name}.")
    if experiment.launcher.git_ref:
        raise ConfigError("A bisection sets launcher.git_ref itself. Remove the key.")
    return experiment.launcher.repository_for(experiment)


def _ends(repository: Path, refs: list[str]) -> Bisection:
    good, bad = (git.commit(repository, ref) for ref in refs)
    if good == bad:
        raise ConfigError(f"GOOD and BAD are both {good[:10]}. To gate uncommitted work, see `bench gate --help`.")
    if (fork := git.fork_point(repository, good, bad)) != good:
        advice = f"Both descend from {fork[:10]}, so try that as GOOD." if fork else git.how_to_fetch(repository)
        raise ConfigError(f"BAD does not descend from GOOD. {'Give the older one first.' if fork == bad else advice}")
    return Bisection(good, bad)


def _how_to_resume(arguments: list[str], options: argparse.Namespace, study: Bisect) -> document.Line:
    """With hashes, since a branch may move. A gate that ran out of time starts again, so it needs more."""
    answer = study.answer
    pinned = dict(zip(options.ends, (answer.good, answer.bad), strict=True))
    words = [
        pinned[word] if word in pinned and before not in options.with_values else redact.scrub_override(word)
        for before, word in pairwise(["", *arguments])
        if not word.startswith("resume=")
    ]
    words += [] if answer.interrupted else [f"--budget={math.ceil(2 * options.budget + study.lacking)}"]
    command = shlex.join(["bench", "bisect", *words, "resume=true"])
    return document.Line(f"What was measured is kept.{about_secrets(command)} To go on:", "cyan", "next", command)


def main(arguments: list[str]) -> int:
    judging.remove_earlier(arguments)
    options = _options(arguments)
    criteria, limits = judging.criteria_of(options), gate.limits_of(options)
    criteria.require_known()
    shared = Grid(Composer(options.config_name, options.config_dir), options.overrides, options.multirun)
    repository = _repository(shared)

    def matchups(old: str, new: str, judged: Criteria) -> list[Matchup]:
        lines = ([f"launcher.git_ref='{commit}'", "resume=false"] for commit in (old, new))
        return gate.matchups(shared, dict(zip(SIDES, lines, strict=True)), judged)

    answer = _ends(repository, options.ends)
    answer.command = ["bench", "bisect", *map(redact.scrub_override, arguments)]
    study = Bisect(repository, answer, matchups, criteria, limits, shared[0].experiment.resume)
    judging.check_files(options)
    with Display(sys.stderr) as observer:
        for note in shared.notes:
            observer.tell(note)
        study.run(observer)
    report = describe(answer)
    judging.write_files(options, answer.to_dict(), report, junit.of_bisection(answer))
    report.append(document.Line(f"Raw data: {study.folder}", "dim"))
    if answer.interrupted or (answer.verdict == "undecided" and study.lacking):
        report.append(_how_to_resume(arguments, options, study))
    if study.first.log_report:
        store.log_report(study.first.folder, "bench bisect", document.plain(report))
    judging.show(report, study.first.print_report, answer.exit_code)
    return answer.exit_code
