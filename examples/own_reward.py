"""A reward of your own. Name it in a source's `graders` as examples.own_reward.Concise."""

from lit_difrl.rewards import Response, Row


class Concise:
    """Pays 1 for a response within its budget of words, falling to 0 at twice the budget."""

    def __init__(self, words: int = 50) -> None:
        self.words = words

    def __call__(self, response: Response, row: Row) -> float:
        if response.truncated:
            return 0.0
        budget = int(row.columns.get("word_budget") or self.words)
        excess = max(0, len(response.text.split()) - budget)
        return max(0.0, 1 - excess / budget)
