"""run.ask: a stored run answers a question of the user's, as it was trained to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from problems import Problem, Prompt, Task
from reply import Policy
from rival import Duel, Method, draft, draft_room, prompt
from sampler import Sampling
from sparring.data.tasks import NAMED_TASKS
from sparring.loading.policies import load_policies
from sparring.loading.spec import ModelSpec
from sparring.measures.cascade import UNGRADED, cascade, for_evaluation
from sparring.reading.prompts import messages_of
from sparring.run.stored import StoredRun
from sparring.system.errors import UserError


def is_chat(question: Any) -> bool:
    return isinstance(question, list) and bool(question) and isinstance(question[0], dict)


def as_problem(question: Any, run: StoredRun | None) -> Problem:
    """A question, asked the way that the run's own problems were."""
    if run and run.has_scores and is_chat(question):
        *earlier, (_, text) = messages_of(question, "the question")
        return Prompt(text, "", earlier=tuple(earlier), system_prompt=run.flags["system_prompt"])
    if not isinstance(question, str):
        raise UserError(f"the question {question!r:.60} is no text. Pass a str, or a list of them.")
    if not (run and run.is_agon):
        return Problem(question, "")
    run.require_plugins()
    if run.has_scores:
        return Prompt(question, "", system_prompt=run.config["instruction"])
    task = NAMED_TASKS.get(run.flags["data"], Task(list))
    system_prompt = run.flags["system_prompt"] or task.system_prompt
    return Problem(question, "", system_prompt=system_prompt, request=task.request)


def load_speakers(
    specs: Mapping[str, ModelSpec],
    run: StoredRun | None,
    context: int,
    replies: int,
    latents: int = 0,
) -> list[Policy]:
    """They sample as in an evaluation. The rival that validation chose to draft is first."""
    speakers = list(map(for_evaluation, load_policies(specs, context, replies, latents=latents)))
    return run.drafter_first(speakers) if run else speakers


@dataclass
class AskableRun(StoredRun):
    """Its method is its trainer's to make, so whoever opens the run hands that in."""

    method: Callable[[], Method] | None = field(default=None, repr=False, compare=False)
    _speakers: list[Policy] = field(default_factory=list, repr=False, compare=False)
    _loaded_with: object = field(default=None, repr=False, compare=False)

    def ask(self, question: Any, seed: int = 0, greedy: bool = False, **settings: Any) -> Any:
        """The reply of the run's policy, or of its cascade's challenger, without the thought.

        A list of questions is answered in one batch, with a list. `settings` are flags, such as
        work_tokens=64 or device="cpu". The model stays loaded.
        """
        if isinstance(question, str) or is_chat(question):
            return self.ask([question], seed, greedy, **settings)[0]
        duels = [Duel(as_problem(text, self), seed) for text in question]
        if not duels:
            return []
        if self.is_agon and not self.method:
            raise UserError(f"{self.folder} was opened only to be read. Use sparring.load_run.")
        method = self.method() if self.method and not self.only else None
        greedy = greedy or settings.get("temperature") == 0
        if greedy:
            settings.pop("temperature", None)
        speakers = self._loaded_for([duel.problem for duel in duels], settings)
        if greedy:
            speakers = [replace(policy, sampling=Sampling(temperature=0)) for policy in speakers]
        if method and method.reads:
            cascade(speakers[0], speakers[-1], method, UNGRADED, duels)
        else:
            draft(speakers[-1], duels)
        chat, thinks = speakers[-1].chat, speakers[-1].think_tokens
        texts = [chat.decode(duel.turns[-1].reply) for duel in duels]
        if thinks:
            texts = [text.partition(chat.close_thought)[2] for text in texts]
        return [text.strip() for text in texts]

    def _loaded_for(self, problems: Sequence[Problem], settings: dict[str, Any]) -> list[Policy]:
        """The policies, loaded again only for other settings, or questions that do not fit."""
        flags = self.reply_flags() | settings

        def prompt_tokens(reader: Policy | ModelSpec) -> int:
            prompts = (reader.chat.prompt(prompt(problem, ""), False) for problem in problems)
            return max(map(len, prompts)) + draft_room(flags["work_tokens"]) + 16

        def has_room(policy: Policy) -> bool:
            return prompt_tokens(policy) + policy.reply_tokens <= policy.sampler.max_model_len

        wanted = (settings, len(problems) > 1)
        if wanted != self._loaded_with or not all(map(has_room, self._speakers)):
            self._speakers, self._loaded_with = [], None  # their memory is needed
            specs = self.specs(flags)
            # Room for two such prompts, so that the next question is likely to fit too.
            context = max(s.context(prompt_tokens(s), "the question", 2) for s in specs.values())
            self._speakers = load_speakers(specs, self, context, 1 if len(problems) == 1 else 256)
            self._loaded_with = wanted
        return self._speakers
