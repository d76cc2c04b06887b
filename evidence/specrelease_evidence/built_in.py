"""A small workload, written for this project. It is a first look, and no one's real traffic."""

from itertools import chain, zip_longest

from specrelease_evidence.workloads import Prompt, short_digest

_PASSAGES = (
    "The harbour office opens at six from April to September, and at eight in winter. Visiting "
    "boats may lie at the east pontoon for two nights. Water is free, but power needs a token, "
    "which costs four euros at the chandlery. The fuel berth dries out at low tide.",
    "At 02:14 the billing service began to time out. The cause was an index that a migration had "
    "dropped the evening before. The engineer on call rebuilt it by 02:51, and the queue of 3,400 "
    "invoices had drained by 03:20. No invoice was lost or sent twice.",
    "Sow broad beans in October, five centimetres deep and a hand apart. They need no feeding, "
    "but tall kinds should be staked before the spring winds. Pinch out the tips when the first "
    "pods form, since blackfly settle there, and pick from the bottom of the plant upward.",
    "Tenants must give one month's notice in writing. The deposit is returned within ten working "
    "days of the final inspection, less the cost of any damage beyond ordinary wear. Keys that "
    "are not handed back on the last day are charged at thirty pounds each.",
    "The night train leaves platform nine at 21:40 and crosses the border shortly after three. "
    "Passports are collected at boarding, so that nobody is woken. Breakfast is brought to each "
    "cabin at seven, and bicycles travel in the last carriage if they were booked.",
    "To descale the machine, fill the tank with equal parts of water and white vinegar. Run half "
    "of it through, switch off, and wait for twenty minutes. Run the rest, then rinse with two "
    "full tanks of fresh water before you make coffee again.",
)
_EDITS = (
    "Repeat this text exactly, word for word.",
    "Correct any spelling mistakes in this text, and give the whole text back.",
)
_QUESTIONS = (
    "How does a visiting boat get power?",
    "Why did the billing service time out, and when was it mended?",
    "When should the tips of broad beans be pinched out, and why?",
    "What may be taken from a tenant's deposit?",
    "What happens to passports on the night train?",
    "What must be done after the vinegar has run through the machine?",
)
_FUNCTIONS = (
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)",
    "def count_words(path):\n    counts = {}\n    with open(path) as file:\n"
    "        for word in file.read().split():\n"
    "            counts[word] = counts.get(word, 0) + 1\n    return counts",
    "class Stack:\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n"
    "        self.items.append(item)\n\n    def pop(self):\n        return self.items.pop()",
    "def retry(action, attempts):\n    for attempt in range(attempts):\n        try:\n"
    "            return action()\n        except OSError:\n            time.sleep(2 ** attempt)\n"
    "    raise TimeoutError(attempts)",
)
_CHANGES = ("Add type hints to this code.", "Add a docstring to this code, and change no more.")
_PROGRAMS = (
    "Write a Python function that merges two sorted lists.",
    "Write an SQL query for the five customers who spent the most last month.",
    "Write a shell script that compresses every log file older than a week.",
    "Write a JavaScript function that groups an array of objects by one key.",
)
_CHATS = (
    ("I have leeks, eggs and stale bread. What can I cook tonight?",),
    ("Why is the sea salty when rivers are not?",),
    ("Write a short story about a lighthouse keeper who is afraid of the dark.",),
    ("How do I ask my neighbour, politely, to practise the drums earlier in the day?",),
    ("Explain inflation to a child of ten.",),
    ("What should I think about before I adopt an old dog?",),
    ("Quelle est la différence entre un fleuve et une rivière ?",),
    ("Suggest three names for a bakery beside a railway station, with a reason for each.",),
    (
        "I want to start running. Where do I begin?",
        "Walk briskly for twenty minutes, three times a week, and add short jogs as it gets easy.",
        "My knees ache afterwards. What should I change?",
    ),
    (
        "Which is easier to learn, the guitar or the piano?",
        "The piano is easier at first, because every key gives a clean note.",
        "I live in a small flat with thin walls. Does that alter your advice?",
    ),
)
_PUZZLES = (
    "A tank holds 240 litres and loses 15 litres an hour. When is it a quarter full?",
    "Three pens and two pads cost 13 euros. A pad costs 2 euros. What does a pen cost?",
    "A cyclist rides 18 km at 12 km/h and returns at 18 km/h. What is her mean speed?",
    "The red box is heavier than the blue, and the green is lighter than the blue. Order them.",
    "A price rises by 20% and then falls by 20%. Is it higher or lower than at the start?",
    "Six people each shake hands once with all of the others. How many handshakes are there?",
)


def _conversation(segment: str, *turns: str, about: str | None = None) -> list[Prompt]:
    """Prompts `about` one text count as one conversation, since they share their difficulty."""
    messages = [
        {"role": "assistant" if place % 2 else "user", "content": turn}
        for place, turn in enumerate(turns)
    ]
    name = short_digest(about or turns[0])
    return [Prompt(name, segment, tuple(messages[:end])) for end in range(1, len(turns) + 1, 2)]


def _retrieval(place: int) -> str:
    notes = "\n\n".join(sorted(_PASSAGES[(place + step) % len(_PASSAGES)] for step in range(3)))
    return f"{notes}\n\nAnswer by quoting the notes above. {_QUESTIONS[place]}"


_SEGMENTS = (
    [_conversation("copy", f"{ask}\n\n{it}", about=it) for ask in _EDITS for it in _PASSAGES],
    [_conversation("code", f"{ask}\n\n{it}", about=it) for ask in _CHANGES for it in _FUNCTIONS]
    + [_conversation("code", it) for it in _PROGRAMS],
    [_conversation("chat", *turns) for turns in _CHATS],
    [_conversation("retrieval", _retrieval(at), about=it) for at, it in enumerate(_PASSAGES)],
    [_conversation("reasoning", f"{it} Think step by step.") for it in _PUZZLES],
)

BUILT_IN: tuple[Prompt, ...] = tuple(
    filter(None, chain.from_iterable(zip_longest(*(chain(*it) for it in _SEGMENTS))))
)
"""The segments take turns, so that the first few prompts are already a mixture."""
