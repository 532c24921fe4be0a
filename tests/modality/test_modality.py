"""The validation of what a modality reads."""

import numpy as np
import pytest

from cpc import ReadError
from cpc.data.corpus.items import make_source_item
from cpc.modality.base import Modality, read_validated_blocks


class UnvalidatedModality(Modality):
    rate, width = property(lambda self: 1), property(lambda self: 2)

    def read(self, item):
        yield np.asarray(item.memory.data, np.float32)


@pytest.mark.parametrize(
    ("data", "message"),
    [([[1, np.nan]], "NaN"), ([1, 2], r"not as \(time, 2\)"), ([["x", 1]], "could not convert")],
)
def test_read_validated_blocks_rejects_invalid_samples(data, message):
    with pytest.raises(ReadError, match=message):
        list(read_validated_blocks(UnvalidatedModality(), make_source_item(data, None, 0)))
