"""The full view, the move that a free reply names, and the estimate of a strategy that comes after thought."""

import random
import re
from dataclasses import replace
from statistics import fmean

import pytest

import train_marshal
from games import GAMES, Kuhn, MiniHanabi, TicTacToe
from reply import ChatRequest, Policy, Turn
from rollout import move_request
from sparring.answers.forms import CHOICE
from sparring.game_tools.equilibrium import decisions, exploitability, kuhn_equilibrium
from sparring.game_tools.held_out import ConnectFour, Leduc, SimpleHanabi
from sparring.measures.games import checked_games
from sparring.measures.poker import read_strategy
from tests.kit import chat_of, lines, policy_for, prompt_room, question, scripted, token_logprobs
from tests.test_evaluation import run
from tests.test_games import hanabi_unseen, random_positions
from tests.test_incentives import preset_of
from tests.test_trainers import train


def test_the_gpu_and_paper_presets_have_the_full_view():
    views = {name: preset_of(train_marshal, "--preset", name).view for name in ("cpu", "gpu", "paper")}
    assert views == {"cpu": "compact", "gpu": "full", "paper": "full"}


@pytest.mark.parametrize("name", [name for name in GAMES if GAMES[name].players == 2])
def test_the_full_view_lists_exactly_the_legal_moves_and_fits_its_room(name, tiny):
    room, _ = prompt_room([name], chat_of(tiny), view="full")
    for game in random_positions(GAMES[name], random.Random(1), 20):
        listed = re.findall(r"(?m)^(\w+): \w", game.full_view().partition("Legal moves:")[2])
        assert tuple(listed) == game.moves() and "?" not in game.full_view()
        assert len(chat_of(tiny).prompt(move_request(game, view="full").messages, False)) <= room


def test_positions_worked_on_paper():
    assert "O B O\nD X F\nG H I" in TicTacToe((), tuple("AEC")).full_view()
    board = ConnectFour((), tuple("DDE")).full_view()
    assert "2 . . . X . . .\n1 . . . O O . .\n  A B C D E F G" in board and "D: your disc lands in row 3" in board
    leduc = Leduc(("King", "Jack", "Queen"), ("raise", "call", "raise", "raise")).full_view()
    assert "You have put 7 chips in the pot, and the opponent 11." in leduc and "call: pay 4 chips" in leduc
    hanabi = MiniHanabi(("R1", "Y2", "R1", "Y1", "R2", "Y1", "R1", "Y1"), ("one", "A", "C", "yellow")).full_view()
    for fact in ("A is a red 2. Your partner knows it is red or yellow, number 2", "- B is yellow, number 1 or 2."):
        assert fact in hanabi


@pytest.mark.parametrize("kind", [Kuhn, Leduc])
def test_a_full_poker_view_tells_apart_what_the_compact_one_does(kind):
    pairs = {(game.view(), game.full_view()) for game in random_positions(kind, random.Random(0), 4000)}
    assert len(pairs) == len(dict(pairs)) == len({full for _, full in pairs}) > 0.9 * len(decisions(kind))


@pytest.mark.parametrize("kind", [MiniHanabi, SimpleHanabi])
def test_a_full_hanabi_view_does_not_change_with_what_its_seat_cannot_see(kind):
    rng, changed = random.Random(0), 0
    for game in random_positions(kind, rng, 100):
        (unseen, pointed), deal = hanabi_unseen(game), list(game.deal)
        for place, source in zip(unseen, rng.sample(unseen, len(unseen)), strict=True):
            deal[place] = game.deal[source]
        other = replace(game, deal=tuple(deal))
        if other != game and hanabi_unseen(other)[1] == pointed:
            changed += 1
            assert other.full_view() == game.full_view()
    assert changed > 100


class Blindfold:
    rules = "My own rules."

    def view(self):
        return "You see nothing."


@pytest.mark.parametrize("parent", [Kuhn, MiniHanabi])
def test_a_variant_shows_none_of_its_parent_s_longer_wordings(parent, own_tables):
    GAMES["variant"] = type("Variant", (Blindfold, parent), {"rules": Blindfold.rules})
    checked_games("variant")
    game = GAMES["variant"].new(random.Random(0))
    (_, rules), (_, position) = move_request(game, view="full").messages
    assert rules.startswith("My own rules.")
    assert position == f"You see nothing.\n\nLegal moves: {', '.join(game.moves())}"
    assert game.facts() == "You see nothing."


def test_a_variant_keeps_the_wording_that_it_has_written_itself(own_tables):
    GAMES["variant"] = type("Variant", (MiniHanabi,), {"full_rules": "My own rules."})
    checked_games("variant")
    (_, rules), _ = move_request(GAMES["variant"].new(random.Random(0)), view="full").messages
    assert rules.startswith("My own rules.")


def test_a_run_is_evaluated_in_the_view_that_it_was_trained_with(tiny, tmp_path, capsys):
    logged = train(train_marshal, tiny, tmp_path, "--games kuhn --view full --steps 1")[-1]["eval/kuhn/exploitability"]
    assert "Legal moves:" in lines(tmp_path / "transcripts.jsonl")[0]["turns"][0]["prompt"]
    command = f"--model {tmp_path} --games kuhn --episodes 2 --device cpu --dtype float32"
    own, other = (run(capsys, command + view)[1]["kuhn/exploitability"] for view in ("", " --view compact"))
    assert own == pytest.approx(logged, abs=1e-5) and other != pytest.approx(logged, abs=1e-5)


CELLS, POKER = tuple("ABCEFGHI"), ("fold", "call")


@pytest.mark.parametrize(
    "text, moves, named",
    [
        ("Move: place my X on C", CELLS, "C"),
        ("**Move**: `g`", CELLS, "G"),
        ("### Move:\n\n**B**", CELLS, "B"),
        (r"Move: $\boxed{\text{F}}$", CELLS, "F"),
        ("Move: I", CELLS, "I"),
        ("Move: I'll take I.", CELLS, "I"),
        ("Move: I choose H because it blocks B", CELLS, "H"),
        ("Move: I go for the centre", CELLS, None),
        ("Move: a corner", CELLS, None),
        ("Move: E (blocks A)", CELLS, "E"),
        ("Move: E: mark the centre cell", CELLS, "E"),
        ("Move: play D to block B", CELLS, None),
        ("Move: B or maybe C", CELLS, None),
        ("Move: A\nNo, better:\nMove: C", CELLS, "C"),
        ("I could remove: A", CELLS, None),
        ("Move: I will call.", POKER, "call"),
        ("Move: I won't fold", POKER, None),
        ("Move: call/fold", POKER, None),
        ("Move: raise rather than call", POKER, None),
        ("Move: -2", ("1", "2"), None),
        ("Move: 1.5", ("1", "2"), None),
        ("Move:", POKER, None),
    ],
)
def test_the_move_that_a_free_reply_clearly_names(text, moves, named):
    assert question("q", moves=moves).answer_in(text) == named


def test_discarding_a_card_is_never_read_as_playing_it():
    deal = ("R1", "Y2", "R1", "Y1", "R2", "Y1", "R1", "Y1")
    cannot_discard, can_discard = move_request(MiniHanabi(deal)), move_request(MiniHanabi(deal, ("one",)))
    said = ("discard my card B", "Discard Q", "play card B", "give a hint: red", "hint 1")
    assert [can_discard.answer_in(f"Move: {text}") for text in said] == ["Q", "Q", "B", "red", "one"]
    assert cannot_discard.answer_in("Move: discard B") is None


def test_an_option_is_read_in_the_same_way():
    ask = ChatRequest((), 0, CHOICE, tuple("ABCDEFGHIJ"))
    said = (
        "Answer: option B",
        r"**Answer:** \boxed{(D)}",
        "Answer: I am not sure",
        "Answer: a hard one",
        "Answer: A is right",
    )
    assert list(map(ask.answer_in, said)) == ["B", "D", None, None, "A"]


def test_an_equilibrium_whose_thought_settles_the_move_scores_under_003():
    class Thinker(Policy):
        def reply(self, asks):
            chances = [kuhn_equilibrium()[ask.messages[-1][1]] for ask in asks]
            draws = [random.Random(ask.seed).choices([*p], [*p.values()]) for ask, p in zip(asks, chances, strict=True)]
            return [Turn((), answer=move) for [move] in draws]

    games, thinker = preset_of(train_marshal).eval_games, Thinker(None, None, "", None, 1, 0, 0, guided=False)
    scores = [exploitability(Kuhn, read_strategy(thinker, Kuhn, games, random.Random(seed))) for seed in range(30)]
    assert fmean(scores) < 0.03


def test_a_guided_estimate_averages_the_exact_chances_after_each_thought(tiny, monkeypatch):
    policy, chances = policy_for(tiny, work=2, temperature=2.0), {}
    reply = type(policy).reply

    def spy(self, asks):
        turns = reply(self, asks)
        for ask, turn in zip(asks, turns, strict=True):  # with two moves, the sampler's log-prob gives both chances
            chosen = 2.718281828 ** turn.samples[-1].logprob
            chances.setdefault(ask.messages[-1][1], []).append(chosen if turn.answer == ask.labels[0] else 1 - chosen)
        return turns

    monkeypatch.setattr(type(policy), "reply", spy)
    strategy = read_strategy(policy, Kuhn, 2, random.Random(0))
    for view, game in decisions(Kuhn).items():
        assert strategy[view][game.moves()[0]] == pytest.approx(fmean(chances[view]), abs=1e-4)


@pytest.mark.parametrize("model", ["tiny", "tiny_qwen3"])
@pytest.mark.parametrize("opening", ["Move:", "A King. Move:", "Best so.\n\n**Move:"])
def test_the_token_after_the_model_s_own_move_lead_is_its_move(model, opening, request):
    policy = scripted(request.getfixturevalue(model), f"{opening} bet, and so on<|im_end|>", " bet", work=40)
    [turn] = policy.reply([question("q", moves=("check", "bet"))])
    assert policy.chat.decode(turn.reply) == f"{opening} bet" and turn.well_formed
    assert [sample.token for sample in turn.samples] == turn.reply and turn.samples[-1].choices
    assert list(turn.context) == policy.sampler.requests[-1].ids


def test_an_option_that_the_rationale_names_is_the_answer(tiny):
    policy = scripted(tiny, "Answer: B<|im_end|>", work=20)
    assert policy.reply([ChatRequest((("user", "q"),), 0, CHOICE, ("A", "B"))])[0].answer == "B"


def test_sampler_and_loss_agree_when_a_rationale_is_cut_back_to_its_move(tiny, monkeypatch):
    monkeypatch.setattr("reply.MOVE_OPENED", re.compile("w"))  # which a random model does write
    policy = policy_for(tiny, work=12)
    turns = policy.reply([question("q", seed, ("check", "bet")) for seed in range(6)])
    assert any(len(turn.samples) < 8 for turn in turns)
    sampled = [sample.logprob for turn in turns for sample in turn.samples]
    assert token_logprobs(policy.sampler.model, turns, 0.6)[0].tolist() == pytest.approx(sampled, abs=1e-4)
