"""What the contenders are asked."""

import json

_NOTICE = """\
The library on Mill Street will close for repairs on Monday and open again in the spring. While it
is closed, readers can return their books at the town hall, where a small collection of new titles
will also be kept. The children's story hour moves to the school gymnasium, at the usual time. No
fines will be charged during the repairs, and every card that expires in the winter will be renewed
without a fee. The council thanks all readers for their patience."""

_FUNCTION = """\
def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}"""

_LETTER = """\
Dear Ms. Alvarez, thank you for your letter about the heating in your flat. An engineer will visit
on Tuesday between nine and twelve to inspect the boiler and the radiators. If a part has to be
replaced, we will order it on the same day and lend you two electric heaters until it arrives. You
will not be charged for the visit or for the repair. Please call our office if this time does not
suit you, and we will gladly arrange another."""

_CLASS = """\
class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def peek(self):
        return self.items[-1] if self.items else None"""

_NOTICE, _LETTER = (" ".join(text.split()) for text in (_NOTICE, _LETTER))

EDITS = (
    f"{_NOTICE}\n\nRepeat this text exactly, but change Monday to Friday.",
    f"```python\n{_FUNCTION}\n```\nRename the variable total to revenue. Reply with the code only.",
    f"{_LETTER}\n\nRepeat this text exactly, but change Tuesday to Thursday.",
    f"```python\n{_CLASS}\n```\nRename self.items to self.values. Reply with the code only.",
)

QUESTIONS = (
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Translate into English: Der Zug nach Hamburg fährt wegen Bauarbeiten eine Stunde später.",
    f"Summarize these two notices.\n\n{_NOTICE}\n\n{_LETTER}",
    "Why is the sky blue in the day and red at sunset?",
    "How does a vaccine teach the body to fight a disease?",
    "A baker sells 14 loaves a day at 3 dollars each, and spends 90 dollars a week on flour. "
    "How much is left after four weeks? Show each step.",
    f"{_NOTICE}\n\nWhere can books be returned during the repairs, and what else changes?",
)


def read_questions(path):
    """The first turns in Spec-Bench's file."""
    lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    try:
        questions = [json.loads(line)["turns"][0].strip() for line in lines]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError("each line must be a JSON object with a list of turns") from error
    if len(questions) < len(QUESTIONS):
        raise ValueError(f"it has {len(questions)} questions, and {len(QUESTIONS)} are needed")
    return questions


def sample(questions, count):
    """The middle one of each equal part. Spec-Bench's file is six tasks of one size, in order."""
    return [questions[(2 * part + 1) * len(questions) // (2 * count)] for part in range(count)]


def encode(text, question):
    chat = text.template.render([{"role": "user", "content": question}], {})
    return tuple(text.encode(chat, add_special_tokens=False))
