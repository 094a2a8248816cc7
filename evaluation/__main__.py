"""`sparring-eval COMMAND` is `python -m evaluation.COMMAND`."""

import sys
from importlib import import_module

COMMANDS = {
    "games": "measure a model on the games",
    "play": "play against it in the terminal",
    "crossplay": "play runs or snapshots against each other",
    "reasoning": "score it alone and in teams, or ask it a question",
    "exchange": "test what a challenger gains from a draft's cache, beside controls",
    "failures": "have a judge model mark saved transcripts",
    "report": "draw runs as one HTML page",
    "compare": "make one table of many runs, with intervals over seeds",
    "curve": "show a run's curves in the terminal",
    "export": "write a run as a merged model folder",
}


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        jobs = [f"  {name:11}{job}" for name, job in COMMANDS.items()]
        return print("usage: sparring-eval COMMAND [--help]", "", *jobs, sep="\n")
    if command not in COMMANDS:
        sys.exit(f"error: there is no command {command!r}. Choose from {', '.join(COMMANDS)}.")
    sys.argv[0] = f"sparring-eval {command}"
    import_module(f"evaluation.{command}").main(arguments)


if __name__ == "__main__":
    main()
