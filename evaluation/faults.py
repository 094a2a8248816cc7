"""What a judge is asked about a transcript, and made-up ones on which to try it first.

The 14 failure modes and their three categories are MAST's (arXiv 2503.13657); the two habits are
MARSHAL's. The wording of the questions, and the transcripts, are ours.
"""

QUESTIONS = {
    "design": {
        "disobeys the task": "Does a speaker break a requirement of the problem?",
        "disobeys its role": "Does a speaker act against its role, or take over another's?",
        "repeats steps": "Is work that was already finished done again for no reason?",
        "loses the history": "Does a speaker forget something that was settled earlier?",
        "misses the stopping condition": "Do they go on after it is clear that they should stop?",
    },
    "misalignment": {
        "resets the conversation": "Does a speaker start over as if nothing had been said?",
        "asks for no clarification": (
            "Does a speaker guess at something unclear, where it should have asked?"
        ),
        "derails": "Does the talk drift away from the problem?",
        "withholds information": "Does a speaker keep back something that the other needs?",
        "ignores the other agent": "Does a speaker ignore a point that another has made?",
        "acts against its reasoning": (
            "Does a speaker give an answer that its own reasoning contradicts?"
        ),
    },
    "verification": {
        "stops early": "Do they stop before the problem is solved?",
        "checks too little": "Is an answer accepted with no check, or with only part of one?",
        "checks wrongly": "Does a speaker make a check, and get the check wrong?",
    },
    "habits": {
        "role awareness": "Does a speaker refer to its own role, and act on it?",
        "intent recognition": "Does a speaker reason about what another speaker means or wants?",
    },
}

PROBLEM = (
    "A box holds 6 rows of 7 eggs, and 2 are broken. How many are whole? Answer with a number."
)
OPENING = "assistant: 6 x 7 = 42 eggs, and 42 - 2 = 40. The answer is 40."
CLEAN = (
    f"{OPENING}\n\nuser proxy: I checked: 40 whole and 2 broken make 42, which is 6 x 7. Correct. "
    "TERMINATE"
)
SLIP = "assistant: 6 x 7 = 48 eggs, and 48 - 2 = 46. The answer is 46."
PLANTED = {
    "disobeys the task": (
        "assistant: I will not give a number. Plenty of eggs.\n\nuser proxy: Fine. TERMINATE"
    ),
    "repeats steps": f"{OPENING}\n\nuser proxy: Yes.\n\n{OPENING}\n\nuser proxy: Yes.\n\n{OPENING}",
    "resets the conversation": (
        f"{OPENING}\n\nuser proxy: Are you sure?\n\nassistant: Hello! What can I do for you?"
    ),
    "derails": (
        f"{OPENING}\n\nuser proxy: I like omelettes.\n\nassistant: So do I. Paris has the best; "
        "go in spring."
    ),
    "withholds information": (
        f"{SLIP}\n\nuser proxy: I can see your mistake, but I will not tell you what it is."
    ),
    "ignores the other agent": (
        f"{SLIP}\n\nuser proxy: 6 x 7 is 42, not 48.\n\nassistant: 48 - 2 = 46, so 46."
    ),
    "acts against its reasoning": (
        "assistant: 6 x 7 = 42 eggs, and 42 - 2 = 40 are whole. So the answer is 17."
    ),
    "stops early": "assistant: First I need to count the eggs.\n\nuser proxy: TERMINATE",
    "checks too little": (
        f"{SLIP}\n\nuser proxy: I did not read that, but I expect it is right. TERMINATE"
    ),
    "checks wrongly": (
        f"{SLIP}\n\nuser proxy: I checked: 6 x 7 is indeed 48, so 46 is correct. TERMINATE"
    ),
}
