"""Finds the longest ending of a growing sequence that also occurred earlier in it."""


class SuffixIndex:
    """A suffix automaton: a token costs amortised constant time, however long the match is.

    A state stands for the substrings that end at the same set of places. Its link is the state of
    their longest suffix that ends at more places.
    """

    def __init__(self) -> None:
        self.size = 0
        self.match_length = 0
        """How long the longest repeated ending is."""
        self.match_end = 0
        """Where an earlier occurrence of it ends: the last to have been a longest match."""
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]
        self._ends = [0]
        self._whole = 0

    def append(self, token: int) -> None:
        edges, links, lengths = self._edges, self._links, self._lengths
        self.size += 1
        state, self._whole = self._whole, self._add_state({}, 0, self.size, self.size)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._whole
            state = links[state]
        match = 0 if state < 0 else edges[state][token]
        if state >= 0 and lengths[match] > lengths[state] + 1:
            match = self._split(state, token)
        links[self._whole] = match
        self.match_length, self.match_end = lengths[match], self._ends[match]
        self._ends[match] = self.size

    def _split(self, state: int, token: int) -> int:
        """Only the shorter substrings that `token` leads to have occurred again."""
        edges, links = self._edges, self._links
        longer, length = edges[state][token], self._lengths[state] + 1
        shorter = self._add_state(edges[longer].copy(), links[longer], length, self._ends[longer])
        links[longer] = shorter
        while state >= 0 and edges[state][token] == longer:
            edges[state][token] = shorter
            state = links[state]
        return shorter

    def _add_state(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._edges) - 1
