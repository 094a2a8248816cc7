"""How many tokens were sampled to train these weights? None stands for a count that is unknown."""

from sparring.loading.flags import Flags
from sparring.run.folder import SCREENING
from sparring.run.stored import StoredRun
from sparring.system.files import read_lines


def screening_tokens(run: StoredRun) -> int:
    file = run.folder / SCREENING
    has_screened = run.flags.get("screen") and file.is_file()
    return sum(line["tokens"] for line in read_lines(file)) if has_screened else 0


def own_tokens(run: StoredRun, last_step: int | None = None) -> int | None:
    """In the run's own steps, and in its screening. The first release did not log them."""
    counts: list[int | None] = [] if last_step == 0 else [screening_tokens(run)]
    for line in run.metrics:
        is_evaluation = any(name.startswith("eval/") for name in line)
        if not is_evaluation and (last_step is None or line["step"] <= last_step):
            counts.append(line.get("sampled_tokens"))
    return None if None in counts else sum(filter(None, counts))


def inherited_tokens(run: StoredRun) -> int | None:
    """In the runs that it began from. Earlier releases did not record them."""
    return run.config.get("inherited_tokens", None if run.flags.get("init_from") else 0)


def training_tokens(run: StoredRun, last_step: int | None = None) -> int | None:
    """Its own and those that it inherited."""
    own, inherited = own_tokens(run, last_step), inherited_tokens(run)
    return None if own is None or inherited is None else own + inherited


def tokens_at_start(flags: Flags) -> int | None:
    """What a new run inherits. It records that, as its source may later train on or be deleted."""
    source = StoredRun.find(flags.init_from or flags.model)
    if source is None:
        return None if flags.init_from else 0  # someone else's adapter, or a plain model
    if "snapshot" in source.config:
        run = StoredRun.find(source.folder.resolve().parent.parent)
        return training_tokens(run, source.config["snapshot"]) if run else None
    return training_tokens(source, source.unfinished_step)
