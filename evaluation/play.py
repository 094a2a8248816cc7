"""Play a game against a model in the terminal, and see what it was thinking."""

import random
import sys
from collections.abc import Sequence

from evaluation.load import game_policy, model_parser
from gameplay.views import full_rules, full_view
from games import GAMES, Game
from machinery.errors import one_line_errors
from reply import Turn
from rollout import Episode, play


def printable(text: str) -> str:
    """A model's text must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def describe(turn: Turn, thoughts: bool) -> str:
    words = printable(f"{turn.thought}\n{turn.rationale}".strip()) if thoughts else ""
    move = (
        f"The model's move: {turn.answer}"
        if turn.answer
        else "The model named no legal move, and forfeits."
    )
    return f"The model thinks: {words}\n{move}" if words else move


def ask_person(game: Game) -> str:
    legal = {move.lower(): move for move in game.moves()}
    print(f"\n{full_view(game)}")
    while True:
        try:
            typed = input(f"Your move ({' '.join(legal.values())}): ").strip()
        except EOFError:
            sys.exit("\nThe input ended before the game did.")
        if typed.lower() in legal:
            return legal[typed.lower()]
        print(f"{typed!r} is not a legal move here.")


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--game", choices=list(GAMES), default="tictactoe")
    parser.add_argument("--seat", type=int, choices=(0, 1), default=0, help="yours; 0 moves first")
    parser.add_argument(
        "--thoughts", action="store_true", help="show them at once, though they may give cards away"
    )
    parser.add_argument("--seed", type=int, help="for the same deal again")
    with one_line_errors():
        args = parser.parse_args(argv)
        if not args.model:
            parser.error("pass --model, a run's folder or a model")
        policy, told = game_policy(args, [args.game], replies=1), 0
        episode = Episode.new(args.game, random.Random(args.seed), model_seats=(1 - args.seat,))

        def catch_up() -> None:
            nonlocal told
            for turn in episode.turns[told:]:
                print(describe(turn, args.thoughts))
            told = len(episode.turns)

        def person(games: Sequence[Game], _: object) -> list[str]:
            catch_up()
            return [ask_person(games[0])]

        print(f"\n{full_rules(episode.game)}")
        play([episode], policy, {args.game: person})
        catch_up()
        game, scores = episode.game, episode.game.scores()
        print(f"\nGame over. You: {scores[args.seat]:g}. The model: {scores[1 - args.seat]:g}.")
        if game.deal and not game.cooperative:
            print(f"The model's card: {game.deal[1 - args.seat]}")
        if not args.thoughts and any(turn.thought or turn.rationale for turn in episode.turns):
            print(
                "\nWhat it was thinking:",
                *(describe(turn, True) for turn in episode.turns),
                sep="\n",
            )


if __name__ == "__main__":
    main()
