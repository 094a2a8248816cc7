"""Rows for reward functions. A row needs only a prompt, and every other column is kept as it is."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sparring.reading.binary_tables import Row, is_saved_dataset
from sparring.reading.columns import (
    LONGEST_QUESTION,
    QUESTION,
    best_columns,
    is_blank,
    plain,
    text_of,
    wanted_columns,
)
from sparring.reading.hub import whole_rows
from sparring.reading.layouts import as_chat, nested
from sparring.reading.tables import read_rows
from sparring.reading.ungradable import TOTAL
from sparring.system import ranks
from sparring.system.chat import Messages
from sparring.system.errors import UserError
from sparring.system.hardware import no_garbage_collection

PROMPT = ("prompt prompts", *QUESTION, "text")  # an earlier group wins
ROLES = ("system", "user", "assistant")


class PromptRow(NamedTuple):
    """What a problems.Prompt is made of."""

    messages: Messages  # the last is the user's
    columns: dict[str, Any]  # "prompt" has the prompt as it was given


def read_prompts(source: str, named: str = "", split: str = "train") -> list[PromptRow]:
    """From a file or a hub id. `named` is the prompt's column, if that has no usual name."""
    file = Path(source).expanduser()
    with no_garbage_collection():
        if file.is_file() or is_saved_dataset(file):
            rows = read_rows(file, wanted_columns(named, "prompts", "text"), split, whole=True)
        else:
            rows = whole_rows(source, split)
        return to_prompts(rows, source, named)


def to_prompts(rows: Sequence[Row], source: str, named: str) -> list[PromptRow]:
    rows = [row for row in rows if not all(map(is_blank, row[1].values()))]
    if not rows:
        raise UserError(f'{source} holds no prompts. Give it rows such as {{"prompt": "Say hi."}}.')
    names = tuple(dict.fromkeys(name for _, cells in rows for name in cells if name))
    found = best_columns(names, (plain(named),) if named else PROMPT)
    if len(found) != 1:
        listed = ", ".join(repr(name[:30]) for name in (found or names)[:12])
        cause = f"which of {listed} holds the prompts?"
        raise UserError(f"{source}: {cause} Name it with --question-column.")
    [column] = found
    last = str(rows[-1][1].get(column))
    if len(rows) > 1 and (TOTAL.fullmatch(last) or last == "```"):  # a table's foot
        ranks.say(f"{source}: the last row, {last!r}, is no prompt, and is left out.")
        rows = rows[:-1]

    prompts = []
    for where, cells in rows:
        cell = cells.get(column)
        if is_blank(cell):
            continue
        messages = messages_of(cell, where)
        as_given = nested(cell) if as_chat(cell, where) else str(cell)
        others = {name: cells.get(name) for name in names}  # a row may lack some
        prompts.append(PromptRow(messages, others | {"prompt": as_given}))
    if not prompts:
        raise UserError(f"{source}: {column!r} is empty. Name another with --question-column.")
    if blank := len(rows) - len(prompts):
        ranks.say(f"{source}: {blank} of {len(rows)} rows have no prompt, and are left out.")
    ranks.say(f"{source}: prompts from {column!r}.")
    return prompts


def messages_of(cell: Any, where: str) -> Messages:
    """A plain text becomes one message of the user's."""
    chat = as_chat(cell, where) or [("user", cell)]
    for role, text in chat:
        if role not in ROLES or not isinstance(text, str | int | float):
            example = '[{"role": "user", "content": "Say hi."}]'
            fix = f"Write it as a text, or as a chat such as {example}"
            roles = f"whose roles are {', '.join(ROLES)}"
            raise UserError(f"{where}: the prompt cannot be read. {fix}, {roles}.")
    if chat[-1][0] != "user":
        cause = f"the chat ends with a message from {chat[-1][0]!r}"
        raise UserError(f"{where}: {cause}. Have it end with the user's, for the model to answer.")
    messages = tuple((role, text_of(text)) for role, text in chat)
    if sum(len(text) for _, text in messages) > LONGEST_QUESTION:
        limit = f"{LONGEST_QUESTION:,} characters"
        raise UserError(f"{where}: the prompt is over the limit of {limit}. Shorten it.")
    return messages
