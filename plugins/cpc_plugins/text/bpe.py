"""Training of a byte-level BPE vocabulary.

tokenizers 1.x has no trainer. This one learns the same merges as `BpeTrainer` in 0.23, so a run
gets the same vocabulary with either version.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise


def learn_merges(word_counts: Mapping[bytes, int], vocabulary_size: int) -> list[tuple[int, int]]:
    """Repeatedly merge the most frequent pair of adjacent tokens. Lower ids win a tie.

    Args:
        word_counts: The frequency of each word, given as token ids from 0 to 255.
        vocabulary_size: The maximum number of tokens, including those 256.

    Returns:
        The two token ids of each merge. Merge `i` creates the token `256 + i`.
    """
    # A word is a string whose code points are token ids, so that `str.find` locates a pair.
    words = [word.decode("latin-1") for word in word_counts]
    frequencies = list(word_counts.values())
    pair_counts = Counter[str]()
    words_by_pair = defaultdict[str, set[int]](set)
    for index, word in enumerate(words):
        for pair in map("".join, pairwise(word)):
            pair_counts[pair] += frequencies[index]
            words_by_pair[pair].add(index)
    heap = sorted((-count, pair) for pair, count in pair_counts.items())
    merges: list[tuple[int, int]] = []
    while heap and 256 + len(merges) < vocabulary_size:
        negative_count, pair = heapq.heappop(heap)
        if -negative_count != pair_counts[pair]:  # Counts only fall after a pair is queued.
            if pair_counts[pair]:
                heapq.heappush(heap, (-pair_counts[pair], pair))
            continue
        token = chr(256 + len(merges))
        merges.append((ord(pair[0]), ord(pair[1])))
        new_pairs = set()
        for index in words_by_pair.pop(pair):
            while (offset := words[index].find(pair)) >= 0:
                before, after = words[index][:offset], words[index][offset + 2 :]
                words[index] = before + token + after
                olds = before[-1:] + pair[0], pair[1] + after[:1]
                for old, new in zip(olds, (before[-1:] + token, token + after[:1]), strict=True):
                    if len(new) == 2:
                        pair_counts[old] -= frequencies[index]
                        pair_counts[new] += frequencies[index]
                        words_by_pair[new].add(index)
                        new_pairs.add(new)
        for new in new_pairs:
            if pair_counts[new]:
                heapq.heappush(heap, (-pair_counts[new], new))
    return merges
